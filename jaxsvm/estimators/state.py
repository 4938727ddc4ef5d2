"""Estimator state: atomic fits, and devices in pickles and clones."""

import copy
from functools import cache
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator

from jaxsvm.estimators.parameters import (
    convert_parameter,
    list_kernel_parameters,
    replace_kernel_parameter,
)
from jaxsvm.runtime.devices import get_platform_name

INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_")
"""The attributes that scikit-learn's input validation sets, if they apply to X."""


class AtomicFitEstimator(BaseEstimator):
    """An estimator that is unchanged by a fit that fails."""

    _optional_attributes: ClassVar[tuple[str, ...]] = (*INPUT_ATTRIBUTES, "_first_feature_index")
    """Fitted attributes that only some fits set, and that a new fit must therefore clear."""

    @classmethod
    @cache
    def _get_param_names(cls) -> list[str]:
        # Uncached, inspecting the signature takes 10% of a small fit.
        return super()._get_param_names()

    def _copy_for_fit(self) -> Self:
        """Return a shallow copy with converted and validated parameters."""
        model, cleared = object.__new__(type(self)), self._optional_attributes
        model.__dict__ = {name: value for name, value in vars(self).items() if name not in cleared}
        for name in self._get_param_names():
            model.__dict__[name] = convert_parameter(name, getattr(self, name))
        model._validate_params()
        return model

    def _commit_fit(self, fitted: Self) -> None:
        """Replace the state by that of `fitted`, keeping the unconverted parameters."""
        parameters = {name: getattr(self, name) for name in self._get_param_names()}
        self.__dict__ = vars(fitted) | parameters

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; if `deep`, a kernel object's too, such as `kernel__gamma`."""
        parameters = super().get_params(deep)
        kernel = parameters.get("kernel") if deep else None
        return parameters | dict(list_kernel_parameters(kernel, "kernel"))

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters. One such as `kernel__gamma` replaces the kernel by a modified copy."""
        names = sorted(name for name in parameters if name.startswith("kernel__"))
        nested = {name: parameters.pop(name) for name in names}
        super().set_params(**parameters)
        for name, value in nested.items():
            kernel = replace_kernel_parameter(getattr(self, "kernel", None), name, value)
            super().set_params(kernel=kernel)
        return self


class DeviceEstimator(AtomicFitEstimator):
    """An estimator whose `device` may be a JAX device, which can be neither pickled nor copied."""

    device: Any

    def __getstate__(self) -> dict[str, Any]:
        # A device handle is local to this process; its platform name is portable.
        return {**super().__getstate__(), "device": get_platform_name(self.device)}

    def __sklearn_clone__(self) -> Self:
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.device = self.device
        return clone
