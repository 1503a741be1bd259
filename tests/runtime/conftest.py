import pytest
import torch

from fusewright import devices
from tests.emulation.graphs import ReplayingCpu


@pytest.fixture
def replaying():
    """Where to put tensors so that their launches are replayed: the GPU, or else the CPU with a stand-in for graphs."""
    if torch.cuda.is_available():
        yield "cuda"
    else:
        with devices.override(torch.device("cpu"), ReplayingCpu()):
            yield "cpu"
