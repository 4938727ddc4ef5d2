"""Every jitted function lowers for GPUs and TPUs, in 32 bits and with explicit precision."""

import importlib
import pkgutil
import re

import jax
import numpy as np
import pytest

import jaxsvm
from jaxsvm import kernels
from jaxsvm.functional import fits
from jaxsvm.functional.derivatives import read_solution
from jaxsvm.functional.model import Model, compute_model_values
from jaxsvm.functional.solving import TracedResult, solve_dual
from jaxsvm.gram.dense import DenseGram
from jaxsvm.gram.ellpack import add_chunk_products
from jaxsvm.gram.points import center_device_rows, compute_device_error_factors, take_device_rows
from jaxsvm.gram.sharded import DeviceGram, compute_partial_sums, compute_sharded_matrix
from jaxsvm.gram.tiled import multiply_tile
from jaxsvm.kernels.base import cast_kernel, compute_kernel_matrix
from jaxsvm.kernels.tracing import perturb_diagonal
from jaxsvm.problem.qp import DualQP, State
from jaxsvm.runtime import devices
from jaxsvm.solvers.packed import solve_table, solve_table_stack
from jaxsvm.solvers.sharded_step import ShardedBatch, StepShape, take_sharded_step

COMPOSITE_KERNEL = cast_kernel(
    kernels.Linear()
    + kernels.Polynomial() * kernels.RBF()
    + 2 * kernels.Sigmoid()
    + kernels.Laplacian() * kernels.ChiSquared()
    + kernels.Normalized(kernels.Intersection())
    + kernels.Columns(kernels.Tanimoto(), slice(9)),
    np.float32,
)


def make_array_spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def make_iteration_arguments(group_count, matrix):
    vectors = make_array_spec(3, 16384)
    qp = DualQP(
        vectors,
        vectors,
        vectors,
        make_array_spec(3, group_count, 16384, dtype=bool),
        make_array_spec(3, group_count),
    )
    batch = ShardedBatch(
        qp, make_array_spec(3, 16384, dtype=np.int32), vectors, State(vectors, vectors), vectors
    )
    limits = make_array_spec(dtype=np.int32), make_array_spec(3), make_array_spec(3)
    return DeviceGram(COMPOSITE_KERNEL, ROWS, matrix), batch, *limits, StepShape(MESH, 2048, 4096)


ROWS, COLUMNS = make_array_spec(16384, 40), make_array_spec(2048, 40)


MESH, VECTOR, MATRIX = (
    devices.find_backend(None).mesh,
    make_array_spec(2048),
    make_array_spec(2048, 2048),
)


SMALL_QP = DualQP(VECTOR, VECTOR, VECTOR, make_array_spec(1, 2048, dtype=bool), make_array_spec(1))


COUNT, BLOCKS = (
    make_array_spec(dtype=np.int32),
    (make_array_spec(2, 2048, dtype=np.int32), make_array_spec(2, 2048)),
)


# Each function, its arguments, and whether it multiplies matrices.
CALLS = {
    "values": (compute_kernel_matrix, (COMPOSITE_KERNEL, ROWS, COLUMNS), True),
    "vector product": (
        multiply_tile,
        (COMPOSITE_KERNEL, ROWS, COLUMNS, make_array_spec(2048)),
        True,
    ),
    "matrix product": (
        multiply_tile,
        (COMPOSITE_KERNEL, ROWS, COLUMNS, make_array_spec(2048, 9)),
        True,
    ),
    "gather": (take_device_rows, (ROWS, make_array_spec(2048, dtype=np.uint32)), False),
    "centering": (center_device_rows, (ROWS, make_array_spec(40)), False),
    "error factors": (compute_device_error_factors, (COMPOSITE_KERNEL, ROWS), False),
    "offset": (fits.subtract_device_offset, (ROWS,), False),
    "sharded step": (take_sharded_step, make_iteration_arguments(1, None), True),
    "sharded step, materialized": (
        take_sharded_step,
        make_iteration_arguments(2, make_array_spec(16384, 16384)),
        True,
    ),
    "full matrix": (compute_sharded_matrix, (COMPOSITE_KERNEL, ROWS, MESH, 2048), True),
    "partial sums": (
        compute_partial_sums,
        (
            DeviceGram(COMPOSITE_KERNEL, ROWS, None),
            make_array_spec(4096, dtype=np.int32),
            *BLOCKS,
            MESH,
            2048,
        ),
        True,
    ),
    "functional": (
        solve_dual,
        (DenseGram(MATRIX), SMALL_QP, VECTOR, make_array_spec(), COUNT),
        True,
    ),
    "ellpack": (
        add_chunk_products,
        (MATRIX, make_array_spec(2048, 16, dtype=np.uint32), make_array_spec(2048, 16), MATRIX),
        False,
    ),
    "checked fit": (
        fits.run_checked_fit,
        (
            fits._fit_support,
            cast_kernel(kernels.RBF(), "f4"),
            (COLUMNS, None),
            None,
            (make_array_spec(), None),
            {"nu": make_array_spec()},
        ),
        True,
    ),
    "prediction": (
        compute_model_values,
        (
            Model(
                COMPOSITE_KERNEL,
                COLUMNS,
                VECTOR,
                make_array_spec(),
                None,
                None,
                None,
                None,
                "binary",
            ),
            ROWS,
        ),
        True,
    ),
    "model from solution": (
        read_solution,
        (DenseGram(MATRIX), SMALL_QP, TracedResult(VECTOR, COUNT, make_array_spec(), COUNT)),
        True,
    ),
}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", CALLS)
def test_lowers_in_32_bits_with_explicit_precision(name, platform, monkeypatch):
    monkeypatch.setattr(devices, "is_host_device", lambda _: False)
    function, arguments, has_matmul = CALLS[name]
    text = jax.export.export(function, platforms=[platform])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert bool(products) == has_matmul
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    # A functional fit is certified in float64 where the device has it.
    uses_float64 = (name, platform) == ("checked fit", "cuda")
    assert bool(re.search(r"tensor<(\d+x)*f64>", text)) == uses_float64


def test_every_jitted_function_is_listed():
    modules = pkgutil.walk_packages(jaxsvm.__path__, "jaxsvm.")
    members = (m for info in modules for m in vars(importlib.import_module(info.name)).values())
    jitted = {member for member in members if isinstance(member, type(take_device_rows))}
    host_only = {solve_table, solve_table_stack, perturb_diagonal}
    assert jitted - host_only <= {function for function, _, _ in CALLS.values()}
