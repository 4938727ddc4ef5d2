"""Support vector classification."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Hidden, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxsvm.estimators.base import BaseSVM, estimator_dataclass
from jaxsvm.estimators.inputs import TrainingData, compute_initial_coef, validate_training_data
from jaxsvm.estimators.parameters import FRACTION, POSITIVE_OR_INFINITE, Constraints
from jaxsvm.problem.calibration import SigmoidEstimate, combine_sigmoids
from jaxsvm.problem.decision_rule import DecisionRule
from jaxsvm.problem.decomposition import MulticlassDecomposition
from jaxsvm.problem.expansion import FittedModel, Term, list_terms
from jaxsvm.problem.voting import compute_vote_scores
from jaxsvm.runtime.containers import to_dense
from jaxsvm.training.classification import describe_workload, fit_binary_problems
from jaxsvm.training.control import Monitor
from jaxsvm.training.fits import Formulation
from jaxsvm.training.folds import assign_folds

_CLASSIFIER_PARAMETERS = """
    probability : bool, default=False
        Fit Platt's sigmoids on five folds. `predict` is then the class with the greatest
        probability times class weight.
    class_weight : dict or "balanced", optional
        Multiplies the weights of each class's rows.
    multiclass : {"ovo", "ovr"}, default="ovo"
        One-vs-one, or one-vs-rest, which also takes a multi-label indicator matrix as y.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        For one-vs-one: a score for each class, or the value of each pair.
    break_ties : bool, default=False
        Break tied votes by confidence instead of by the order of the classes.
    random_state : int or RandomState, optional
        Seeds the folds for probabilities; None is the seed 0. Nothing else is random.
    {shared}
    classes_, class_weight_, probA_, probB_
        As in scikit-learn.
    scheme_ : {"binary", "ovo", "ovr", "multilabel"}
        How the classes were decomposed into binary problems.
