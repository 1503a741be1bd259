"""Where a tensor's elements lie in its buffer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fusewright.ir.sizes import Shape, Size, hint, maximum, minimum, product, provably_le

# Layers repeat their layouts, and every pass asks about them.
_remembered = lru_cache(1 << 12)


class Layout(NamedTuple):
    """In elements. The offset counts from the buffer's address, which for an input is its `data_ptr()`."""

    sizes: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(sizes: Sequence[Size], order: Sequence[int] | None = None) -> Layout:
        """A layout without gaps. `order` lists the dimensions from the slowest to the fastest."""
        strides: list[Size] = [0] * len(sizes)
        step: Size = 1
        for dim in reversed(range(len(sizes)) if order is None else order):
            strides[dim] = step
            step = step * sizes[dim]
        return Layout(tuple(sizes), tuple(strides))

    @property
    def numel(self) -> Size:
        return product(self.sizes)

    @property
    @_remembered
    def span(self) -> Size:
        """The elements that a buffer needs in order to hold this layout."""
        if self.is_dense:
            return self.numel + self.offset
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return maximum(last + 1, 0) * minimum(self.numel, 1)

    @property
    @_remembered
    def order(self) -> tuple[int, ...]:
        """The dimensions from the slowest to the fastest. Those of size 1 and repeated ones stay where they are."""
        moving = [dim for dim, size in enumerate(self.sizes) if size != 1 and self.strides[dim] != 0]
        ranked = iter(sorted(moving, key=lambda dim: (-abs(hint(self.strides[dim])), hint(self.sizes[dim]) == 1)))
        return tuple(next(ranked) if dim in moving else dim for dim in range(len(self.sizes)))

    @property
    @_remembered
    def is_dense(self) -> bool:
        """Whether the elements fill one run of memory, each once."""
        step: Size = 1
        for dim in reversed(self.order):
            if self.sizes[dim] != 1 and self.strides[dim] != step:
                return False
            step = step * self.sizes[dim]
        return True

    @property
    @_remembered
    def may_overlap(self) -> bool:
        """Whether several indices might have one place, as in the windows of `unfold`."""
        if self.is_dense or 0 in self.sizes:
            return False
        reach: Size = 0
        for dim in reversed(self.order):
            if self.sizes[dim] != 1 and not provably_le(reach + 1, self.strides[dim]):
                return True
            reach += (self.sizes[dim] - 1) * self.strides[dim]
        return False

    def same_elements(self, other: Layout) -> bool:
        """Whether both put every index in the same place. The stride of a dimension of size 1 means nothing."""
        if (self.sizes, self.offset) != (other.sizes, other.offset):
            return False
        return all(a == b or size == 1 for size, a, b in zip(self.sizes, self.strides, other.strides, strict=True))

    def lies_within(self, span: Size) -> bool:
        return provably_le(0, self.offset) and provably_le(self.span, span)

    def __str__(self) -> str:
        text = f"[{', '.join(map(str, self.sizes))}]"
        if not self.same_elements(Layout.dense(self.sizes)._replace(offset=self.offset)):
            text += f"{{{', '.join(map(str, self.strides))}}}"
        return text if self.offset == 0 else f"{text}+{self.offset}"
