"""What Fusewright needs to know of PyTorch's CUDA allocator in order to record graphs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

_C: Any = torch._C

# From this version on the allocator must be told that a capture has begun, which only PyTorch's CUDAGraph can do.
MARKS_CAPTURES = torch.__version__ >= (2, 13)  # type: ignore[operator]


def has_private_pools() -> bool:
    """Only the native caching allocator keeps memory that was freed during a capture for the graph's later use."""
    uncached = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"
    return torch.cuda.get_allocator_backend() == "native" and not uncached


def is_caching() -> bool:
    """False after `torch.cuda.caching_allocator_enable(False)`. An older PyTorch cannot be asked."""
    return getattr(_C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)()


@contextmanager
def allocating_from(index: int, pool: Any) -> Iterator[None]:
    """Meanwhile, tensors made on the current stream come from a private pool, which nothing else will reuse."""
    _C._cuda_beginAllocateCurrentStreamToPool(index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(index, pool)


def stop_allocating_from(index: int, pool: Any) -> None:
    """A CUDAGraph whose capture was spoiled may or may not have done this itself."""
    with suppress(RuntimeError):
        _C._cuda_endAllocateToPool(index, pool)


def mapped(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor of the GPU on the same pinned memory, which has one address for all. It does not keep `pinned` alive."""
    storage = _C._construct_storage_from_data_pointer(pinned.data_ptr(), device, pinned.nbytes)
    return torch.empty(0, dtype=pinned.dtype, device=device).set_(storage, 0, pinned.shape, pinned.stride())
