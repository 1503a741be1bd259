"""What a vendor says about a device. This is public, and does not change; `adapter.py` fits it to the internals."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.fusion.kernel import Kernel
from fusewright.ir.primitives import DTYPES
from fusewright.ir.sizes import Size
from fusewright.plan.assumptions import Assumptions, Refusal


class Code(NamedTuple):
    """A scheduler's answer. `values` and `grid` may hold symbolic sizes, and reach the loaded function as ints."""

    name: str
    source: str
    values: Sequence[Size] = ()
    grid: Sequence[Size] = ()


Scheduler = Callable[[Kernel, Assumptions], Code | Refusal]
# Takes the address of each of the kernel's buffers, then the code's values, then its grid.
Function = Callable[[Sequence[int], Sequence[int], Sequence[int]], None]


class Plugin:
    """One device, such as `npu:1`. As it stands, this describes a device on which every op is left to PyTorch."""

    # Tried in order for each kernel.
    schedulers: Sequence[Scheduler] = ()
    # What they generate, besides the kinds of op that every kernel may have. Other work never reaches them.
    primitives: Collection[str] = ()
    dtypes: Collection[torch.dtype] = DTYPES
    # "cpu" or "cuda": Fusewright's schedulers of that name take what the device's own do not.
    borrows: str | None = None
    # Ops that are always left to PyTorch, and ops whose results are copied if their layout is not as promised.
    fallback_ops: Collection[Any] = ()
    skip_layout_checks: Collection[Any] = ()
    # In bytes. Every new tensor has it, and so does every buffer that a kernel is told is aligned.
    alignment: int = 16
    # Whether PyTorch has no C shim for the device, so that a native host calls each fallback through the dispatcher.
    dispatches_fallbacks: bool = True
    # Part of the keys of the disk cache. It must change whenever `compile` or a heuristic does.
    version: str = ""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def compile(self, source: str, name: str) -> bytes:
        """What to keep on disk for a `Code`. Several threads call this at once."""
        return source.encode()

    def load(self, binary: bytes, name: str) -> Function:
        """A function that starts the kernel after the device's earlier work. Several threads may call it at once."""
        raise NotImplementedError("a plug-in with schedulers must define load()")

    def splits(self, outputs: int, length: int, contiguous: bool) -> int | None:
        """Into how many partial results to split a reduction. None leaves it to the borrowed schedulers, or is 1."""
        return None

    def generates_product(self, batch: int, m: int, n: int, k: int, dtype: torch.dtype) -> bool | None:
        """Whether `[m, k] @ [k, n]` becomes a kernel. None leaves it to the borrowed schedulers, or is False."""
        return None
