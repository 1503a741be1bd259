"""PyTorch's operator database against eager: a seeded slice, or with FUSEWRIGHT_TEST_ALL=1 all of it."""

import random

import pytest

from tests.lower.op_samples import DTYPES, EVERYTHING, cases, check, operators
from tests.support import compiled_trace, interpret

pytestmark = pytest.mark.filterwarnings("ignore")  # eager warns about many samples

PAIRS = [(op, dtype) for op in operators() for dtype in DTYPES if op.supports_dtype(dtype, "cpu")]


def some_pairs(count):
    chosen = PAIRS if EVERYTHING else random.Random(0).sample(PAIRS, count)
    return [pytest.param(op, dtype, id=f"{op.full_name}-{dtype}") for op, dtype in chosen]


def compiled(function, /, *args, **kwargs):
    return compiled_trace(lambda args, kwargs: function(*args, **kwargs), args, kwargs)[1]()


@pytest.mark.parametrize(("op", "dtype"), some_pairs(600))
def test_interpreted(op, dtype):
    for case in cases(op, dtype, None if EVERYTHING else 2):
        check(interpret, case)


@pytest.mark.parametrize(("op", "dtype"), some_pairs(24))
def test_compiled(op, dtype):
    for case in cases(op, dtype, 2 if EVERYTHING else 1):
        check(compiled, case)


def test_the_check_notices_a_wrong_value():
    (add,) = (op for op in operators() if op.name == "add")
    with pytest.raises(AssertionError):
        for case in cases(add, DTYPES[0]):
            check(lambda function, *args, **kwargs: function(*args, **kwargs) * 1.0001, case)
