"""Model files: jaxsvm's native format, and LIBSVM's."""

from jaxsvm.io.libsvm import load_libsvm_model, save_libsvm_model
from jaxsvm.io.native import load, save

__all__ = ["load", "load_libsvm_model", "save", "save_libsvm_model"]
