"""Kernels with no folds. Each thread takes a few vectors, and loads them all before it uses any."""

from collections.abc import Sequence

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import Lanes, choose_lanes, is_wide, spans, wide_pair
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.fusion.kernel import Kernel, Op
from fusewright.fusion.pairs import by_whole_pairs
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.sizes import ceil_div, product, provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

THREADS = 256
# So few points are latency-bound: a thread for each finishes soonest, and compiles soonest.
MAX_SCALAR_POINTS = 4096
# What a thread should have in flight for a full multiprocessor to cover the latency of memory.
BYTES_IN_FLIGHT = 32
MAX_VECTORS = 4
REGISTER_BYTES = 4
MAX_INTERLEAVED = 32


def pointwise(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if kernel.inner:
        return Refusal("it has a reduction")
    tiny = provably_le(product(kernel.outer), MAX_SCALAR_POINTS)
    kernel = kernel if tiny else by_whole_pairs(kernel)
    axis, extent = len(kernel.outer) - 1, kernel.outer[-1]
    lanes = Lanes(axis) if tiny else choose_lanes(kernel, axis, sizes, may_be_ragged=True)
    body = Body(kernel, lanes, sizes)
    loads = body.streamed_loads()
    loaded = sum(_held_bytes(body, kernel.ops[at]) for at in loads if spans(kernel, kernel.ops[at]))
    # With nothing to wait for, long arithmetic is best spread over the most threads.
    computes = not loaded and any(ELEMENTWISE[op.kind].cost > 1 for op in kernel.ops if op.kind in ELEMENTWISE)
    vectors = 1 if tiny or computes else max(min(BYTES_IN_FLIGHT // max(loaded, 1), MAX_VECTORS), 1)

    # A slot is a vector, or what there is of one at a ragged end.
    slots_in_run = ceil_div(extent + (lanes.width - 1) * bool(lanes.lead), lanes.width)
    slots = product(kernel.outer[:-1]) * slots_in_run
    body.out.line(f"static constexpr int lanes = {lanes.width}, lane_axis = {axis};")
    body.out.line(f"static constexpr bool ragged = {str(lanes.ragged).lower()};")
    body.getter("slots", slots)
    order = sorted(range(axis + 1), key=lambda other: _is_interleaved(kernel, other, loads))
    body.placer("place", order, [slots_in_run if other == axis else kernel.outer[other] for other in order])
    if lanes.ragged:
        body.getter("run", extent)
        write_shift(body)
    held = body.fetcher(loads, {})
    with body.method("void store(const Held<V>& held, const Point& at)", vector=True):
        body.store(kernel.stores, held)
    template = f"fw::pointwise<{THREADS}, {vectors}>"
    return part("pointwise", template, body, ceil_div(slots, THREADS * vectors), THREADS, brief_if_packed=True)


def _held_bytes(body: Body, load: Op) -> int:
    """Elements that are loaded one by one take a register each, and too many of those leave room for few threads."""
    access = body.kernel, load, body.lanes, body.sizes
    is_whole = body.lanes.width == 1 or is_wide(*access) or wide_pair(*access)
    return body.lanes.width * max(load.dtype.itemsize, 1 if is_whole else REGISTER_BYTES)


def _is_interleaved(kernel: Kernel, axis: int, loads: Sequence[int]) -> bool:
    """Whether all loads have this short axis between their lanes, as a convolution's weights have their taps.

    Neighbouring threads then go along it, so that they load neighbouring elements.
    """
    extent, steps = kernel.outer[axis], {kernel.ops[at].attr.place.strides for at in loads}
    return provably_le(extent, MAX_INTERLEAVED) and {(own[axis], own[-1]) for own in steps} == {(1, extent)}


def write_shift(body: Body) -> None:
    """A method that tells how far past a vector's start the run at a point begins."""
    lanes = body.lanes
    with body.method("Index shift(const Point& at)"):
        if lanes.lead is None:
            body.out.line("return 0;")
        else:
            strides = tuple(0 if axis == lanes.axis else stride for axis, stride in enumerate(lanes.lead.strides))
            body.out.line(f"return ({body.affine(lanes.lead._replace(strides=strides))}) & (lanes - 1);")
