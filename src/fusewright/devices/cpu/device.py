"""The CPU as fusion and the runtime see it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.devices.bound import BoundLaunch
from fusewright.devices.cpu import products
from fusewright.devices.cpu.allocator import Allocator, allocator
from fusewright.devices.cpu.attention import attends, attention
from fusewright.devices.cpu.blocked import blocked
from fusewright.devices.cpu.column import column
from fusewright.devices.cpu.generic import generic
from fusewright.devices.cpu.grouped import grouped
from fusewright.devices.cpu.launcher import RUNNER, launcher
from fusewright.devices.cpu.pointwise import pointwise
from fusewright.devices.cpu.product import small_product
from fusewright.devices.cpu.quantized import quantized_product
from fusewright.devices.cpu.row import row
from fusewright.devices.cpu.scan import scan
from fusewright.devices.cpu.toolchain import CppToolchain
from fusewright.devices.cpu.transpose import transpose
from fusewright.devices.protocol import Graphs, Toolchain
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch, first_to_accept, missed_templates
from fusewright.ir.graph import Node, View
from fusewright.ir.primitives import SCANS
from fusewright.ir.sizes import product, provably_le
from fusewright.plan.assumptions import Assumptions, Refusal
from fusewright.plan.convolutions import Preferences
from fusewright.plan.target import Offer, Question

Scheduler = Callable[[Kernel, Assumptions], Launch | Refusal]

# The first that accepts a kernel gets it.
SCHEDULERS: tuple[Scheduler, ...] = (
    scan,
    grouped,
    quantized_product,
    blocked,
    small_product,
    column,
    row,
    transpose,
    pointwise,
)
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
    graphs: Callable[[], Graphs | None] | None = None

    def __init__(self) -> None:
        self.toolchain: Toolchain = CppToolchain()

    def offer(self, question: Question) -> Offer | Refusal:
        return products.offer(question)

    def attends(self, attention: Node, sizes: Assumptions) -> Refusal | None:
        return attends(attention, sizes)

    def convolves(self, x: View, weight: View) -> Preferences:
        """Channels-last pays for narrow floats and for groups of channels. Dense float32 runs as fast either way."""
        pays = x.dtype.itemsize == 2 or (x.dtype == torch.float32 and weight.sizes[1] != x.sizes[1])
        return Preferences(pays and len(x.sizes) == 4)

    def splits(self, outputs: int, length: int, contiguous: bool) -> int:
        tasks = max(outputs if contiguous else outputs // COLUMNS_FOR_A_TASK, 1)
        parts = min(WANTED_TASKS // tasks, outputs * length // (tasks * MIN_PART_ELEMENTS))
        return parts if parts >= MIN_PARTS else 1

    def takes_prologue(self, product: Node, side: int) -> bool:
        return products.takes_prologue(product, side)

    def pack(self, kernel: Kernel) -> str | None:
        return None

    def schedule(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch]:
        launches = [attention(x, sizes) if x.is_attention else [_schedule(x, sizes)] for x in kernels]
        return [
            launch._replace(pointers=tuple((which, buffer) for _, buffer in launch.pointers))
            for which, own in enumerate(launches)
            for launch in own
        ]

    def launcher(self, launches: Sequence[BoundLaunch], support: Sequence[Any]) -> Callable[..., None]:
        return launcher(launches, support[0])

    def allocator(self, nbytes: int) -> Allocator:
        return allocator(nbytes)


def _schedule(kernel: Kernel, sizes: Assumptions) -> Launch:
    if kernel.find(*SCANS) or not provably_le(product(kernel.extents), MAX_SCALAR_POINTS):
        launch, reasons = first_to_accept((each.__name__, each(kernel, sizes)) for each in SCHEDULERS)
        refusals = missed_templates(kernel, reasons, ("blocked", "small_product"))
        return (launch or generic(kernel, sizes))._replace(refusals=refusals)
    return generic(kernel, sizes)