"""


def _uses_probability(model: "BaseSVC") -> bool:
    # scikit-learn's own default is the string "deprecated", which means False.
    return not isinstance(model.probability, str) and bool(model.probability)


@estimator_dataclass
class BaseSVC(ClassifierMixin, BaseSVM):
    """Classification by binary problems of any formulation."""

    probability: bool = False
    class_weight: Any = None
    multiclass: str = "ovo"
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    random_state: Any = None

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseSVM._parameter_constraints,
        "probability": ["boolean", Hidden(StrOptions({"deprecated"}))],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "multiclass": [StrOptions({"ovo", "ovr"})],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "random_state": ["random_state"],
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.multiclass == "ovr"
        return tags

    @property
    @abstractmethod
    def _formulation(self) -> Formulation: ...

    @abstractmethod
    def _explain_zero_margin(self, problems: str) -> str:
        """Return the message for problems that have no classifier."""

    @property
    def _uses_squared_hinge(self) -> bool:
        return self._formulation.is_squared

    def _check_feasible(self, decomposition: MulticlassDecomposition) -> None:
        if (
            decomposition.scheme != "multilabel"
            and np.count_nonzero(decomposition.class_totals) < 2
        ):
            raise ValueError(
                "Invalid input - all samples with positive weights belong to the same class. "
                "At least two classes need some weight."
            )

    def _set_classes(self, classes: np.ndarray, scheme: str) -> None:
        """Set the classes, with the decision rule of a model that has no probabilities."""
        self.classes_, self.scheme_, self._tie_order = classes, scheme, np.arange(len(classes))
        self._prediction_weights, self._zero_signs = np.ones(len(classes)), np.zeros(1)
        self.probA_, self.probB_ = np.zeros((2, 0))

    def _find_possible_classes(self) -> np.ndarray:
        # The classes that had no weight are those with no support vectors. LIBSVM lets them vote.
        return (self.n_support_ > 0) | (self._zero_signs.any() or not self.n_support_.any())

    def _get_decision_rule(self) -> DecisionRule:
        return DecisionRule(
            self._tie_order,
            self._find_possible_classes(),
            np.array([self.probA_, self.probB_]),
            self._prediction_weights,
            self._zero_signs,
            self.scheme_,
            bool(self.break_ties),
        )

    def _validate_training_data(self, X: Any, y: Any) -> TrainingData:
        return validate_training_data(self, X, y, multi_output=self.multiclass == "ovr")

    def _fit_data(
        self, data: TrainingData, weights: np.ndarray, start: Any, monitor: Monitor
    ) -> list[str]:
        task = MulticlassDecomposition(data.X, data.y, weights, self.class_weight, self.multiclass)
        self._set_classes(task.classes, task.scheme)
        self.class_weight_, formulation = task.class_weights, self._formulation
        self._check_feasible(task)
        # With no C for them to multiply, class weights are sample weights in every respect.
        weights = weights if formulation.nu is None else task.row_weights
        data = self._resolve_kernel(data, weights, monitor)
        workload = describe_workload(task, formulation.C)
        trainer = self._create_trainer(data, task.distinct, workload, monitor, task.pair_boundaries)
        initial_coef = compute_initial_coef(start, data, task.distinct, task.output_count)
        folds = None
        if _uses_probability(self):
            rng = check_random_state(0 if self.random_state is None else self.random_state)
            folds = assign_folds(task.boundaries, rng, aligned=self.scheme_ != "multilabel")
        fit = fit_binary_problems(trainer, task, formulation, initial_coef, folds)

        messages = []
        if not fit.has_margin.all():
            names = ", ".join(map(task.describe_problem, np.flatnonzero(~fit.has_margin).tolist()))
            if np.isinf(formulation.C) or not fit.summary.squared_norm.any():
                raise ValueError(self._explain_zero_margin(names))
            messages.append(f"{self._explain_zero_margin(names)} These abstain.")
        bound_scale = None if formulation.is_squared else fit.bound_scale
        support, coef = task.distinct.distribute_coef(fit.coef, bound_scale)
        order, self.n_support_ = task.sort_support(support)
        self.n_iter_ = fit.summary.iteration_count
        if folds is not None:
            estimates = SigmoidEstimate(*fit.sigmoids)
            slopes, offsets = combine_sigmoids(estimates, task.count_largest_class())
            self.probA_, self.probB_ = -slopes, offsets if self.scheme_ == "binary" else -offsets
            self._prediction_weights = task.compute_prediction_weights()
        model = support[order], coef[:, order], fit.summary, fit.history
        return messages + self._store_model(data, trainer, *model)

    def _list_terms(self) -> list[Term]:
        class_sizes = self.n_support_ if self.scheme_ == "ovo" else None
        return list_terms(to_dense(self.dual_coef_), class_sizes)

    def _describe_model(self) -> FittedModel:
        model, rule = super()._describe_model(), self._get_decision_rule()
        return model._replace(task=self.scheme_, classes=self.classes_, rule=rule)

    def decision_function(self, X: Any) -> np.ndarray:
        """Evaluate the decision function.

        Returns
        -------
        ndarray of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            With two classes, positive for the second. With more, a score for each class; or, if
            `decision_function_shape="ovo"`, a value for each pair, positive for its first class.
        """
        check_is_fitted(self)
        if self.scheme_ == "binary":
            return self._map_decision_values(X, lambda values, _: values[:, 0])
        if self.scheme_ == "ovo" and self.decision_function_shape == "ovr":
            score = partial(compute_vote_scores, class_count=len(self.classes_))
            return self._map_decision_values(X, lambda values, _: score(values))
        return self._compute_decision_values(X)

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's class or, after a multi-label fit, its indicator of labels."""
        check_is_fitted(self)
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        rule = self._get_decision_rule()
        find = rule.find_unambiguous_rows if rule.uses_signs_only else None
        chosen = self._map_decision_values(X, lambda values, _: rule.choose_classes(values), find)
        return chosen if self.scheme_ == "multilabel" else self.classes_[chosen]

    @available_if(_uses_probability)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Estimate the probability of each class, or of each label; needs `probability=True`."""
        check_is_fitted(self)
        if not (rule := self._get_decision_rule()).is_calibrated:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._map_decision_values(X, lambda values, _: rule.compute_probabilities(values))

    @available_if(_uses_probability)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))


@estimator_dataclass
class SVC(BaseSVC):
    __doc__ = f"""C-support vector classification: minimizes ½‖w‖² + C Σ weight·slackᵏ.

    Parameters
    ----------
    C : float, default=1.0
        The cost of slack. Infinity gives the maximal-margin classifier of separable data.
    loss : {{"hinge", "squared_hinge"}}, default="hinge"
        Slack to the power k = 1 or 2.{_CLASSIFIER_PARAMETERS}
    Examples
    --------
    >>> model = SVC(kernel="linear").fit([[0], [1], [3], [4]], ["a", "a", "b", "b"])
    >>> model.predict([[5]]).tolist(), model.converged_, model.margin_
    (['b'], True, 1.0)
    """

    C: float = 1.0
    loss: str = "hinge"

    _parameter_constraints: ClassVar[Constraints] = {
        **BaseSVC._parameter_constraints,
        "C": [POSITIVE_OR_INFINITE],
        "loss": [StrOptions({"hinge", "squared_hinge"})],
    }

    @property
    def _formulation(self) -> Formulation:
        return Formulation(float(self.C), self.loss == "squared_hinge" and not np.isinf(self.C))

    def _explain_zero_margin(self, problems: str) -> str:
        return f"The data is not separable with this kernel ({problems}). Use a finite C."


@estimator_dataclass
class NuSVC(BaseSVC):
    __doc__ = f"""Support vector classification with a given fraction of margin errors.

    Parameters
    ----------
    nu : float, default=0.5
        At most this fraction of the weight is margin errors, and at least this fraction is support
        vectors. It cannot exceed twice the smaller side's fraction.{_CLASSIFIER_PARAMETERS}
    Examples
    --------
    >>> NuSVC().fit([[0], [1], [3], [4]], [0, 0, 1, 1]).predict([[3.5]])
    array([1])
    """

    nu: float = 0.5

    _parameter_constraints: ClassVar[Constraints] = BaseSVC._parameter_constraints | {
        "nu": [FRACTION]
    }

    def _check_feasible(self, decomposition: MulticlassDecomposition) -> None:
        largest = 2 * decomposition.compute_smallest_side_fraction()
        if self.nu > largest * (1 + 1e-12):
            raise ValueError(
                f"The specified nu is infeasible: nu={self.nu}, but with these classes and weights "
                f"the largest feasible nu is {np.floor(largest * 1e6 + 1e-6) / 1e6:g}."
            )

    @property
    def _formulation(self) -> Formulation:
        return Formulation(nu=self.nu)

    def _explain_zero_margin(self, problems: str) -> str:
        return (
            f"The margin is zero at nu={self.nu} ({problems}): the classes overlap. Raise nu, or "
            "scale the features."
        )
