"""Fits as pure functions of arrays, for use under `jax.jit`, `jax.vmap` and `jax.grad`.

>>> import jax, jax.numpy as jnp
>>> from jaxsvm.kernels import RBF
>>> X, y = jnp.array([[0.0], [1.0], [3.0], [4.0]]), jnp.array([-1, -1, 1, 1])
>>> def value(gamma):
...     return fit_svc(RBF(gamma), X, y, C=10.0).decision_function(jnp.array([[6.0]]))[0]
>>> bool(value(0.5) > 0), bool(jax.grad(value)(0.5) < 0)
(True, True)
"""

from jaxsvm.functional.conversion import from_estimator
from jaxsvm.functional.fits import fit_one_class, fit_svc, fit_svr
from jaxsvm.functional.model import Model
from jaxsvm.problem.status import Status

__all__ = ["Model", "Status", "fit_one_class", "fit_svc", "fit_svr", "from_estimator"]
