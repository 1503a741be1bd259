"""Chooses between the library and the templates for attention, and then among the templates."""

import torch

from fusewright.devices.cuda.attention.hopper import has_hopper_template
from fusewright.devices.cuda.attention.spread import TILE_ROWS, key_bytes, spread
from fusewright.devices.cuda.attention.tiled import tiled
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.parts import Part
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.kernel import Kernel
from fusewright.ir.attention import BATCH, DEPTH, GROUP, HEAD, KEY, QUERY, WIDTH
from fusewright.ir.build import Value
from fusewright.ir.graph import Node
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import ceil_div, hint, product, provably_le, symbols_of
from fusewright.plan.assumptions import Assumptions, Refusal

MAX_HEAD_SIZE = 256
# Every 16 queries read the keys and values again. With more, the tiled template wins unless that is little in all.
MAX_QUERIES, MAX_BYTES_READ = 16, 8 << 20
# By the bytes of an element: for heads up to these sizes, the tiled template beats the library up to so many
# multiplications.
TILED_WINS = {2: ((64, 1 << 29), (128, 1 << 28)), 4: ((64, None),)}


def attends(attention: Node, sizes: Assumptions, card: Card) -> Refusal | None:
    q, k, v = (Value(*arg) for arg in attention.args[:3])
    if not attention.attending.has_library:
        return None
    for x in (q, k, v):
        size = x.sizes[-1]
        if not (isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE and size % 8 == 0 and x.strides[-1] == 1):
            return Refusal(f"its heads are not contiguous, or their size is no multiple of 8 up to {MAX_HEAD_SIZE}")
    if compute_type(q.dtype) != torch.float32:
        return Refusal("it is in float64")
    head = max(hint(x.sizes[-1]) for x in (k, v))
    terms = product(q.sizes[:-1]) * k.sizes[-2] * (k.sizes[-1] + v.sizes[-1])
    wins = TILED_WINS[q.dtype.itemsize]
    if any(head <= largest and (most is None or sizes.at_most(terms, most)) for largest, most in wins):
        return None
    if has_hopper_template(q.dtype.itemsize, head, card) and _hopper_wins(attention, head):
        return None
    passes = ceil_div(q.sizes[GROUP] * q.sizes[QUERY], TILE_ROWS)
    little = q.dtype.itemsize == 2 and provably_le(passes * (k.numel + v.numel) * 2, MAX_BYTES_READ)
    if little or sizes.at_most(q.sizes[QUERY], MAX_QUERIES):
        return None
    return Refusal("with this many queries and keys the vendor's library is faster")


def _hopper_wins(attention: Node, head: int) -> bool:
    """Of the library's kernels only cuDNN's are as fast, and they take tens of milliseconds at each new length."""
    q, k = attention.args[:2]
    attending = attention.attending
    skips_more = attending.begin is not None or attending.sight is not None
    return bool(symbols_of((*q.sizes, *k.sizes))) or skips_more or (head > 64 and attending.mask is None)


def attention(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if not kernel.is_attention:
        return Refusal("the kernel is not attention")
    parts = AttentionKernel(kernel)
    return (spread if _has_few_queries(parts, sizes) else tiled)(parts, sizes, card)


def _has_few_queries(attention: AttentionKernel, sizes: Assumptions) -> bool:
    extents, paging = attention.kernel.extents, attention.attending.paging
    if not attention.attending.softmax:
        return False
    runs = ((attention.query, DEPTH), (attention.key, DEPTH), (attention.value, WIDTH))
    if any(
        x.attr.place.strides[axis] != 1 or extents[axis] % 8 or hint(extents[axis]) > MAX_HEAD_SIZE for x, axis in runs
    ):
        return False
    if paging:  # each token then reads its keys by itself, which suits a decode step
        return not paging.any_batch and sizes.at_most(extents[QUERY], paging.sequences)
    passes = ceil_div(attention.count((GROUP, QUERY)), TILE_ROWS)
    read = attention.count((BATCH, HEAD, KEY)) * passes * key_bytes(attention)
    return sizes.at_most(extents[QUERY], MAX_QUERIES) or (
        attention.itemsize == 2 and sizes.at_most(read, MAX_BYTES_READ)
    )
