"""Conditions on sizes that a model computed in floats, such as `int(n * 0.25) == 3` or `n / 16 < 1`.

`torch.export` takes note of them, but leaves them out of its graph. A file's conditions are in integers, so one that
has no exact form in integers becomes the run of sizes around the example for which it holds.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from fusewright.compat import export as private

# A run is followed this far on each side of the example, and the file refuses the sizes beyond.
MAX_RUN = 1 << 20
ADVICE = "Compute it in integers, as `n // 4` for `int(n * 0.25)` and `n < 16` for `n / 16 < 1`, or fix the size"


@cache
def run_of(condition: Any, low: int, example: int, high: int | None) -> tuple[int, int]:
    """The least and the greatest value of the condition's one symbol."""
    holds = private.as_function(condition, *condition.free_symbols)
    first, last = max(low, example - MAX_RUN), min(high or example + MAX_RUN, example + MAX_RUN)
    return _end_of_run(holds, example, first, -1), _end_of_run(holds, example, last, 1)


def _end_of_run(holds: Callable[[int], bool], start: int, end: int, step: int) -> int:
    for size in range(start, end + step, step):
        try:
            if not holds(size):
                return size - step
        except (ArithmeticError, ValueError):  # the model would have raised it too
            return size - step
    return end
