"""New tensors. For a large one the cost is the page faults of its first write.

Huge pages cut their number 512-fold, but a virtual machine can be very slow to provide one. So the latest large
storages are remembered, and one that its owner has dropped is given out again.
"""

import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache

import torch

from fusewright import compat

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

HUGE_PAGE_BYTES = 2 << 20
# The least that holds a whole huge page wherever it starts.
MIN_HUGE_BYTES = 2 * HUGE_PAGE_BYTES
# At most this much memory is kept after its tensors have died.
MAX_REMEMBERED_BYTES = 256 << 20


@cache
def _madvise() -> Callable[[int, int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


class _Block:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.address, self.nbytes = storage, storage.data_ptr(), storage.nbytes()

    def references(self) -> int:
        """Python's, since everybody who asks a tensor for its storage gets this same object."""
        return sys.getrefcount(self.storage) + weakref.getweakrefcount(self.storage)

    def is_free(self) -> bool:
        """Resizing it, sharing it with a process, or giving it to NumPy leaves a mark."""
        if compat.storage_users(self.storage) or self.references() > _references_of_a_free_block():
            return False
        is_in_place = self.storage.nbytes() == self.nbytes and self.storage.data_ptr() == self.address
        return is_in_place and self.storage.resizable()


@cache
def _references_of_a_free_block() -> int:
    return _Block(torch.UntypedStorage(1, device="cpu")).references()


class _Blocks:
    """A thread that finds another one in here goes without, so that nothing ever waits, even after a fork."""

    def __init__(self) -> None:
        self._lock, self._blocks = threading.Lock(), list[_Block]()  # the latest last

    def take(self, nbytes: int) -> torch.UntypedStorage:
        if nbytes > MAX_REMEMBERED_BYTES or not self._lock.acquire(blocking=False):
            return _on_huge_pages(nbytes)
        try:
            block = next((x for x in reversed(self._blocks) if x.nbytes == nbytes and x.is_free()), None)
            self._blocks = [x for x in self._blocks if x is not block]
            while sum(x.nbytes for x in self._blocks) + nbytes > MAX_REMEMBERED_BYTES:
                del self._blocks[0]
            self._blocks.append(block or _Block(_on_huge_pages(nbytes)))
            return self._blocks[-1].storage
        finally:
            self._lock.release()


_blocks = _Blocks()


def _on_huge_pages(nbytes: int) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(nbytes, device="cpu")
    start, end = -(-storage.data_ptr() // HUGE_PAGE_BYTES), (storage.data_ptr() + nbytes) // HUGE_PAGE_BYTES
    if hasattr(mmap, "MADV_HUGEPAGE"):  # only advice: where it is refused the memory is as good as any
        _madvise()(start * HUGE_PAGE_BYTES, (end - start) * HUGE_PAGE_BYTES, mmap.MADV_HUGEPAGE)
    return storage


def allocator(nbytes: int) -> Allocator:
    empty = compat.EMPTY_STRIDED["cpu"]

    def large(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with compat.without_modes(), compat.without_torch_function(), compat.without_autograd():
            return empty((0,), (1,), dtype).set_(_blocks.take(nbytes), 0, sizes, strides)

    return empty if nbytes < MIN_HUGE_BYTES else large
