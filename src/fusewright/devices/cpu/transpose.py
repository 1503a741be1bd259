"""Kernels without folds whose accesses disagree on the fastest axis. They go tile by tile."""

from fusewright.devices.cpu.function import MAX_LANES, Function, serial_axes
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

# Memory is quick only in runs of several hundred bytes, both ways. A tile still fits the second-level cache.
TILE_LANES, TILE_ACROSS = 256, 128
# Keeps a tile's rows from falling into the same few sets of the cache.
PITCH = TILE_LANES + MAX_LANES
# Along so short an axis a strided access uses whole cache lines anyway.
MAX_SHORT_AXIS = 7


def transpose(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if kernel.inner or serial_axes(kernel):
        return Refusal("the kernel has folds, or stores that must keep their order")
    *others, lanes = range(len(kernel.outer))
    strides = {position: kernel.ops[position].attr.place.strides for position in kernel.find("load", "store")}
    crossing = {position: steps for position, steps in strides.items() if steps[lanes] not in (0, 1)}
    across = max(others, key=lambda axis: sum(steps[axis] == 1 for steps in crossing.values()), default=lanes)
    crossed = [position for position, steps in crossing.items() if steps[across] == 1]
    if not crossed:
        return Refusal("the accesses agree on the fastest axis")
    if any(provably_le(kernel.outer[axis], MAX_SHORT_AXIS) for axis in (across, lanes)):
        return Refusal("an axis is too short for tiles")

    f = Function("transpose", kernel, lanes)
    f.headers.append("transpose.h")
    others.remove(across)
    # The other crossed accesses go lane by lane, but within the tile.
    staged = [p for p in crossed if kernel.ops[p].kind == "load" and not kernel.ops[p].operands]
    with f.tasks([*others, across, lanes], {across: TILE_ACROSS, lanes: TILE_LANES}):
        for position in staged:
            op = kernel.ops[position]
            tile = f.array(f"tile{position}", compute_type(op.dtype), TILE_ACROSS * PITCH)
            corner = [f"{'i' if axis in others else 'begin'}{axis}" for axis in range(len(kernel.outer))]
            source = f"p{op.attr.buffer} + {f.arguments.affine(op.attr.place, corner)}"
            counts = f"end{lanes} - begin{lanes}, end{across} - begin{across}"
            f.out.line(f"fw::transpose({tile}, {PITCH}, {source}, {f.stride(op.attr.place, lanes)}, {counts});")
        with f.loops([across, lanes], kernel.stores, [across, lanes]):
            for position in staged:
                place = f"(i{across} - begin{across}) * {PITCH} + (i{lanes} - begin{lanes})"
                f.define(position, f"fw::load(tile{position} + {place}, fw::Full{{}})")
            f.store(kernel.stores)
    return f.launch()
