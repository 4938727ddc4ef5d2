"""Fits over every device, in a process that `test_sharding.py` starts.

python sharded_fits.py OUTPUT [PORT PROCESS_INDEX]
"""

import re
import sys
from math import prod

import jax
import numpy as np

from jaxsvm import SVC, SVCCV, SVR, NuSVC, OneClassSVM
from jaxsvm.runtime import devices as device_module
from jaxsvm.training import sharded
from samples import compute_outputs, make_blobs

X, Y = make_blobs(2400, 4, class_count=4, separation=1.5)
MODELS = {
    "binary": (SVC(), Y // 2),
    "pairs": (SVC(), Y),
    "nu": (NuSVC(nu=0.3), Y // 2),
    "regression": (SVR(cache_size=30), np.sin(X[:, 0])),
    "one-class": (OneClassSVM(nu=0.05), None),
}
COLLECTIVE_RESULT = re.compile(
    r" = (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)[\w-]*\("
)


def count_exchanged_bytes(program_text):
    """Sum the result sizes of a compiled program's collectives, each times its loops' trips."""
    computations = re.findall(r"^(ENTRY )?(%\S+) .*?\{$(.*?)^\}", program_text, re.M | re.S)
    bodies = {"entry" if is_entry else name: body for is_entry, name, body in computations}

    def count_bytes(line):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", "".join(COLLECTIVE_RESULT.findall(line)))
        total = sum(
            int(bits or 8) // 8 * prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in arrays
        )
        trip_counts = re.findall(r'known_trip_count":\{"n":"(\d+)', line)
        assert trip_counts or " while(" not in line, "A loop's trip count depends on the data."
        for name in re.findall(r" (?:while|call)\(.*(?:body|to_apply)=(%[\w.-]+)", line):
            total += prod(map(int, trip_counts)) * sum(map(count_bytes, bodies[name].splitlines()))
        return total

    return sum(map(count_bytes, bodies["entry"].splitlines()))


def measure_bytes(devices, row_count):
    """Return the bytes exchanged per step, and its argument bytes on one device."""
    byte_counts, take_step = [], sharded.take_sharded_step

    def record_bytes(*arguments):
        leaves = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
        text = take_step.lower(*arguments).compile().as_text()
        byte_counts.extend(
            [count_exchanged_bytes(text), sum(v.addressable_data(0).nbytes for v in leaves)]
        )
        raise InterruptedError

    sharded.take_sharded_step = record_bytes
    try:
        SVC(device=devices).fit(*make_blobs(row_count, 4))
    except InterruptedError:
        return byte_counts
    finally:
        sharded.take_sharded_step = take_step


def main(output_path, port=None, process_index=None):
    if port:
        address = f"127.0.0.1:{port}"
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, int(process_index), **options)
    # Block sizes that are fast on a CPU.
    device_module._ACCELERATOR_TILES = device_module.TileShapes((2048,), (2048,), (512,))
    sharded.WORKING_SET_SIZE = 512
    devices, results = jax.devices(), {}
    for name in ("binary", "pairs") if port else MODELS:
        model, y = MODELS[name]
        model.set_params(device=devices).fit(X, y)
        results |= {name: compute_outputs(model, X), f"{name} violation": model.kkt_violation_}
    if port:
        try:
            SVC(device=devices).fit(X + int(process_index), Y)
        except ValueError as error:
            results["error_message"] = str(error)
    else:
        search = SVCCV(Cs=[0.1, 1], gammas=[0.2], cv=3, refit=False, device=devices)
        results["search"] = search.fit(X, Y // 2).cv_results_["mean_test_score"]
        sizes = ((1, 4096), (4, 4096), (4, 8192))
        results["byte_counts"] = [
            measure_bytes(devices[:device_count], row_count) for device_count, row_count in sizes
        ]
    np.savez(output_path, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
