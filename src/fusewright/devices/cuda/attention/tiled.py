"""Attention for many queries, or over many keys: a block takes neighbouring rows that share their keys."""

from math import gcd
from typing import NamedTuple

from fusewright.devices.cuda.attention.functor import Functor, is_aligned
from fusewright.devices.cuda.attention.splits import with_combination
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.geometry import TensorMap
from fusewright.fusion.kernel import Op
from fusewright.ir.attention import GROUP, KEY
from fusewright.ir.sizes import Size, ceil_div, hint, maximum, minimum
from fusewright.plan.assumptions import Assumptions

# The driver keeps this much shared memory for each block.
RESERVED_BYTES = 1024
MAX_SPLITS, MIN_PAGED_SPLITS, MIN_SPLIT_KEYS = 32, 4, 128
# Tiles are halved unless each multiprocessor gets this many, and keys are split only from this many on.
BLOCKS_FOR_LARGE_TILES, MIN_KEYS_TO_SPLIT = 2, 1024
# Up to this many rows for the average sequence, a paged batch is bound by memory and gets the blocks for few rows.
MAX_DECODE_ROWS = 32
# Hopper's blocks take longer to start. They pay from this many multiplications on, and with this many keys.
MIN_HOPPER_TERMS, MIN_HOPPER_KEYS = (1 << 29) + 1, 256
# Hopper's neighbouring blocks take up to this many heads, whose keys then stay in L2 while the longest rows go first.
HEADS_TOGETHER = 32


