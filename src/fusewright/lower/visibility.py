"""Works out from a mask which keys an attention need not visit, and where it need not evaluate the mask.

Values here have the sizes of the scores, [B, Hk, G, Sq, Sk].
"""

import math
from collections.abc import Container, Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch

from fusewright.ir.build import Value, concat, elementwise, full, gather, iota, where
from fusewright.ir.graph import Node
from fusewright.ir.primitives import Indexed
from fusewright.ir.sizes import Shape, ceil_div, hint
from fusewright.lower.attending import KEYS, QUERIES, varies
from fusewright.lower.masks import gathered_view, lowest, mask_kind, selection
from fusewright.lower.origins import fill_value, operands_of

# The side of the blocks in which a mask is surveyed, which is that of the largest tiles.
BLOCK = 128
# A survey evaluates the mask once and takes two launches. That pays if so many heads share a mask with so many scores.
MIN_SURVEYED_SCORES, MIN_SHARING_HEADS = 1 << 20, 4
# How far back a proof looks.
MAX_DEPTH = 12


class Blocks(NamedTuple):
    """For each block of queries and keys: 0 if the mask hides it all, 2 if it hides nothing, and else 1."""

    table: Value  # its first three sizes are those of the scores, or 1
    queries: int
    keys: int


class Visibility:
    """Collects the conditions under which a query sees a key, and gives them as the functions of an attention."""

    def __init__(self, overwritten: Container[Node | None]) -> None:
        self.overwritten = overwritten
        self.begins: list[Value] = []
        self.ends: list[Value] = []
        self.rest: list[Value] = []  # the conditions that are no bounds on the key
        self.blocks: Blocks | None = None

    def operands(self, x: Value) -> list[Value]:
        """Those of an elementwise node, if they can still be read."""
        return [] if any(arg.node in self.overwritten for arg in x.node.args) else operands_of(x) or []

    def unmasked(self, scores: Value) -> Value:
        """Takes over each last step of a score function that sets scores to minus infinity, and gives what is left."""
        args, op = self.operands(scores), scores.node.op
        if (
            op == "cast"
            and args
            and args[0].dtype.is_floating_point
            and args[0].dtype.itemsize <= scores.dtype.itemsize
        ):
            inner = self.unmasked(args[0])
            return scores if inner is args[0] else inner.to(scores.dtype)
        if op == "where" and args and -math.inf in (fills := [*map(fill_value, args[1:])]):
            hides_if = fills[0] == -math.inf
            self.require(args[0], not hides_if)
            return self.unmasked(args[1 + hides_if])
        return scores

    def take_over(self, mask: Value) -> Value | None:
        """For a bool mask or an additive one. Gives the bias that must still be added, if there is one."""
        found = selection(mask) if self.operands(mask) else None
        if mask.dtype == torch.bool:
            self.require(mask)
        elif found and (found[1] == -math.inf or mask_kind(mask)):
            self.require(found[0])
        else:
            self.hide_lowest(distinct(mask) > lowest(mask.dtype), mask.sizes, distinct(mask).eq(0))
            return mask
        return None

    def hide_lowest(self, above: Value, sizes: Shape, untouched: Value | None = None) -> None:
        """A score that is not `above` the lowest value has no weight, unless all of its query's scores are like it."""
        above = distinct(above)
        self.survey((above | above.to(torch.int32).amax(KEYS).eq(0)).expand(sizes), untouched)

    def require(self, condition: Value, truth: bool = True) -> None:
        for part, holds in self._conjuncts(condition, truth, MAX_DEPTH):
            if not self._bounds_the_key(part, holds):
                self.rest.append(part if holds else ~distinct(part))

    def _conjuncts(self, x: Value, truth: bool, depth: int) -> Iterator[tuple[Value, bool]]:
        op, args = x.node.op, self.operands(x) if depth else []
        if fill_value(x) is truth:
            return
        if op == "gather" and x.node.args[0].node not in self.overwritten and (view := gathered_view(x)) is not None:
            op, args = "cast", [view]
        if op == "where" and args and truth and fill_value(args[2]) is False:
            op, args = "bitwise_and", args[:2]
        if op == "where" and args and not truth and [*map(fill_value, args[1:])] == [True, False]:
            op, args = "cast", args[:1]
        follows = op in ("cast", "bitwise_not", "bitwise_and" if truth else "bitwise_or")
        if follows and args and args[0].dtype == torch.bool:
            for arg in args:
                yield from self._conjuncts(arg, truth != (op == "bitwise_not"), depth - 1)
        else:
            yield x, truth

    def _bounds_the_key(self, x: Value, truth: bool) -> bool:
        if x.node.op not in ("le", "lt") or not (args := self.operands(x)):
            return False
        (low, high), is_strict = args if truth else args[::-1], (x.node.op == "lt") == truth
        slopes = [self._slope(side, MAX_DEPTH) for side in (low, high)]
        if low.dtype != torch.int64 or slopes[0] is None or slopes[1] is None or abs(slopes[1] - slopes[0]) != 1:
            return False
        # The condition is that the margin at key 0, plus or minus the key, is at least 0.
        margin = high.narrow(KEYS, 0, 1) - low.narrow(KEYS, 0, 1) - int(is_strict)
        if slopes[1] > slopes[0]:
            self.begins.append(-margin)
        else:
            self.ends.append(elementwise("minimum", margin, 1 << 62) + 1)
        return True

    def _slope(self, x: Value, depth: int) -> int | None:
        """By how much an integer grows from one key to the next, if that is a constant."""
        if not varies(x, KEYS) or fill_value(x) is not None:
            return 0
        if x.node.op == "iota":
            return step if isinstance(step := x.strides[KEYS], int) else None
        op, args = x.node.op, self.operands(x) if depth else []
        found = [self._slope(arg, depth - 1) if arg.dtype == torch.int64 else None for arg in args]
        slopes = [slope for slope in found if slope is not None]
        if not args or len(slopes) < len(args):
            return None
        if op in ("cast", "add"):
            return sum(slopes)
        if op in ("sub", "neg"):
            return sum(slopes[:-1]) - slopes[-1]
        return None if any(slopes) else 0

    def survey(self, seen: Value, untouched: Value | None = None) -> None:
        """Finds the `blocks` at run time, if that pays. No query may see a key where `seen` is false.

        The mask does nothing where it is `untouched`, which for a bool mask is the same.
        """
        sharing = math.prod(hint(seen.sizes[dim]) for dim in range(QUERIES) if not varies(seen, dim))
        is_large = (
            hint(seen.sizes[QUERIES]) >= BLOCK and hint(seen.sizes[QUERIES] * seen.sizes[KEYS]) >= MIN_SURVEYED_SCORES
        )
        if self.blocks or not is_large or sharing < MIN_SHARING_HEADS:
            return
        seen = distinct(seen)
        untouched = seen if untouched is None else untouched.expand(seen.sizes)
        some, every = _in_blocks(seen, False).to(torch.int32), _in_blocks(untouched, True).to(torch.int32)
        table = (some.amax(4, 6) + every.amin(4, 6)).squeeze([4, 6])
        self.blocks = Blocks(table, BLOCK, BLOCK)

    def functions(self, sizes: Shape, bias: Value | None = None) -> dict[str, Any]:
        """A `bias` is a mask that is added, or a bool one that is not to be looked into."""
        begins, ends = [*self.begins], [*self.ends]
        mask = reduce(Value.__and__, map(distinct, self.rest)) if self.rest else None
        if mask is not None:
            self.survey(mask.expand(sizes))
        assert mask is None or bias is None
        found: dict[str, Value | None] = {"mask": mask if bias is None else bias}
        if self.blocks:
            table, device = self.blocks.table, self.blocks.table.device
            row = _block_of(iota([sizes[QUERIES], 1], 0, device), self.blocks.queries)
            column = _block_of(iota([1, sizes[KEYS]], 1, device), self.blocks.keys)
            number, is_seen = iota([table.sizes[KEYS]], 0, device), table.ne(0)
            begins.append(_looked_up(where(is_seen, number, table.sizes[KEYS]).amin(KEYS), row) * self.blocks.keys)
            ends.append(_looked_up(where(is_seen, number + 1, 0).amax(KEYS), row) * self.blocks.keys)
            sight = _looked_up(table, row, column)
            found = {"sight": sight, "partial_mask": mask, "mask": sight.ne(0) if mask is None else sight.ne(0) & mask}
            if bias is not None:  # it hides the hidden blocks by itself
                found = {"sight": sight, "partial_mask": bias, "mask": bias}
        for name, op, bounds in ("begin", "maximum", begins), ("end", "minimum", ends):
            found[name] = reduce(lambda a, b, op=op: elementwise(op, a, b), bounds) if bounds else None  # type: ignore[misc]
        return found

    @property
    def sight_block(self) -> tuple[int, int]:
        return (self.blocks.queries, self.blocks.keys) if self.blocks else (1, 1)


