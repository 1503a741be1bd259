"""Kernels without folds."""

from fusewright.devices.cpu.function import Function, serial_axes
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.pairs import by_whole_pairs
from fusewright.fusion.scheduler import Launch
from fusewright.ir.sizes import provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

# Threads divide the fastest axis at multiples of this, so they share few cache lines and only a row's end has a tail.
GRAIN = 64
# So short an axis would leave most lanes idle, and they run along the next one.
MAX_SHORT_AXIS = 3
# The short axis is then walked outside the lanes, over a block that stays in the first-level cache.
SHORT_AXIS_BLOCK = 256


def pointwise(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if kernel.inner:
        return Refusal("the kernel has folds")
    kernel = by_whole_pairs(kernel)
    serial = serial_axes(kernel)
    axes = range(len(kernel.outer))
    long = [axis for axis in axes if not provably_le(kernel.outer[axis], MAX_SHORT_AXIS)]
    lanes = long[-1] if long and not serial else axes[-1]
    short = axes[lanes + 1 :]
    shared = [axis for axis in axes[: lanes + 1] if axis not in serial]
    blocks = {} if lanes in serial else {lanes: GRAIN}
    f = Function("pointwise", kernel, lanes)
    with (
        f.tasks(shared, blocks, SHORT_AXIS_BLOCK // GRAIN if short else None if blocks else 1),
        f.loops([*(axis for axis in serial if axis != lanes), *short, lanes], kernel.stores, blocks),
    ):
        f.store(kernel.stores)
    return f.launch()
