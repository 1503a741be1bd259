"""PyTorch's operator database on the interpreter: a seeded slice, or all of it with FUSEWRIGHT_TEST_ALL=1."""

import pytest

from tests.lower.op_samples import DTYPES, EVERYTHING, cases, check, operators
from tests.support import interpret


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", operators(), ids=lambda op: op.full_name)
def test_matches_eager(op, dtype):
    if op.supports_dtype(dtype, "cpu"):
        for case in cases(op, dtype, None if EVERYTHING else 1):
            check(interpret, case)
