"""Lowering for a program that is to run with no vendor's library beside it."""

from collections.abc import Sequence

import torch

from fusewright.heuristics import BY_SIZE, GENERATED, LIBRARY, Candidate
from fusewright.ir.build import Value
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import symbols_of
from fusewright.lower.registry import Target

# Every device has attention templates for heads up to this size.
MAX_HEAD_SIZE = 256


class Standalone:
    """Leaves to the library only what no template can do: float64, and heads whose size is huge or unknown."""

    def __init__(self, device: Target) -> None:
        self._device = device

    def candidates(self, a: Value, b: Value, activation: bool) -> Sequence[Candidate]:
        if compute_type(a.dtype) != torch.float32:
            return [LIBRARY]
        own = [choice for choice in self._device.candidates(a, b, activation) if choice != LIBRARY]
        # A tiling suits only the sizes that it was chosen for.
        return own if GENERATED in own or (own and not symbols_of((*a.sizes, *b.sizes))) else [BY_SIZE]

    def attends(self, q: Value, k: Value, v: Value) -> bool:
        fits = all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in (q.sizes[-1], v.sizes[-1]))
        return (fits and compute_type(q.dtype) == torch.float32) or self._device.attends(q, k, v)
