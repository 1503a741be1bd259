"""A slice of PyTorch's operator database at the `torch.compile` door, on inputs in unusual layouts."""

import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.fuzz.checking_device import CheckingDevice
from tests.lower.op_samples import cases, check, operators

OTHER_STRIDES = {"ldexp", "normal"}  # than eager's, on inputs that are not contiguous
OPERATORS = [op for op in operators() if torch.float32 in op.supported_dtypes("cpu") and op.name not in OTHER_STRIDES]


def with_channels_last(x):
    if x.ndim < 2 or x.layout != torch.strided or not x.is_contiguous():
        return x
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x.t().contiguous().t()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", random.Random(0).sample(OPERATORS, 30), ids=lambda op: op.full_name)
def test_operator(op):
    for case in cases(op, torch.float32, limit=2):
        args, kwargs = tree_map_only(torch.Tensor, with_channels_last, (case.args, case.kwargs))

        def run(_, *args, function=case.function, **kwargs):
            torch.compiler.reset()
            return torch.compile(lambda: function(*args, **kwargs), backend="fusewright")()

        with CheckingDevice().installed():
            check(run, case._replace(args=args, kwargs=kwargs))