def distinct(x: Value) -> Value:
    """With a size of 1 along the dimensions on which it does not depend."""
    return x.restride([size if varies(x, dim) else 1 for dim, size in enumerate(x.sizes)], x.strides)


def _in_blocks(mask: Value, padding: bool) -> Value:
    """With the queries and the keys each as two dimensions, of which the second runs within a block."""
    for dim in KEYS, QUERIES:
        if mask.sizes[dim] == 1:
            mask = mask.unsqueeze(dim)
            continue
        count = ceil_div(mask.sizes[dim], BLOCK)
        missing = (*mask.sizes[:dim], count * BLOCK - mask.sizes[dim], *mask.sizes[dim + 1 :])
        mask = concat([mask, full(missing, padding, torch.bool, mask.device)], dim).unflatten(dim, (count, BLOCK))
    return mask


def _block_of(position: Value, size: int) -> Value:
    if size.bit_count() == 1:
        return elementwise("bitwise_right_shift", position, size.bit_length() - 1)
    return elementwise("quotient", position, size)


def _looked_up(table: Value, *indices: Value) -> Value:
    """The table at these blocks of queries, and perhaps of keys. Along a size of 1 it serves all blocks."""
    used = [(dim, index) for dim, index in enumerate(indices, QUERIES) if table.sizes[dim] != 1]
    if not used:
        return table
    lengths = (indices[0].sizes[0], indices[-1].sizes[1])
    origin = table.restride((*table.sizes[:QUERIES], *lengths), (*table.strides[:QUERIES], 0, 0))
    dims = [Indexed(table.sizes[dim], table.strides[dim], wraps=False, error=None) for dim, _ in used]
    return gather(origin, [index for _, index in used], dims)
