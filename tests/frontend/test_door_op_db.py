"""A slice of PyTorch's operator database at the `torch.compile` door, on inputs in unusual layouts."""

import random

import pytest
import torch

from tests.fuzz.checking_device import CheckingDevice
from tests.lower.op_samples import cases, check, operators, with_channels_last

OPERATORS = [op for op in operators() if torch.float32 in op.supported_dtypes("cpu")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", random.Random(0).sample(OPERATORS, 30), ids=lambda op: op.full_name)
def test_operator(op):
    for case in cases(op, torch.float32, limit=2):

        def run(_, *args, function=case.function, **kwargs):
            torch.compiler.reset()
            return torch.compile(lambda: function(*args, **kwargs), backend="fusewright")()

        with CheckingDevice().installed():
            check(run, with_channels_last(case))
