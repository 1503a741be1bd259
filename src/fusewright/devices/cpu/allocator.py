"""New tensors. For a large one the cost is the page faults of its first write, which huge pages cut 512-fold."""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache

import torch

from fusewright.compat import EMPTY_STRIDED

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

HUGE_PAGE_BYTES = 2 << 20
# The least that holds a whole huge page wherever it starts.
MIN_HUGE_BYTES = 2 * HUGE_PAGE_BYTES


@cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def allocator(nbytes: int) -> Allocator:
    empty = EMPTY_STRIDED["cpu"]
    if nbytes < MIN_HUGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return empty
    madvise = _madvise()

    def empty_on_huge_pages(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = empty(sizes, strides, dtype)
        address = tensor.data_ptr()
        start, end = -(-address // HUGE_PAGE_BYTES), (address + nbytes) // HUGE_PAGE_BYTES
        # Only advice: where it is refused the tensor is as good as any.
        madvise(start * HUGE_PAGE_BYTES, (end - start) * HUGE_PAGE_BYTES, mmap.MADV_HUGEPAGE)
        return tensor

    return empty_on_huge_pages
