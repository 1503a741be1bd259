"""The conformance suite passes on every device that we have, and fails on one with a fault."""

import ast
from pathlib import Path

import pytest
import torch

from fusewright import devices
from fusewright.testing import CHECKS, check_device
from tests.support import assert_matches_eager

# Lanes that are masked off still compute, and Triton's interpreter does so in NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("check", CHECKS)
def test_our_devices_conform(target, check, request):
    if "gpu" in request.node.name and target == "cpu" and CHECKS.index(check) % 2:
        pytest.skip("the emulator, which is slow to compile for, gets every other check")
    kernels, _ = check_device(target, check)[check]
    assert kernels


@pytest.mark.parametrize("check", CHECKS)
def test_the_triton_example_conforms(check):
    with devices.use("triton", TRITON_DEVICE):
        kernels, fallbacks = check_device(TRITON_DEVICE, check)[check]
    assert kernels
    assert not fallbacks or check in (
        "functions",
        "integers",
        "scans",
        "indexing",
        "products",
        "attention",
        "fallbacks",
    )


def test_the_triton_example_has_three_schedules_and_acts_only_when_asked():
    def function(x, y, z):
        return x.sin() * 2, y.softmax(-1), z.sum(0)

    args = [torch.randn(size, 50, device=TRITON_DEVICE) for size in (3, 4, 70)]
    with devices.use("triton", TRITON_DEVICE):
        assert_matches_eager(function, *args, schedulers=["pointwise", "row", "reduction"])
    assert type(devices.device_for(args[0].device)).__name__ in ("CpuDevice", "CudaDevice")


def test_the_triton_example_can_borrow_our_schedulers():
    from fusewright_triton import TritonPlugin

    with devices.use(type("Borrowing", (TritonPlugin,), {"borrows": TRITON_DEVICE}), TRITON_DEVICE):
        counts = check_device(TRITON_DEVICE, "attention", "indexing")
    assert not any(fallbacks for _, fallbacks in counts.values())


def test_the_triton_example_imports_only_public_names():
    import fusewright_triton

    for path in Path(fusewright_triton.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "fusewright":
                assert node.module == "fusewright.devices" and {x.name for x in node.names} <= set(devices.__all__)
            assert not (isinstance(node, ast.Import) and any("fusewright" in x.name for x in node.names))


@pytest.mark.parametrize(
    ("right", "wrong", "check", "message"),
    [
        ("= maximum(", "= tl.minimum(", "arithmetic_float32", "maximum: "),
        ("from_bfloat16(to_bfloat16(", "((", "arithmetic_bfloat16", "a chain: "),
        ("tl.where(r_in, ", "tl.where(r >= 0, ", "rows", "softmax: "),
        ("\n    tl.store(", "\n    tl.store(p0 - 1, 0)\n    tl.store(", "misaligned", "the memory in and around input"),
    ],
)
def test_a_planted_fault_is_caught(right, wrong, check, message):
    from fusewright_triton import TritonPlugin

    class Faulty(TritonPlugin):
        def load(self, binary, name):
            return super().load(binary.replace(right.encode(), wrong.encode()), name)

    with devices.use(Faulty, TRITON_DEVICE), pytest.raises(AssertionError, match=f"(?s){check}.*{message}"):
        check_device(TRITON_DEVICE, check)


def test_an_unknown_check_is_refused():
    with pytest.raises(ValueError, match="Unknown check 'row'. The checks are: copies, "):
        check_device("cpu", "row")
