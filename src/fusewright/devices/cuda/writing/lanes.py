"""How many neighbouring points a thread takes at once, and which accesses can then be single wide ones."""

from typing import NamedTuple

from fusewright.fusion.kernel import Affine, Kernel, Op
from fusewright.fusion.pairs import pair_of
from fusewright.ir.attention import ATTENTIONS
from fusewright.ir.sizes import Size, product
from fusewright.plan.assumptions import Assumptions

ACCESS_BYTES = 16
MAX_LANES = 8
# A run shorter than this is not worth the code for its ragged ends.
MIN_RAGGED_EXTENT = 64
# Leaves room for the points past the end that a last block computes before it sees that they are.
MAX_INT32_INDEX = 2**31 - 2**24


class Lanes(NamedTuple):
    axis: int
    width: int = 1
    ragged: bool = False  # the ends of each run along the axis go one point at a time
    lead: Affine | None = None  # vectors start wherever this is a multiple of the width, not the coordinate


def accesses(kernel: Kernel) -> list[Op]:
    return [kernel.ops[position] for position in kernel.find("load", "store", "accumulate")]


def spans(kernel: Kernel, op: Op) -> bool:
    """Whether an access moves along every axis, unlike that of a bias."""
    moving = zip(op.attr.place.strides, kernel.extents, strict=True)
    return bool(op.attr.steps) or all(stride != 0 or extent == 1 for stride, extent in moving)


def choose_lanes(kernel: Kernel, axis: int, sizes: Assumptions, may_be_ragged: bool) -> Lanes:
    extent = kernel.extents[axis]
    running = [op for op in accesses(kernel) if op.attr.place.strides[axis] == 1 or pair_of(kernel, op, axis)]
    main = [op for op in running if spans(kernel, op)] or running
    if not main:
        return Lanes(axis)
    width = min(ACCESS_BYTES // max(op.dtype.itemsize for op in main), MAX_LANES)
    plain = Lanes(axis, width)
    unbroken = (op for op in reversed(main) if not op.attr.steps and op.attr.place.strides[axis] == 1)
    lead = next((op for op in unbroken if kernel.buffers[op.attr.buffer].aligned), None)
    shifted = lead is not None and not is_wide(kernel, lead, plain, sizes)
    if not shifted and sizes.divides(width, extent):
        return plain
    if may_be_ragged and sizes.at_most(MIN_RAGGED_EXTENT, extent):
        return Lanes(axis, width, True, lead.attr.place if lead and shifted else None)
    while not sizes.divides(width, extent):
        width //= 2
    return Lanes(axis, width)


def starts(place: Affine, lanes: Lanes) -> list[Size]:
    """If all of these are multiples of the width, then so is `place` at each vector's first lane."""
    lead = lanes.lead or Affine(0, (0,) * len(place.strides))
    others = (
        own - led for axis, (own, led) in enumerate(zip(place.strides, lead.strides, strict=True)) if axis != lanes.axis
    )
    return [place.offset - lead.offset, *others]


def is_wide(kernel: Kernel, op: Op, lanes: Lanes, sizes: Assumptions) -> bool:
    """Whether the lanes of an access are neighbours in memory, and aligned as a whole."""
    access, unit = op.attr, min(lanes.width, ACCESS_BYTES // op.dtype.itemsize)
    if access.place.strides[lanes.axis] != 1 or not kernel.buffers[access.buffer].aligned:
        return False
    return sizes.divides(unit, *starts(access.place, lanes), *access.steps)


def wide_pair(kernel: Kernel, op: Op, lanes: Lanes, sizes: Assumptions) -> tuple[Op, Op] | None:
    """The pair that `op` is one of, if the lanes of both together are aligned as a whole."""
    pair, unit = pair_of(kernel, op, lanes.axis), min(2 * lanes.width, ACCESS_BYTES // op.dtype.itemsize)
    if pair is None or lanes.lead or not kernel.buffers[op.attr.buffer].aligned:
        return None
    return pair if sizes.divides(unit, *starts(pair[0].attr.place, lanes), *op.attr.steps) else None


def fits_int32(kernel: Kernel, sizes: Assumptions) -> bool:
    def magnitude(size: Size) -> Size:
        return size if sizes.at_most(0, size) else -size

    places = dict.fromkeys(op.place for op in kernel.ops if op.place)
    reaches = [
        magnitude(place.offset)
        + sum(magnitude(s) * (n - 1) for s, n in zip(place.strides, kernel.extents, strict=True))
        for place in places
    ]
    # The tokens of a paged attention are not repeated for each sequence.
    is_paged = any(op.kind in ATTENTIONS and op.attr.paging for op in kernel.ops)
    counts = [product(kernel.outer[is_paged:]), product(kernel.inner)]
    return all(sizes.at_most(reach, MAX_INT32_INDEX) for reach in (*reaches, *counts))
