"""Attention for many queries, or over many keys: a block takes neighbouring rows that share their keys."""

from math import gcd
from typing import NamedTuple

from fusewright.devices.cuda.attention.functor import Functor
from fusewright.devices.cuda.attention.hopper import (
    HEADS_TOGETHER,
    MIN_DRAWN_TILES,
    Hopper,
    hopper_shape,
    pays_on_hopper,
    write_maps,
)
from fusewright.devices.cuda.attention.splits import with_combination
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.geometry import TensorMap
from fusewright.ir.attention import GROUP
from fusewright.ir.sizes import Size, ceil_div, hint, maximum, minimum
from fusewright.plan.assumptions import Assumptions

# The driver keeps this much shared memory for each block.
RESERVED_BYTES = 1024
MAX_SPLITS, MIN_LARGE_SPLITS, MIN_SPLIT_KEYS = 32, 4, 128
# Tiles are halved unless each multiprocessor gets this many, and keys are split only from this many on.
BLOCKS_FOR_LARGE_TILES, MIN_KEYS_TO_SPLIT = 2, 1024
# Up to this many rows for the average sequence, a paged batch is bound by memory and gets the blocks for few rows.
MAX_DECODE_ROWS = 32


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
    hopper, paging = hopper_shape(attention, sizes, card), attention.attending.paging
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
    # Summing the splits of many rows takes long, and a table's capacity says little of its lengths.
    least = 2 if is_few or not (paging or isinstance(shape, Hopper)) else MIN_LARGE_SPLITS
    if (
        not attention.attending.softmax
        or not sizes.at_most(least, splits)
        or not sizes.at_most(MIN_KEYS_TO_SPLIT, attention.most_keys)
    ):
        return _part(attention, shape, sizes, card, None)
    return with_combination([_part(attention, shape, sizes, card, splits)], attention, splits, sizes, card)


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
    return maximum(minimum(minimum(room, attention.most_keys // MIN_SPLIT_KEYS), MAX_SPLITS), 1)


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
    # Bounds that are proved give lengths in order. A mask that is not may give any.
    is_uneven = is_hopper and splits is None and body.sighted and body.mask is not None
    draws = is_uneven and sizes.at_most(MIN_DRAWN_TILES * card.multiprocessors, blocks)
    if is_hopper:
        blocks, maps = minimum(blocks, card.multiprocessors), write_maps(body)
        body.getter("resident", blocks)
        body.constants(draws=int(draws))
    together = 1
    if isinstance(heads, int) and heads and (attention.attending.paging or is_hopper):
        most = heads if attention.attending.paging else HEADS_TOGETHER
        together = max(count for count in range(1, most + 1) if heads % count == 0)
    name = "attention_hopper" if is_hopper else "attention_tiled"
    template = f"fw::{name}<{', '.join(str(x).lower() for x in (*shape, together, splits is not None))}>"
    made = part(
        name, template, body, blocks * runs, shape.threads, shared_bytes=shape.shared_bytes(attention), maps=maps
    )
    if not draws:
        return made
    made = made._replace(scratch=4)
    return made._replace(template="fw::start_drawing", blocks=1, threads=1, shared_bytes=0, then=made)


def _plain(attention: AttentionKernel, sizes: Assumptions) -> Part:
    body = Functor(attention, sizes)
    blocks = _count_blocks(body, 1, 1)
    return part("attention_plain", "fw::attention_plain", body, blocks, 32)
