"""Attention for many queries, or over many keys: a block takes neighbouring rows that share their keys."""

from math import gcd
from typing import NamedTuple

from fusewright.devices.cuda.attention.functor import Functor, is_aligned
from fusewright.devices.cuda.attention.splits import with_combination
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.scheduler import Assumptions
from fusewright.ir.attention import GROUP, KEY
from fusewright.ir.sizes import Size, ceil_div, hint, maximum, minimum

# The driver keeps this much shared memory for each block.
RESERVED_BYTES = 1024
MAX_SPLITS, MIN_SPLIT_KEYS = 32, 128
# Tiles are halved unless each multiprocessor gets this many, and keys are split only from this many on.
BLOCKS_FOR_LARGE_TILES, MIN_KEYS_TO_SPLIT = 2, 1024
# Up to this many rows for the average sequence, a paged batch is bound by memory and gets the blocks for few rows.
MAX_DECODE_ROWS = 32
# Hopper's blocks take longer to start. They pay from this many multiplications on, and with this many keys.
MIN_HOPPER_TERMS, MIN_HOPPER_KEYS = (1 << 29) + 1, 256
# Hopper's neighbouring blocks take up to this many heads, whose keys then stay in L2 while the longest rows go first.
HEADS_TOGETHER = 8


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
        return pitch * (self.rows + self.stages * self.keys * (2 - attention.is_latent)) + scores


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
        barriers, alignment = 16 * (self.slots + 1), 1024
        return 128 * (depths * self.rows + self.slots * max(depths, widths) * self.keys) + barriers + alignment


# By the bytes of an element and the widest values that they serve: the blocks for few rows and for many, each with
# smaller ones for cards that have less shared memory.
FLASHES = {
    2: {
        64: ([Flash(1, 1, 1, 32, 2)], [Flash(4, 2, 1, 64, 2), Flash(2, 1, 1, 32, 2)]),
        128: ([Flash(1, 1, 1, 32, 3), Flash(1, 1, 1, 32, 2)], [Flash(4, 2, 1, 48, 2), Flash(2, 1, 1, 32, 2)]),
        256: ([Flash(1, 1, 2, 32, 2)], [Flash(2, 1, 2, 32, 2)]),
        512: ([Flash(1, 1, 4, 32, 2), Flash(1, 1, 4, 16, 2)], [Flash(2, 1, 4, 32, 2), Flash(1, 1, 4, 16, 2)]),
    },
    4: {
        128: ([Flash(1, 1, 1, 16, 2)], [Flash(4, 1, 1, 32, 2), Flash(1, 1, 1, 16, 2)]),
        256: ([Flash(1, 1, 2, 16, 2)], [Flash(2, 1, 2, 32, 2), Flash(1, 1, 2, 16, 2)]),
    },
}
# By the largest heads that they serve.
HOPPERS = {128: Hopper(128, 6), 192: Hopper(64, 6), 256: Hopper(64, 4)}


def tiled(attention: AttentionKernel, sizes: Assumptions, card: Card) -> Part:
    options = next((both for width, both in FLASHES[attention.itemsize].items() if attention.width <= width), ([], []))
    fitting = [[shape for shape in each if shape.shared_bytes(attention) <= card.shared_memory] for each in options]
    if not all(fitting):
        return _plain(attention, sizes)
    (few, *_), (many, *_) = fitting
    hopper, paging = _hopper(attention, sizes, card), attention.attending.paging
    heads, rows = map(attention.count, attention.head_and_row_axes())
    is_few = sizes.at_most(rows, MAX_DECODE_ROWS * paging.sequences if paging else few.rows)
    if paging and paging.any_batch:
        # The shape that this batch does not need gets no blocks. It is compiled all the same, so no later batch waits.
        shapes = dict.fromkeys((few, hopper or many))
        chosen = few if is_few else hopper or many
        splits = _splits(attention, chosen, card)
        return with_combination([_part(attention, x, sizes, splits, x == chosen) for x in shapes], attention, splits)

    shape: Flash | Hopper = few
    if not is_few:
        keys, terms = _most_keys(attention), heads * rows * _most_keys(attention) * (attention.depth + attention.width)
        large = hopper and sizes.at_most(MIN_HOPPER_KEYS, keys) and sizes.at_most(MIN_HOPPER_TERMS, terms)
        if hopper and large and sizes.at_most(card.multiprocessors // 2, heads * (rows // hopper.rows)):
            shape = hopper
        else:
            fills = sizes.at_most(BLOCKS_FOR_LARGE_TILES * card.multiprocessors, heads * ceil_div(rows, many.rows))
            shape = many if fills and not sizes.at_most(rows, many.rows // 2) else many._replace(sets=1)
    splits = _splits(attention, shape, card)
    if sizes.at_most(splits, 1) or not sizes.at_most(MIN_KEYS_TO_SPLIT, _most_keys(attention)):
        return _part(attention, shape, sizes, None)
    return with_combination([_part(attention, shape, sizes, splits)], attention, splits)


def has_hopper_template(itemsize: int, head: int, card: Card) -> bool:
    return card.capability == (9, 0) and itemsize == 2 and head <= max(HOPPERS)


def _hopper(attention: AttentionKernel, sizes: Assumptions, card: Card) -> Hopper | None:
    head = max(attention.depth, attention.width)
    if not (has_hopper_template(attention.itemsize, head, card) and is_aligned(attention, sizes)):
        return None
    return next(shape for largest, shape in HOPPERS.items() if head <= largest)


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


def _functor(
    attention: AttentionKernel, sizes: Assumptions, rows: int, key_run: int, splits: Size
) -> tuple[Functor, Size]:
    """With the number of blocks."""
    body, tiles = Functor(attention, sizes, key_run=key_run, result_lanes=2), _tiles(attention, rows)
    blocks = attention.count(attention.head_and_row_axes()[0]) * tiles * splits
    for name, size in ("tiles", tiles), ("splits", splits), ("blocks", blocks):
        body.getter(name, size)
    if attention.attending.paging:
        body.constants(group=attention.kernel.extents[GROUP], slack=_slack(attention, rows))
    return body, blocks


def _part(
    attention: AttentionKernel, shape: Flash | Hopper, sizes: Assumptions, splits: Size | None, runs: bool = True
) -> Part:
    """With `splits` of None, the template has no code for them."""
    body, blocks = _functor(attention, sizes, shape.rows, shape.keys // 4, 1 if splits is None else splits)
    heads, is_hopper = attention.count(attention.head_and_row_axes()[0]), isinstance(shape, Hopper)
    together = 1
    if isinstance(heads, int) and heads and (attention.attending.paging or is_hopper):
        together = heads if attention.attending.paging else gcd(heads, HEADS_TOGETHER)
    name = "attention_hopper" if is_hopper else "attention_tiled"
    template = f"fw::{name}<{', '.join(map(str, (*shape, together)))}, {str(splits is not None).lower()}>"
    return part(name, template, body, blocks * runs, shape.threads, shared_bytes=shape.shared_bytes(attention))


def _plain(attention: AttentionKernel, sizes: Assumptions) -> Part:
    body, blocks = _functor(attention, sizes, 1, 1, 1)
    return part("attention_plain", "fw::attention_plain", body, blocks, 32)
