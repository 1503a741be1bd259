"""A seeded slice of PyTorch's operator database against eager. `python -m tests.lower.op_db` runs all of it."""

import random

import pytest
import torch

from tests.lower.op_db import DOORS, compiled, interpreted, main
from tests.lower.op_samples import DTYPES, cases, check, gradient_cases, operators

pytestmark = pytest.mark.filterwarnings("ignore")  # eager warns about many samples

PAIRS = [(op, dtype) for op in operators() for dtype in DTYPES if op.supports_dtype(dtype, "cpu")]
WINDOWED = [op for op in operators() if any(word in op.name for word in ("avg_pool", "max_pool", "interpolate"))]


def some_pairs(count):
    return [
        pytest.param(op, dtype, id=f"{op.full_name}-{dtype}") for op, dtype in random.Random(0).sample(PAIRS, count)
    ]


@pytest.mark.parametrize(("op", "dtype"), some_pairs(600))
def test_interpreted(op, dtype):
    for case in cases(op, dtype, 2):
        interpreted(case)


@pytest.mark.parametrize("op", WINDOWED, ids=lambda op: op.full_name)
def test_gradients_of_pooling_and_upsampling(op):
    assert {interpreted(case) for case in gradient_cases(op, torch.float32, 3)} & {"generated", "fallback"}


@pytest.mark.parametrize(("op", "dtype"), some_pairs(24))
def test_compiled(op, dtype):
    for case in cases(op, dtype, 1):
        compiled(case, DOORS[len(op.full_name) % 2])


def test_the_command_prints_the_counts(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["op_db", "--only", "^(cumsum|logcumsumexp|to_sparse)$", "--parts", "interpreter"])
    assert main() == 0
    assert "Operators: 1 generated, 1 fallback, 1 excluded\n  to_sparse: sparse" in capsys.readouterr().out


def test_the_check_notices_a_wrong_value():
    (add,) = (op for op in operators() if op.name == "add")
    with pytest.raises(AssertionError):
        for case in cases(add, DTYPES[0]):
            check(lambda function, *args, **kwargs: function(*args, **kwargs) * 1.0001, case)
