"""The CPU as fusion and the runtime see it."""

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.devices.cpu.allocator import Allocator, allocator
from fusewright.devices.cpu.column import column
from fusewright.devices.cpu.generic import generic
from fusewright.devices.cpu.launcher import RUNNER, launcher
from fusewright.devices.cpu.pointwise import pointwise
from fusewright.devices.cpu.row import row
from fusewright.devices.cpu.toolchain import CppToolchain
from fusewright.devices.protocol import BoundLaunch, Toolchain
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Assumptions, Launch, Refusal
from fusewright.ir.build import Value
from fusewright.ir.graph import Node
from fusewright.ir.sizes import product, provably_le

Scheduler = Callable[[Kernel, Assumptions], Launch | Refusal]

# The first that accepts a kernel gets it.
SCHEDULERS: tuple[Scheduler, ...] = (column, row, pointwise)
# So few points gain nothing from vectors, and scalar loops compile sooner.
MAX_SCALAR_POINTS = 4
# A reduction is split until it has this many tasks, which keeps a large machine busy...
WANTED_TASKS = 32
# ...but a task keeps this many elements, and a reduction that would get few parts is not worth a second kernel.
MIN_PART_ELEMENTS = 32 * 1024
MIN_PARTS = 8
# The columns that a thread needs side by side in order to stream through memory.
COLUMNS_FOR_A_TASK = 512


class CpuDevice:
    support: tuple[tuple[str, str], ...] = (RUNNER,)
    uses_arena = True

    def __init__(self) -> None:
        self.toolchain: Toolchain = CppToolchain()

    def multiplies(self, a: Value, b: Value) -> bool:
        return False

    def attends(self, q: Value, k: Value, v: Value) -> bool:
        return False

    def splits(self, outputs: int, length: int, contiguous: bool) -> int:
        tasks = max(outputs if contiguous else outputs // COLUMNS_FOR_A_TASK, 1)
        parts = min(WANTED_TASKS // tasks, outputs * length // (tasks * MIN_PART_ELEMENTS))
        return parts if parts >= MIN_PARTS else 1

    def takes_prologue(self, product: Node, side: int) -> bool:
        return True

    def pack(self, kernel: Kernel) -> str | None:
        return None

    def schedule(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch]:
        launches = [_schedule(kernel, sizes) for kernel in kernels]
        return [
            launch._replace(pointers=tuple((which, buffer) for _, buffer in launch.pointers))
            for which, launch in enumerate(launches)
        ]

    def launcher(self, launches: Sequence[BoundLaunch], support: Sequence[Any]) -> Callable[..., None]:
        return launcher(launches, support[0])

    def allocator(self, nbytes: int) -> Allocator:
        return allocator(nbytes)


def _schedule(kernel: Kernel, sizes: Assumptions) -> Launch:
    if not provably_le(product(kernel.extents), MAX_SCALAR_POINTS):
        for scheduler in SCHEDULERS:
            if isinstance(launch := scheduler(kernel, sizes), Launch):
                return launch
    return generic(kernel, sizes)
