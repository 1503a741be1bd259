import os
import tempfile

import pytest
import torch

from fusewright import devices

CPU = torch.device("cpu")


def pytest_configure():
    # Workers inherit the folder, so a kernel is compiled once a run.
    os.environ.setdefault("FUSEWRIGHT_CACHE_DIR", tempfile.mkdtemp(prefix="fusewright-tests-"))
    # Several workers share the cores, so an idle thread must not spin on one.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not torch.cuda.is_available():
        os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """A real device."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="session")
def emulated_device():
    from fusewright.devices.cuda.device import CudaDevice
    from tests.emulation import EmulatedCard

    return CudaDevice(EmulatedCard())


@pytest.fixture
def gpu(emulated_device):
    """Where to put tensors so that CUDA kernels run on them: the GPU, or else the CPU under emulation."""
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with devices.override(CPU, emulated_device):
            yield "cpu"


@pytest.fixture
def replaying():
    """Where to put tensors so that their launches are replayed: the GPU, or else the CPU with a stand-in for graphs."""
    from tests.emulation.graphs import ReplayingCpu

    if torch.cuda.is_available():
        yield "cuda"
    else:
        with devices.override(CPU, ReplayingCpu()):
            yield "cpu"


@pytest.fixture(params=["cpu", "gpu"])
def target(request):
    """Each code generator in turn."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
