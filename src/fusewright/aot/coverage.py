"""Finds sizes that nothing made so far is right for. Conditions are evaluated at all the points of a range at once."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import torch

from fusewright.ir.sizes import Expr, Size

# A range with more combinations of sizes than this is sampled.
MAX_POINTS = 1 << 18
# A size with no upper bound is sampled this far, which is past every limit of 32-bit indices.
FARTHEST = 1 << 33
# Kernels ask whether sizes divide by powers of two up to this one.
MAX_ALIGNMENT_BITS = 8

# Float64 is exact up to 2^53, and beyond that it does not wrap around.
_FUNCTIONS: dict[str, Any] = {
    "floordiv": lambda a, b: torch.where(b == 0, 0, a.div(b, rounding_mode="floor")),
    "mod": lambda a, b: torch.where(b == 0, 0, a - b * a.div(b, rounding_mode="floor")),
    "min": torch.minimum,
    "max": torch.maximum,
    "ceil_log2": lambda a: torch.frexp((a - 1).clamp(min=0)).exponent.double(),
    "exp2": torch.exp2,
}
_DOUBLES: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}


class Points:
    """Values for symbols, by name. A set of points is a mask over them."""

    def __init__(self, ranges: Mapping[str, tuple[int | None, int | None]], example: Mapping[str, int]) -> None:
        spans = [
            (-FARTHEST if low is None else max(low, -FARTHEST), FARTHEST if high is None else min(high, FARTHEST))
            for low, high in ranges.values()
        ]
        if math.prod(high - low + 1 for low, high in spans) <= MAX_POINTS:
            axes = [torch.arange(low, high + 1, **_DOUBLES) for low, high in spans]
            columns = [grid.flatten() for grid in torch.meshgrid(axes, indexing="ij")] if axes else []
        else:
            random = torch.Generator().manual_seed(0)
            columns = [_sampled(*span, example.get(name), random) for name, span in zip(ranges, spans, strict=True)]
        self._columns = dict(zip(ranges, columns, strict=True))
        self.all = torch.ones(len(columns[0]) if columns else 1, dtype=torch.bool, device="cpu")
        self._distance = torch.zeros(len(self.all), **_DOUBLES)
        for name, column in self._columns.items():
            self._distance += (column.abs().log1p() - math.log1p(example.get(name, 0))).abs()
        self._masks: dict[Size, torch.Tensor] = {}
        self._atom = lru_cache(maxsize=64)(self._value)

    def _value(self, size: Size) -> Any:
        if isinstance(size, int):
            return torch.tensor(size, **_DOUBLES)
        if size.kind == "symbol":
            return self._columns[size.text]
        if size.kind == "sum":
            return sum(math.prod(map(self._atom, factors), start=float(scale)) for factors, scale in size.args)
        return _FUNCTIONS[size.kind](*map(self._value, size.args))

    def where(self, conditions: Iterable[Size]) -> torch.Tensor:
        """The points at which every condition is at least 0."""
        mask = self.all.clone()
        for condition in conditions:
            if condition not in self._masks:
                self._masks[condition] = self._value(condition) >= 0
            mask &= self._masks[condition]
        return mask

    def take_nearest(self, mask: torch.Tensor) -> dict[str, int] | None:
        """Remove the point that is most like the example from a set, and give its values."""
        if not mask.any():
            return None
        index = int(torch.where(mask, self._distance, math.inf).argmin())
        mask[index] = False
        return {name: int(column[index]) for name, column in self._columns.items()}

    def knows(self, size: Size) -> bool:
        return not isinstance(size, Expr) or all(symbol.text in self._columns for symbol in size.symbols)


def _sampled(low: int, high: int, example: int | None, random: torch.Generator) -> torch.Tensor:
    """Even over the orders of magnitude, with round numbers and the ends of the range more often than by chance."""

    def uniform() -> torch.Tensor:
        return torch.rand(MAX_POINTS, generator=random, **_DOUBLES)

    start = max(low, 0)
    values = (uniform() * math.log(max(high, -low) - start + 2)).exp().floor() + (start - 1)
    step = (uniform() * 2 - 1).clamp(min=0).mul(MAX_ALIGNMENT_BITS).ceil().exp2()
    values = torch.where(values < step, values, values - values % step)
    values = torch.where(uniform() < 1 / 64, high, values)
    if low < 0:
        values = torch.where(uniform() < 1 / 4, -values, values)
    if example is not None:
        values[0] = example
    return values.clamp(low, high)
