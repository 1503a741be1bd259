"""A seeded slice of PyTorch's operator database against eager. `python -m tests.lower.op_db` runs all of it."""

import random

import pytest
import torch

from fusewright.lower.registry import RULES
from tests.lower import op_coverage
from tests.lower.op_db import DOORS, compiled, interpreted, main, trials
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


@pytest.mark.slow
@pytest.mark.parametrize("part", ["symbolic", "training"])
@pytest.mark.parametrize("op", random.Random(1).sample(operators(), 12), ids=lambda op: op.full_name)
def test_traced_with_symbolic_sizes_or_gradients(op, part):
    for _, case, run in trials(op, part, "cpu"):
        run(case)


def slid(listed):
    by_name = {op.full_name: op for op in operators()}
    return [
        f"{name} in {dtype}"
        for name, counts in listed.items()
        for dtype, count in zip(DTYPES, counts, strict=True)
        if count and op_coverage.generated_cases(by_name[name], dtype) < count
    ]


@pytest.mark.slow
def test_no_entry_slides_from_generated_to_fallback():
    release, listed = op_coverage.read()
    if release != op_coverage.RELEASE:
        pytest.skip(f"the list is for {release}")
    assert len(listed) > 350 and not slid(listed)


def test_a_slide_is_noticed(monkeypatch):
    listed = {"tanh": op_coverage.read()[1]["tanh"]}
    assert not slid(listed)
    monkeypatch.delitem(RULES, torch.ops.aten.tanh)
    assert "tanh in torch.float32" in slid(listed)


def test_the_command_prints_the_counts(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["op_db", "--only", "^(cumsum|logcumsumexp|to_sparse)$", "--parts", "interpreter"])
    assert main() == 0
    assert "Operators: 1 generated, 1 fallback, 1 excluded\n  to_sparse: sparse" in capsys.readouterr().out


def test_the_check_notices_a_wrong_value():
    (add,) = (op for op in operators() if op.name == "add")
    with pytest.raises(AssertionError):
        for case in cases(add, DTYPES[0]):
            check(lambda function, *args, **kwargs: function(*args, **kwargs) * 1.0001, case)
