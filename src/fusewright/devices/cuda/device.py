"""A GPU as fusion and the runtime see it."""

from collections.abc import Callable, Sequence

import torch

from fusewright.devices.cuda.attention.choice import attends, attention
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.loops.folding import reduction, row
from fusewright.devices.cuda.loops.pointwise import pointwise
from fusewright.devices.cuda.loops.scan import scan
from fusewright.devices.cuda.loops.transpose import transpose
from fusewright.devices.cuda.products import choice
from fusewright.devices.cuda.products.grouped import grouped
from fusewright.devices.cuda.products.matvec import matvec
from fusewright.devices.cuda.products.quantized_matvec import quantized_matvec
from fusewright.devices.cuda.products.skinny import skinny
from fusewright.devices.cuda.products.tiled import tiled
from fusewright.devices.cuda.writing.parts import Part, launches
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch, first_to_accept, missed_templates
from fusewright.ir.graph import Node, View
from fusewright.ir.sizes import hint, product
from fusewright.plan.assumptions import Assumptions, Refusal
from fusewright.plan.convolutions import Preferences
from fusewright.plan.target import Offer, Question

Scheduler = Callable[[Kernel, Assumptions, Card], Part | Refusal]

# The first that accepts a kernel gets it.
SCHEDULERS: tuple[Scheduler, ...] = (
    attention,
    scan,
    grouped,
    tiled,
    skinny,
    quantized_matvec,
    matvec,
    transpose,
    pointwise,
    reduction,
    row,
)
# A kernel this small costs about as much as its launch, so it shares one.
MAX_PACKED_POINTS = 1 << 18
# A cluster takes a row this long in one pass.
MAX_UNSPLIT_ROW = 1 << 18
# A block folds a column this short in about the time that a second launch would take.
MAX_UNSPLIT_COLUMN = 1024
# A split aims at this many blocks for each multiprocessor, and leaves each at least this many elements.
SPLIT_BLOCKS, MIN_BLOCK_ELEMENTS = 4, 1 << 14
COLUMNS_FOR_A_BLOCK = 256


class CudaDevice:
    support: tuple[tuple[str, str], ...] = ()

    def __init__(self, card: Card) -> None:
        self.card = card
        self.toolchain, self.uses_arena, self.graphs = card.toolchain, card.uses_arena, card.graphs
        self.launcher, self.allocator = card.launcher, card.allocator

    def offer(self, question: Question) -> Offer | Refusal:
        return choice.offer(question, self.card)

    def attends(self, attention: Node, sizes: Assumptions) -> Refusal | None:
        return attends(attention, sizes, self.card)

    def convolves(self, x: View, weight: View) -> Preferences:
        """The tensor cores read 16 bytes of channels at once. cuDNN converts any other layout, and converts back."""
        on_tensor_cores = x.dtype in (torch.float16, torch.bfloat16, torch.float32)
        multiple, is_narrow = 16 // x.dtype.itemsize, x.dtype.itemsize == 2
        return Preferences(on_tensor_cores, separate_bias=True, channel_multiple=multiple, as_product=is_narrow)

    def takes_prologue(self, product: Node, side: int) -> bool:
        return choice.takes_prologue(product, side)

    def splits(self, outputs: int, length: int, contiguous: bool) -> int:
        if contiguous and length <= MAX_UNSPLIT_ROW and self.card.largest_cluster > 1:
            return 1
        blocks = max(outputs if contiguous else outputs // COLUMNS_FOR_A_BLOCK, 1)
        if blocks >= 2 * self.card.multiprocessors:
            return 1
        parts = min(SPLIT_BLOCKS * self.card.multiprocessors, outputs * length // MIN_BLOCK_ELEMENTS) // blocks
        return parts if parts >= 4 and length > MAX_UNSPLIT_COLUMN else 1

    def pack(self, kernel: Kernel) -> str | None:
        if kernel.find("matmul"):
            return choice.family(kernel)
        if all(op.kind in ("load", "store") for op in kernel.ops) and kernel.buffers[0].constant:
            return "small"  # many weights may be copied to another layout at once
        if kernel.is_attention:
            return None
        if hint(product(kernel.extents)) <= MAX_PACKED_POINTS:
            return "small"
        return " ".join(op.kind for op in kernel.ops)  # the same work on several tensors, as in an optimizer

    def schedule(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch]:
        parts = {kernel: self._part(kernel, kernels, sizes) for kernel in dict.fromkeys(kernels)}
        return launches(kernels, [parts[kernel] for kernel in kernels], sizes, self.card)

    def _part(self, kernel: Kernel, step: Sequence[Kernel], sizes: Assumptions) -> Part:
        def ask(scheduler: Scheduler) -> Part | Refusal:
            more = [step] if scheduler in (skinny, quantized_matvec) else []
            return scheduler(kernel, sizes, self.card, *more)

        made, reasons = first_to_accept((scheduler.__name__, ask(scheduler)) for scheduler in SCHEDULERS)
        assert made is not None, reasons
        return made._replace(refusals=made.refusals + missed_templates(kernel, reasons, ("tiled", "skinny", "matvec")))
