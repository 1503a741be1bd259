"""All that the runtime knows about a device."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from fusewright.devices.bound import BoundLaunch
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch, Limits
from fusewright.plan.assumptions import Assumptions
from fusewright.plan.target import Target


class Toolchain(Protocol):
    @property
    def identity(self) -> str:
        """All that a binary depends on besides its source: compiler, flags, headers and target."""

    def compile(self, source: str, name: str) -> bytes:
        """Several threads call this at once."""

    def load(self, binary: bytes, name: str) -> Any:
        """The function `name`, ready to be launched."""


class Graphs(Protocol):
    """Recording and replay of launches on one stream. Its graphs share their memory, so they take turns by `lock`."""

    lock: threading.Lock
    records_calls: bool  # whether `work` may call PyTorch's ops that allocate, and not only launch kernels

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """A function that repeats what `work` launches, or None if recording failed. Nothing runs meanwhile."""

    def copy(self, target: int, source: int, nbytes: int) -> None: ...


class Device(Target, Limits, Protocol):
    """The code generator of one device, such as `cuda:1`.

    What holds with or without one, such as `alignment` and `dispatches_fallbacks`, is in `devices.plugin_for(where)`.
    """

    toolchain: Toolchain
    # (name, source) of functions that launchers need, compiled beside the first kernels and passed to `launcher`.
    support: tuple[tuple[str, str], ...]
    # Whether intermediate buffers share one allocation. A sanitizer sees no overrun inside one.
    uses_arena: bool
    # Gives the current stream's graphs, or None while the user is recording it. None if the device has no replay.
    graphs: Callable[[], Graphs | None] | None

    def __hash__(self) -> int: ...

    def schedule(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch]:
        """Launches, to run in order, that do the work of these independent kernels."""

    def launcher(self, launches: Sequence[BoundLaunch], support: Sequence[Any]) -> Callable[..., None]:
        """A function of addresses that runs the launches in order. Several threads call it at once."""

    def allocator(self, nbytes: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
        """A function of sizes, strides and dtype that makes a tensor of this many bytes."""
