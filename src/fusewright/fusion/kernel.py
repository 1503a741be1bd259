"""A fused kernel before any device has a say: a box of points, and scalar ops to do at each point.

Every address is affine in the point's coordinates and in loaded indices, so no op divides a coordinate. Equal
segments give equal kernels, which are scheduled and compiled once.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fusewright.ir.attention import ATTENTIONS, KEY, WIDTH
from fusewright.ir.primitives import REDUCTIONS, SCANS
from fusewright.ir.sizes import Shape, Size

FOLDS = (*REDUCTIONS, "matmul")
_ATTENTION_AXES = {
    "attention": frozenset(range(WIDTH + 1)),
    "logsumexp": frozenset(range(WIDTH)),
    **dict.fromkeys(("score", "cross"), frozenset((*range(WIDTH), KEY))),
}


class Buffer(NamedTuple):
    dtype: torch.dtype
    written: bool  # by this kernel
    constant: bool  # no step of the program writes it, so it may be read before the previous kernel ends
    aligned: bool = True  # to 16 bytes
    follows: int | None = None  # another written buffer, which holds the version before it in the same memory


class Affine(NamedTuple):
    """`offset + sum(coordinate * stride)`, with a stride for each axis of the kernel. Both may be negative."""

    offset: Size
    strides: Shape


class Access(NamedTuple):
    """The element of `buffers[buffer]` at `place + sum(index * step)`, over the op's index operands."""

    buffer: int
    place: Affine
    steps: Shape = ()
    fold: str = "sum"  # the reduction with which an `accumulate` takes its value in


class Op(NamedTuple):
    """One scalar op. `args` and `mask` are positions of earlier ops.

    kind         args             attr
    number       ()               repr of a Python bool, int or float that the dtype holds exactly
    size         ()               a Size, as int64
    position     ()               an Affine, as int64
    inside       ()               (Affine, bound): whether 0 <= affine < bound
    load         (indices...)     an Access
    checked      (index)          an Indexed: the index, wrapped if that is allowed. Out of range it raises or traps,
                                  and no access is made with it
    store        (x, indices...)  an Access
    accumulate   (x, indices...)  an Access: folds x into the element, which other points may do too
    sum, ...     (x)              folds over all inner axes
    cumsum, ...  (x)              the fold of x over the inner points up to this one, in their order
    matmul       (a, b)           the tiling that planning chose, or None; the sum of a * b over all inner axes
    attention    (q, k, v, ...)   an Attending, whose functions are positions of ops; see `Kernel`
    logsumexp    (q, k, v, ...)   the same
    score, cross ()               the products from which an attention's score function starts
    the rest     (operands...)    an elementwise primitive

    Where `mask` is false a load touches no memory, `checked`, `quotient` and `rest` do not fail, and the value of
    any of them is never used. A store with a mask, which is of the kind `masked_store` to a plug-in, is left out there.
    Other ops have no mask.
    """

    kind: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    attr: Any = None
    mask: int | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        return self.args if self.mask is None else (*self.args, self.mask)

    @property
    def place(self) -> Affine | None:
        if self.kind in ("load", "store", "accumulate"):
            return self.attr.place
        return self.attr if self.kind == "position" else self.attr[0] if self.kind == "inside" else None

    def at(self, place: Affine) -> Op:
        """The same op in another place."""
        if self.kind in ("position", "inside"):
            return self._replace(attr=place if self.kind == "position" else (place, self.attr[1]))
        return self._replace(attr=self.attr._replace(place=place))


@dataclass(frozen=True)
class Kernel:
    """Axes are numbered through `outer`, then `inner`, each from the slowest in memory to the fastest.

    There is at least one outer axis. There are inner axes only if there are folds, or else one scan, in a kernel with
    no indexed store. No axis has the constant extent 1 unless it is the only outer one, but a symbolic extent may be 0
    or 1 at run time.

    A store that depends on an inner axis happens at each point, and any other once for each outer point. A kernel
    that accumulates has no inner axes. Two buffers may be the same memory. Then each point loads and stores the
    same element of it, so it is enough that a point's loads come before its stores, and that stores wait for the last
    fold.

    An attention kernel is the exception: outer axes (B, Hk, G, Sq, Dv), inner axes (Sk, D), and extents of 1 kept. It
    has the loads of its operands, the ops of its functions, an `attention` op or a `logsumexp` op or both, and an
    epilogue.
    """

    outer: Shape
    inner: Shape
    buffers: tuple[Buffer, ...]
    ops: tuple[Op, ...]
    sources: tuple[str, ...] = field(default=(), compare=False)  # the user's lines

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.outer, self.inner, self.buffers, self.ops, self.sources)

    @cached_property
    def _hash(self) -> int:
        return hash((self.outer, self.inner, self.buffers, self.ops))

    @property
    def extents(self) -> Shape:
        return self.outer + self.inner

    def find(self, *kinds: str) -> list[int]:
        return [position for position, op in enumerate(self.ops) if op.kind in kinds]

    @cached_property
    def is_attention(self) -> bool:
        return bool(self.find(*ATTENTIONS))

    @cached_property
    def stores(self) -> list[int]:
        return self.find("store", "accumulate")

    @cached_property
    def axes(self) -> list[frozenset[int]]:
        """For each op, the axes along which its value varies."""
        inner = frozenset(range(len(self.outer), len(self.extents)))
        found: list[frozenset[int]] = []
        for op in self.ops:
            own = frozenset(axis for axis, stride in enumerate(op.place.strides) if stride != 0) if op.place else ()
            axes = frozenset(own).union(*(found[operand] for operand in op.operands))
            axes = frozenset(range(len(self.extents))) if op.kind in SCANS else _ATTENTION_AXES.get(op.kind, axes)
            found.append(axes - inner if op.kind in FOLDS else axes)
        return found

    @cached_property
    def depths(self) -> list[int]:
        """For each op, how many rounds of folds it waits for, its own included."""
        found: list[int] = []
        for op in self.ops:
            found.append(max((found[operand] for operand in op.operands), default=0) + (op.kind in FOLDS))
        return found

    @cached_property
    def rounds(self) -> list[list[int]]:
        """The folds, grouped so that each group needs only the results of earlier ones."""
        folds = self.find(*FOLDS)
        return [[at for at in folds if self.depths[at] == depth] for depth in range(1, max(self.depths, default=0) + 1)]

    def is_inner(self, position: int) -> bool:
        """Whether the op varies along an inner axis."""
        return max(self.axes[position], default=-1) >= len(self.outer)

    def needed(self, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """In order, `roots` and the ops that they need, short of folds and of what is `known`."""
        found: set[int] = set()
        done, pending = set(known), list(roots)
        while pending:
            position = pending.pop()
            if position not in found and position not in done and self.ops[position].kind not in FOLDS:
                found.add(position)
                pending.extend(self.ops[position].operands)
        return sorted(found)