class Flash(NamedTuple):
    """The shape of a block of flash.cuh."""

    teams: int
    sets: int
    slices: int
    keys: int
    stages: int

    @property
    def rows(self) -> int:
        return 16 * self.sets * self.teams

    @property
    def threads(self) -> int:
        return 32 * self.teams * self.slices

    def shared_bytes(self, attention: AttentionKernel) -> int:
        spans = ((attention.depth, 32 // attention.itemsize * self.slices), (attention.width, 16 * self.slices))
        pitch = max(-(-size // unit) * unit for size, unit in spans) * attention.itemsize + 16
        scores = 4 * self.rows * self.keys * self.slices * (self.slices > 1)
        queries = self.rows * (1 + attention.attending.crossed)
        return pitch * (queries + self.stages * self.keys * (2 - attention.is_latent)) + scores


class Hopper(NamedTuple):
    """The shape of a block of attention_hopper.cuh."""

    keys: int
    slots: int

    @property
    def rows(self) -> int:
        return 128

    @property
    def threads(self) -> int:
        return 384

    def shared_bytes(self, attention: AttentionKernel) -> int:
        depths, widths = (-(-size // 64) for size in (attention.depth, attention.width))
        barriers, alignment, queries = 16 * (self.slots + 3) + 192, 1024, self.rows * (1 + attention.attending.crossed)
        return 128 * (depths * queries + self.slots * max(depths, widths) * self.keys) + barriers + alignment


# By the bytes of an element and the widest values that they serve: the blocks for few rows and for many, each with
# smaller ones for cards that have less shared memory.
FLASHES = {
    2: {
        64: ([Flash(1, 1, 1, 32, 2)], [Flash(4, 2, 1, 64, 2), Flash(2, 1, 1, 32, 2)]),
        128: ([Flash(1, 1, 1, 32, 3), Flash(1, 1, 1, 32, 2)], [Flash(4, 2, 1, 48, 2), Flash(2, 1, 1, 32, 2)]),
        256: ([Flash(1, 1, 2, 32, 2)], [Flash(2, 1, 2, 32, 2)]),
        512: (
            [Flash(1, 1, 4, 64, 2), Flash(1, 1, 4, 32, 2), Flash(1, 1, 4, 16, 2)],
            [Flash(2, 1, 4, 32, 2), Flash(1, 1, 4, 16, 2)],
        ),
    },
    4: {
        128: ([Flash(1, 1, 1, 16, 2)], [Flash(4, 1, 1, 32, 2), Flash(1, 1, 1, 16, 2)]),
        256: ([Flash(1, 1, 2, 16, 2)], [Flash(2, 1, 2, 32, 2), Flash(1, 1, 2, 16, 2)]),
    },
}
# By the largest heads that they serve.
HOPPERS = {128: Hopper(128, 5), 192: Hopper(64, 6), 256: Hopper(64, 4)}
# A second product needs registers and shared memory of its own.
CROSSED_HOPPERS = {128: Hopper(64, 8)}
# A tensor map counts 16 bytes at a time, with a signed 32-bit integer.
MAP_STEP, MAX_MAP_STEPS = 8, 2**31 - 2
# For a box beyond a map's ends, the copy engine may touch this many bytes from the map's start on, if the map looks as
# large. One whose dimensions overlap looks larger than it is.
MIN_MAPPED_BYTES = 128 << 10


def tiled(attention: AttentionKernel, sizes: Assumptions, card: Card) -> Part:
    options = next((both for width, both in FLASHES[attention.itemsize].items() if attention.width <= width), ([], []))
    fitting = [[shape for shape in each if shape.shared_bytes(attention) <= card.shared_memory] for each in options]
    if not all(fitting):
        return _plain(attention, sizes)
    (few, *_), (many, *_) = fitting
    if attention.attending.crossed:
        many = many._replace(sets=1, keys=min(many.keys, 32))
    elif attention.attending.sight is not None and not attention.uses_sight(many.rows, many.keys):
        many = many._replace(keys=min(many.keys, 32))
    hopper, paging = _hopper(attention, sizes, card), attention.attending.paging
    heads, rows = map(attention.count, attention.head_and_row_axes())
    is_few = sizes.at_most(rows, MAX_DECODE_ROWS * paging.sequences if paging else few.rows)
    if paging and paging.any_batch:
        # The shape that this batch does not need gets no blocks. It is compiled all the same, so no later batch waits.
        shapes = dict.fromkeys((few, hopper or many))
        chosen = few if is_few else hopper or many
        splits = _splits(attention, chosen, card)
        return with_combination(
            [_part(attention, x, sizes, card, splits, x == chosen) for x in shapes], attention, splits, sizes, card
        )

    shape: Flash | Hopper = few
    if not is_few:
        if hopper and pays_on_hopper(attention, sizes, card):
            shape = hopper
        else:
            fills = sizes.at_most(BLOCKS_FOR_LARGE_TILES * card.multiprocessors, heads * ceil_div(rows, many.rows))
            shape = many if fills and not sizes.at_most(rows, many.rows // 2) else many._replace(sets=1)
    splits = _splits(attention, shape, card)
    # A table's capacity says little of its lengths, and summing the splits of many rows takes long.
    least = MIN_PAGED_SPLITS if paging and not is_few else 2
    if (
        not attention.attending.softmax
        or not sizes.at_most(least, splits)
        or not sizes.at_most(MIN_KEYS_TO_SPLIT, _most_keys(attention))
    ):
        return _part(attention, shape, sizes, card, None)
    return with_combination([_part(attention, shape, sizes, card, splits)], attention, splits, sizes, card)


def pays_on_hopper(attention: AttentionKernel, sizes: Assumptions, card: Card) -> bool:
    heads, rows = map(attention.count, attention.head_and_row_axes())
    keys = _most_keys(attention)
    terms = heads * rows * keys * (attention.depth + attention.width)
    is_large = sizes.at_most(MIN_HOPPER_KEYS, keys) and sizes.at_most(MIN_HOPPER_TERMS, terms)
    # The keys of a paged batch can be split, so fewer tiles of rows will do.
    least = card.multiprocessors // (16 if attention.attending.paging else 2)
    return is_large and sizes.at_most(least, heads * (rows // Hopper(0, 0).rows))


def has_hopper_template(itemsize: int, head: int, card: Card) -> bool:
    return card.capability == (9, 0) and itemsize == 2 and head <= max(HOPPERS)


def _hopper(attention: AttentionKernel, sizes: Assumptions, card: Card) -> Hopper | None:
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


def _maps(body: Functor) -> tuple[TensorMap, ...]:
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


def _most_keys(attention: AttentionKernel) -> Size:
    keys, reach = attention.kernel.extents[KEY], attention.attending.reach
    return keys if reach is None else minimum(keys, reach)


def _slack(attention: AttentionKernel, rows: int) -> int:
    """By how many rows the last tile of a sequence may fall short."""
    return rows - gcd(rows, hint(attention.kernel.extents[GROUP]))


def _tiles(attention: AttentionKernel, rows: int) -> Size:
    """For each head. `RowBlock` says how those of a paged batch are counted."""
    all_rows, paging = attention.count(attention.head_and_row_axes()[1]), attention.attending.paging
    return (all_rows + _slack(attention, rows) * (paging.sequences + 2)) // rows if paging else ceil_div(all_rows, rows)


def _splits(attention: AttentionKernel, shape: Flash | Hopper, card: Card) -> Size:
    """Into how many parts to split the keys, so that the card is full."""
    heads, rows = map(attention.count, attention.head_and_row_axes())
    tiles, paging = ceil_div(rows, shape.rows), attention.attending.paging
    busy = heads * (maximum(tiles, minimum(paging.sequences, _tiles(attention, shape.rows))) if paging else tiles)
    resident = (card.shared_memory + RESERVED_BYTES) // (shape.shared_bytes(attention) + RESERVED_BYTES)
    room = card.multiprocessors * (1 if isinstance(shape, Hopper) else resident) // maximum(busy, 1)
    return maximum(minimum(minimum(room, _most_keys(attention) // MIN_SPLIT_KEYS), MAX_SPLITS), 1)


def _count_blocks(body: Functor, rows: int, splits: Size) -> Size:
    """Gives the functor what `RowBlock` needs."""
    attention = body.attention
    tiles = _tiles(attention, rows)
    blocks = attention.count(attention.head_and_row_axes()[0]) * tiles * splits
    for name, size in ("tiles", tiles), ("splits", splits), ("blocks", blocks):
        body.getter(name, size)
    if attention.attending.paging:
        body.constants(group=attention.kernel.extents[GROUP], slack=_slack(attention, rows))
    return blocks


def _part(
    attention: AttentionKernel,
    shape: Flash | Hopper,
    sizes: Assumptions,
    card: Card,
    splits: Size | None,
    runs: bool = True,
) -> Part:
    """With `splits` of None, the template has no code for them."""
    heads, is_hopper = attention.count(attention.head_and_row_axes()[0]), isinstance(shape, Hopper)
    key_run = 2 if is_hopper else shape.keys // 4
    body = Functor(attention, sizes, tile=(shape.rows, shape.keys), key_run=key_run, result_lanes=4)
    blocks, maps = _count_blocks(body, shape.rows, 1 if splits is None else splits), tuple[TensorMap, ...]()
    if is_hopper:
        blocks, maps = minimum(blocks, card.multiprocessors), _maps(body)
        body.getter("resident", blocks)
    together = 1
    if isinstance(heads, int) and heads and (attention.attending.paging or is_hopper):
        most = heads if attention.attending.paging else HEADS_TOGETHER
        together = max(count for count in range(1, most + 1) if heads % count == 0)
    name = "attention_hopper" if is_hopper else "attention_tiled"
    template = f"fw::{name}<{', '.join(str(x).lower() for x in (*shape, together, splits is not None))}>"
    return part(
        name, template, body, blocks * runs, shape.threads, shared_bytes=shape.shared_bytes(attention), maps=maps
    )


def _plain(attention: AttentionKernel, sizes: Assumptions) -> Part:
    body = Functor(attention, sizes)
    blocks = _count_blocks(body, 1, 1)
    return part("attention_plain", "fw::attention_plain", body, blocks, 32)
