"""A compiled graph, as a description for the runtime: numbered memories, and stages of steps over them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusewright.fusion.kernel import Kernel
from fusewright.fusion.notes import Note
from fusewright.ir.graph import Fallback
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, Size
from fusewright.passes.reinplace import KeptCopy


class Memory(NamedTuple):
    """A buffer, through all its versions. A tensor that stands for it has this layout."""

    layout: Layout
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> Size:
        return self.layout.span * self.dtype.itemsize


class Window(NamedTuple):
    """A tensor on a memory."""

    memory: int
    layout: Layout
    dtype: torch.dtype


class KernelStep(NamedTuple):
    """Independent kernels, and for each the memory behind each of its buffers."""

    device: torch.device
    kernels: tuple[Kernel, ...]
    buffers: tuple[tuple[int, ...], ...]
    notes: tuple[Note, ...] = ()

    @property
    def memories(self) -> list[int]:
        return [memory for buffers in self.buffers for memory in buffers]

    @property
    def written(self) -> tuple[int, ...]:
        pairs = zip(self.kernels, self.buffers, strict=True)
        return tuple(
            m for kernel, memories in pairs for m, b in zip(memories, kernel.buffers, strict=True) if b.written
        )


class CallStep(NamedTuple):
    device: torch.device
    fallback: Fallback
    operands: tuple[Window, ...]
    results: dict[int, int]  # for each result that is used, the memory that it becomes
    written: tuple[int, ...]
    source: str

    @property
    def memories(self) -> list[int]:
        return [*(window.memory for window in self.operands), *self.results.values()]


Step = KernelStep | CallStep


@dataclass(frozen=True)
class Stage:
    """Steps that are bound to sizes, and perhaps replayed, as one. Only the last may bind new symbols."""

    steps: tuple[Step, ...]
    symbols: tuple[Expr, ...]  # known when it starts
    takes: tuple[int, ...]  # memories that exist before it
    gives: tuple[int, ...]  # memories that it makes, and that outlive it
    offsets: dict[int, Size]  # in bytes, for the memories that lie in their device's arena
    arenas: dict[torch.device, Size]
    replayable: bool
    changes: frozenset[int]  # the memories that it takes and writes to
    traffic: Size  # the bytes of each step's memories, added up

    @property
    def binds(self) -> tuple[Expr, ...]:
        last = self.steps[-1]
        return last.fallback.binds if isinstance(last, CallStep) else ()


@dataclass(frozen=True)
class Program:
    memories: tuple[Memory, ...]
    inputs: tuple[Window | Size | None, ...]
    constants: dict[int, torch.Tensor]
    written: tuple[int, ...]  # positions of the inputs that it changes
    stages: tuple[Stage, ...]
    returned: tuple[Window, ...]
    outputs: tuple[Any, ...]  # an Operand into `returned`, a size or a Python constant
    copies: tuple[KeptCopy, ...]  # writes that could not be made in place, and why
    released: frozenset[int] = frozenset()  # memories of inputs whose tensors it empties after their last use
