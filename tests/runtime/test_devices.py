"""Validation of the `device` parameter."""

import jax
import pytest

from jaxsvm import SVC
from samples import make_blobs


@pytest.mark.parametrize("device", [[], ["cpu", "cpu"], ["abacus"], [jax.devices()[0], 3]])
def test_an_invalid_device_list_is_rejected(device):
    with pytest.raises(ValueError, match="device must"):
        SVC(device=device).fit(*make_blobs(20, 4, class_count=4, separation=1.5))
