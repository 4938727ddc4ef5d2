"""Kernel support vector machines on JAX."""

from importlib import import_module
from types import ModuleType

from jaxsvm import functional, kernels, theory
from jaxsvm.estimators.classifiers import SVC, NuSVC
from jaxsvm.estimators.clustering import SupportVectorClustering
from jaxsvm.estimators.novelty import SVDD, OneClassSVM
from jaxsvm.estimators.regressors import SVR, NuSVR
from jaxsvm.io import load, load_libsvm_model, save, save_libsvm_model
from jaxsvm.model_selection.kernel_learner import KernelLearner
from jaxsvm.model_selection.search import SVCCV, SVRCV

__all__ = [
    "SVC",
    "SVCCV",
    "SVDD",
    "SVR",
    "SVRCV",
    "KernelLearner",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "SupportVectorClustering",
    "functional",
    "kernels",
    "load",
    "load_libsvm_model",
    "save",
    "save_libsvm_model",
    "theory",
]
__version__ = "0.4.0"


def __getattr__(name: str) -> ModuleType:
    # Matplotlib is optional, and slow to import.
    if name == "plot":
        return import_module("jaxsvm.plot")
    raise AttributeError(f"module 'jaxsvm' has no attribute {name!r}")
