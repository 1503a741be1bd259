"""Memory for graphs where PyTorch's allocator has no private pool to offer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fusewright import compat

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

ALIGNMENT = 256
MIN_BLOCK_BYTES = 1 << 20


class _ThisThread(threading.local):
    take: Callable[[int], torch.Tensor] | None = None  # set while the thread records a graph


_this_thread = _ThisThread()


class GraphMemory:
    """The graphs of one stream take turns, so each lays its tensors out from the start of the same block.

    A block that proves too small is replaced by a larger one. The graphs that use the old one keep it alive.
    """

    def __init__(self, new_block: Callable[[int], torch.Tensor]) -> None:
        """`new_block` gives that many bytes of ordinary memory, even while a graph is being recorded."""
        self._new_block = new_block
        self._block: torch.Tensor | None = None

    @contextmanager
    def lent(self) -> Iterator[list[torch.Tensor]]:
        """Meanwhile this thread's `recordable` allocators draw on it. The graph must keep the list that this gives."""
        blocks: list[torch.Tensor] = []
        used = 0

        def take(nbytes: int) -> torch.Tensor:
            nonlocal used
            nbytes += -nbytes % ALIGNMENT
            if self._block is None or used + nbytes > len(self._block):
                self._block, used = self._new_block(max(2 * (used + nbytes), MIN_BLOCK_BYTES)), 0
            if not blocks or blocks[-1] is not self._block:
                blocks.append(self._block)
            used += nbytes
            return compat.reinterpret(self._block, (nbytes,), (1,), used - nbytes)

        _this_thread.take = take
        try:
            yield blocks
        finally:
            _this_thread.take = None


def recordable(allocate: Allocator, nbytes: int) -> Allocator:
    """An allocator of tensors of `nbytes` that turns to the graph's memory while its thread records one."""

    def allocate_anywhere(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if (take := _this_thread.take) is None:
            return allocate(sizes, strides, dtype)
        return compat.reinterpret(take(nbytes).view(dtype), sizes, strides, 0)

    return allocate_anywhere
