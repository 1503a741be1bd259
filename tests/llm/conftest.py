import pytest
import torch

import fusewright
from fusewright.llm import schedule
from tests.llm.models import tiny

_PAIRS = {}


@pytest.fixture
def llama(device):
    """A model and its jitted twin. The tests share them, and so their programs."""
    if device not in _PAIRS:
        model = tiny("llama", device)
        _PAIRS[device] = model, fusewright.jit(model, strict=True)
    return _PAIRS[device]


@pytest.fixture
def set_pace(monkeypatch):
    def change(**changes):
        for kind in ("cpu", "cuda"):
            monkeypatch.setitem(schedule._PACES, kind, schedule.pace_of(torch.device(kind))._replace(**changes))

    return change


@pytest.fixture(autouse=True)
def running_ahead(set_pace):
    """As on a GPU, where tokens are read late. That is the harder case."""
    set_pace(steps_ahead=2)
