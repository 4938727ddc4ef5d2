import os
from pathlib import Path

import pytest
from hypothesis import settings

# Few, seeded examples; the first example of a test may compile, so there is no deadline.
settings.register_profile("jaxsvm", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("jaxsvm")

DATA_DIRECTORY = Path(os.environ.get("JAXSVM_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture
def data_directory():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"{DATA_DIRECTORY} does not exist: set JAXSVM_DATA to the real data sets")
    return DATA_DIRECTORY


@pytest.fixture(params=["smo", "projected_gradient"])
def solver(request):
    return request.param


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model"
