"""When Hopper's template for many queries applies, its shapes, and the tensor maps through which it reads."""

from math import gcd
from typing import NamedTuple

from fusewright.devices.cuda.attention.functor import Functor, is_aligned
from fusewright.devices.cuda.driver.card import Card
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.geometry import TensorMap
from fusewright.fusion.kernel import Op
from fusewright.ir.attention import KEY
from fusewright.ir.sizes import Size
from fusewright.plan.assumptions import Assumptions

ROWS = 128
# Hopper's blocks take longer to start. They pay from this many multiplications on, and with this many keys.
MIN_HOPPER_TERMS, MIN_HOPPER_KEYS = (1 << 29) + 1, 256
# Hopper's neighbouring blocks take up to this many heads, whose keys then stay in L2 while the longest rows go first.
HEADS_TOGETHER = 32
# Drawing tiles of rows takes a small launch more, which pays if each multiprocessor gets this many.
MIN_DRAWN_TILES = 3


class Hopper(NamedTuple):
    """The shape of a block of attention_hopper.cuh."""

    keys: int
    slots: int
    seats: int = 2

    @property
    def rows(self) -> int:
        return ROWS

    @property
    def threads(self) -> int:
        return 384

    def shared_bytes(self, attention: AttentionKernel) -> int:
        depths, widths = (-(-size // 64) for size in (attention.depth, attention.width))
        barriers, alignment = 16 * self.slots + 384, 1024
        queries = self.seats * self.rows * (1 + attention.attending.crossed)
        return 128 * (depths * queries + self.slots * max(depths, widths) * self.keys) + barriers + alignment


# By the largest heads that they serve.
HOPPERS = {128: Hopper(128, 5), 192: Hopper(64, 5), 256: Hopper(64, 4, seats=1)}
# A second product needs registers and shared memory of its own.
CROSSED_HOPPERS = {64: Hopper(64, 8), 128: Hopper(64, 6)}
# A tensor map counts 16 bytes at a time, with a signed 32-bit integer.
MAP_STEP, MAX_MAP_STEPS = 8, 2**31 - 2
# For a box beyond a map's ends, the copy engine may touch this many bytes from the map's start on, if the map looks as
# large. One whose dimensions overlap looks larger than it is.
MIN_MAPPED_BYTES = 128 << 10


def pays_on_hopper(attention: AttentionKernel, sizes: Assumptions, card: Card) -> bool:
    heads, rows = map(attention.count, attention.head_and_row_axes())
    keys = attention.most_keys
    terms = heads * rows * keys * (attention.depth + attention.width)
    is_large = sizes.at_most(MIN_HOPPER_KEYS, keys) and sizes.at_most(MIN_HOPPER_TERMS, terms)
    # The keys of a paged batch can be split, so fewer tiles of rows will do.
    least = card.multiprocessors // (16 if attention.attending.paging else 4)
    return is_large and sizes.at_most(least, heads * (rows // ROWS))


def has_hopper_template(itemsize: int, head: int, card: Card) -> bool:
    return card.capability == (9, 0) and itemsize == 2 and head <= max(HOPPERS)


def hopper_shape(attention: AttentionKernel, sizes: Assumptions, card: Card) -> Hopper | None:
    head = max(attention.depth, attention.width)
    if not (has_hopper_template(attention.itemsize, head, card) and is_aligned(attention, sizes)):
        return None
    if _box(attention) % 8:
        return None
    for load in attention.key, attention.value:
        place, reach = load.attr.place, _reach(attention, load)
        if not (sizes.at_most(1, place.strides[KEY]) and all(sizes.at_most(0, step) for step in place.strides)):
            return None
        if not (sizes.at_most(MIN_MAPPED_BYTES, 2 * reach) and sizes.at_most(reach, MAP_STEP * MAX_MAP_STEPS)):
            return None
    shapes = CROSSED_HOPPERS if attention.attending.crossed else HOPPERS
    return next((shape for largest, shape in shapes.items() if head <= largest), None)


def _height(attention: AttentionKernel) -> Size:
    """How many keys of one head lie at even steps."""
    return attention.attending.paging.page_size if attention.attending.paging else attention.kernel.extents[KEY]


def _reach(attention: AttentionKernel, load: Op) -> Size:
    """How far into their buffer the keys or the values go, in elements."""
    (offset, strides), paging, extents = load.attr.place, attention.attending.paging, [*attention.kernel.extents]
    extents[KEY] = _height(attention)
    within = offset + sum(stride * (extent - 1) for stride, extent in zip(strides, extents, strict=True))
    return within + (load.attr.steps[0] * (paging.pages - 1) if paging else 0)


def _box(attention: AttentionKernel) -> int:
    """How many keys Hopper's copy engine brings at a time."""
    return gcd(64, attention.attending.paging.page_size if attention.attending.paging else 0)


def write_maps(body: Functor) -> tuple[TensorMap, ...]:
    """For the keys and the values, with the methods that find a box in them. attention_hopper.cuh says how they lie."""
    attention, maps, box = body.attention, [], _box(body.attention)
    body.out.line("const fw::TensorMap* maps;")
    body.constants(box=box)
    for name, load, size in ("key", attention.key, attention.depth), ("value", attention.value, attention.width):
        buffer, stride = load.attr.buffer, load.attr.place.strides[KEY]
        starts = _reach(attention, load) // MAP_STEP + 1
        maps.append(TensorMap(buffer, 0, size, _height(attention), starts, stride, MAP_STEP, 64, box, 1))
        with body.method(f"int {name}_place(const Point& at, int page)"):
            body.out.line(f"return fw::u64({name}(at, 0, 0, page) - (const Element*)p[{buffer}]) / {MAP_STEP};")
    return tuple(maps)
