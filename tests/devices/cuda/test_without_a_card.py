"""The scheduler tests again: under AddressSanitizer, and with every source compiled by NVRTC for each architecture."""

from pathlib import Path

import pytest
import torch

from fusewright import devices
from fusewright.devices.cuda.device import CudaDevice
from tests.emulation import EmulatedCard, run_sanitized
from tests.support import assert_matches_eager

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the tests run on the card instead")


TEMPLATES = ("products", "tiled", "attention", "long_attention", "hopper_attention")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["schedulers", *TEMPLATES])
def test_kernels_stay_inside_their_buffers(name):
    # The tests that are left out would only compile the same templates again, or spend their time in Dynamo.
    chosen = (
        "-m",
        "not slow",
        "-k",
        "not (other_ or compiles_ or symbolic or any_size or growing)" * (name != "schedulers"),
    )
    done = run_sanitized(
        "-m", "pytest", "--capture=sys", "-q", *chosen, str(Path(__file__).with_name(f"test_{name}.py"))
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_quantized_products_stay_inside_their_buffers():
    chosen = "(cuda or hopper) and (int4 or zeros or 96 or table-dtype3)"
    done = run_sanitized("-m", "pytest", "--capture=sys", "-q", "-k", chosen, "tests/devices/test_quantized.py")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_products_in_groups_stay_inside_their_buffers():
    chosen = "own_matrix or (quantized and int4)"
    done = run_sanitized("-m", "pytest", "--capture=sys", "-q", "-k", chosen, "tests/lower/test_groups.py")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
def test_every_scheduler_on_every_architecture(capability):
    def fn(x, long):
        y = (x.t() + x).bfloat16().logcumsumexp(0).float()
        return y.softmax(0).logcumsumexp(0).sigmoid(), long.softmax(-1), long.flatten().cumsum(0)

    with devices.override(torch.device("cpu"), CudaDevice(EmulatedCard(capability, nvrtc=[capability]))):
        # With no cluster, the long rows have the transpose's shape of block, and share its launch.
        schedulers = ["row+transpose"] if capability < (9, 0) else ["transpose", "row"]
        schedulers += ["scan", "scan", "reduction", "pointwise"]
        assert_matches_eager(fn, torch.randn(128, 128), torch.randn(3, 50_001), fallbacks=2, schedulers=schedulers)
