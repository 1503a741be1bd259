"""Writes a finished segment out as a Kernel."""

from collections.abc import Container, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

from fusewright.fusion.indexing import Index, Point, address
from fusewright.fusion.kernel import Access, Affine, Buffer, Kernel, Op
from fusewright.fusion.segment import Mask, Member, Segment, Use, domain
from fusewright.ir.attention import ATTENTIONS, BATCH, DEPTH, GROUP, HEAD, KEY, QUERY, WIDTH, Term
from fusewright.ir.graph import Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import Indexed
from fusewright.ir.sizes import Expr, Shape, Size, product
from fusewright.plan.planner import Choices

_MAY_FAIL = ("quotient", "rest")
# The axes along the dimensions of an attention's scores.
_SCORE_AXES = (BATCH, HEAD, GROUP, QUERY, KEY)


class Fused(NamedTuple):
    kernel: Kernel
    nodes: tuple[Node, ...]  # the version that each of its buffers holds


def emit(segment: Segment, overwritten: Container[Node | None], choices: Choices) -> Fused:
    emitter = _Emitter(segment, overwritten, choices)
    for member in (members := working_members(segment)):
        emitter.member(member)
    if emitter.attention_extents:
        outer, inner, ops = emitter.attention_extents[:KEY], emitter.attention_extents[KEY:], list(emitter.ops)
    else:
        outer, inner, ops = _coalesce([axis.extent for axis in emitter.axes], len(segment.outer), list(emitter.ops))
    nodes = [member.node for member in members]
    sources = tuple(dict.fromkeys(node.source for node in nodes if node.source))
    kernel = Kernel(outer, inner, tuple(buffer for _, buffer in emitter.buffers), tuple(ops), sources)
    return Fused(kernel, tuple(node for node, _ in emitter.buffers))


def working_members(segment: Segment) -> list[Member]:
    """In order, all but plain numbers. Layers share those, so their lines and their order say nothing of a kernel."""
    working: dict[Member, None] = {}
    for member in reversed(segment.members):
        reads = any(use.computed_by is None or use.computed_by in working for use in member.operands)
        if reads or member.stored or member.node.op not in ("full", "cast"):
            working[member] = None
    return list(working)


class _Emitter:
    def __init__(self, segment: Segment, overwritten: Container[Node | None], choices: Choices) -> None:
        self.axes = {axis: number for number, axis in enumerate(segment.outer + segment.inner)}
        self.rank, self.attention_extents = len(self.axes), tuple[Size, ...]()
        if segment.attention_dims is not None:
            self.axes, self.rank = segment.attention_dims, DEPTH + 1
        self.overwritten, self.choices = overwritten, choices
        self.ops: dict[Op, int] = {}
        self.buffers: dict[tuple[Node, Buffer], int] = {}
        self.values: dict[Member, int] = {}

    def op(self, op: Op) -> int:
        return self.ops.setdefault(op, len(self.ops))

    def buffer(self, node: Node, dtype: torch.dtype, written: bool = False) -> int:
        constant = node.op in ("input", "constant") and node not in self.overwritten
        follows = self.buffers.get((node.base, Buffer(dtype, True, False))) if written and node.base else None
        return self.buffers.setdefault((node, Buffer(dtype, written, constant, follows=follows)), len(self.buffers))

    def affine(self, index: Index) -> Affine:
        strides: list[Size] = [0] * self.rank
        for axis, scale in index.current().terms:
            strides[self.axes[axis]] = scale
        return Affine(index.offset, tuple(strides))

    def mask(self, mask: Mask) -> int | None:
        combined = None
        for index, bound in mask:
            inside = self.op(Op("inside", torch.bool, (), (self.affine(index), bound)))
            combined = inside if combined is None else self.op(Op("bitwise_and", torch.bool, (combined, inside)))
        return combined

    def access(self, buffer: int, view: View, point: Point, dims: tuple[Indexed, ...] = ()) -> Access:
        return Access(buffer, self.affine(address(view.layout, point)), tuple(dim.stride for dim in dims))

    def operand(self, use: Use) -> int:
        if use.computed_by:
            known = self.values.get(use.computed_by)
            return self.value(use.computed_by) if known is None else known
        view, point = use.view, use.point
        assert point is not None
        steps = zip(point, view.sizes, view.layout.strides, strict=True)
        safe = not use.mask or all(
            size == 1 or stride == 0 or index.current().lies_within(size) for index, size, stride in steps
        )
        access = self.access(self.buffer(view.node, view.dtype), view, point)
        return self.op(Op("load", view.dtype, (), access, None if safe else self.mask(use.mask)))

    def checked(self, uses: list[Use], dims: tuple[Indexed, ...], mask: int | None) -> tuple[int, ...]:
        pairs = zip(uses, (dim._replace(stride=0) for dim in dims), strict=True)  # so that loads share the check
        return tuple(self.op(Op("checked", torch.int64, (self.operand(use),), dim, mask)) for use, dim in pairs)

    def in_range(self, indices: tuple[int, ...], dims: tuple[Indexed, ...]) -> int:
        zero, tests = self.op(Op("number", torch.int64, (), "0")), []
        for index, dim in zip(indices, dims, strict=True):
            bound = self.op(Op("size", torch.int64, (), dim.size))
            tests += [self.op(Op("le", torch.bool, (zero, index))), self.op(Op("lt", torch.bool, (index, bound)))]
        return reduce(lambda a, b: self.op(Op("bitwise_and", torch.bool, (a, b))), tests)

    def member(self, member: Member) -> None:
        node, uses = member.node, member.operands
        if node.op == "scatter":
            (dims, fold, _), target = node.indexing, node.args[0]
            value, skips = self.operand(uses[1]), node.indexing.skips
            indices = tuple(map(self.operand, uses[2:])) if skips else self.checked(uses[2:], dims, None)
            access = self.access(self.buffer(node, target.dtype, written=True), target, member.point, dims)
            kind, mask = "accumulate" if fold else "store", self.in_range(indices, dims) if skips else None
            self.op(Op(kind, target.dtype, (value, *indices), access._replace(fold=fold or "sum"), mask))
            return
        self.values[member] = value = self.value(member)
        if member.stored:
            place = self.affine(address(domain(node), member.point))
            self.op(Op("store", node.dtype, (value,), Access(self.buffer(node, node.dtype, written=True), place)))

    def value(self, member: Member) -> int:
        node, uses = member.node, member.operands
        if node.op in ATTENTIONS:
            return self.attention(node)
        match node.op:
            case "full" if isinstance(node.number, Expr):
                return self.op(Op("size", node.dtype, (), node.number))
            case "full":
                return self.op(Op("number", node.dtype, (), repr(node.number)))
            case "iota":
                return self.op(Op("position", node.dtype, (), self.affine(member.point[0])))
            case "gather":
                mask, source = self.mask(member.mask), node.args[0]
                indices = self.checked(uses[1:], node.indexing.dims, mask)
                access = self.access(self.buffer(source.node, source.dtype), source, member.point, node.indexing.dims)
                return self.op(Op("load", node.dtype, indices, access, mask))
            case "concat":
                if not uses:  # the point is outside wherever the mask holds
                    return self.op(Op("number", node.dtype, (), "0"))
                value = last = self.operand(uses[-1])
                for use in reversed(uses[:-1]):
                    if (piece := self.operand(use)) != last:  # the two ends of a padding are equal
                        inside = self.mask(use.mask[len(member.mask) :])
                        value = piece if inside is None else self.op(Op("where", node.dtype, (inside, piece, value)))
                return value
        args = tuple(map(self.operand, uses))
        if node.op == "cast" and node.dtype == node.args[0].dtype:
            return args[0]
        mask = self.mask(member.mask) if node.op in _MAY_FAIL else None
        return self.op(Op(node.op, node.dtype, args, self.choices.get(node), mask))

    def attention(self, node: Node) -> int:
        attending, (q, k, v, *others) = node.attending, node.args
        batch, keys, page = q.sizes[0], k.sizes[-2], tuple[int, ...]()
        if paging := attending.paging:
            batch, keys = paging.sequences, others[0].sizes[1] * paging.page_size
            page = (self.load(others[0], (BATCH, KEY)),)
        self.attention_extents = (batch, *q.sizes[1:4], v.sizes[-1], keys, q.sizes[4])
        loads = [self.load(q, (BATCH, HEAD, GROUP, QUERY, DEPTH))]
        for view, columns in (k, DEPTH), (v, WIDTH):
            steps = view.layout.strides[:1] if paging else ()
            heads = (None if paging else BATCH, HEAD, GROUP)[: len(view.sizes) - 2]
            loads.append(self.load(view, (*heads, KEY, columns), page, steps))
        if attending.crossed:
            loads.append(self.load(others[0], (BATCH, HEAD, GROUP, QUERY, DEPTH)))
        if paging:
            loads += [*page, self.load(others[1], (BATCH,))]
        terms: list[int] = []
        for term in attending.terms:
            terms.append(self.term(node, term, tuple(terms[arg] for arg in term.args)))
        functions: dict[str, Any] = {name: terms[at] for name, at in attending.functions.items()}
        return self.op(Op(node.op, node.dtype, tuple(loads), attending._replace(terms=(), **functions)))

    def load(self, view: View, axes: Sequence[int | None], indices: tuple[int, ...] = (), steps: Shape = ()) -> int:
        """An operand of an attention, whose dimensions run along these axes."""
        access = Access(self.buffer(view.node, view.dtype), _along(view.layout, axes), steps)
        return self.op(Op("load", view.dtype, indices, access))

    def term(self, node: Node, term: Term, args: tuple[int, ...]) -> int:
        match term.op:
            case "full":
                return self.op(Op("number" if isinstance(term.number, str) else "size", term.dtype, (), term.number))
            case "position":
                return self.op(Op("position", term.dtype, (), _along(term.place, _SCORE_AXES)))
            case "operand":
                pairs = zip(args, term.dims, strict=True)
                indices = tuple(self.op(Op("checked", torch.int64, (x,), dim)) if dim.error else x for x, dim in pairs)
                return self.load(node.args[term.operand], _SCORE_AXES, indices, tuple(x.stride for x in term.dims))
        return self.op(Op(term.op, term.dtype, args))


def _along(layout: Layout, axes: Sequence[int | None]) -> Affine:
    strides = {axis: step for axis, size, step in zip(axes, *layout[:2], strict=True) if size != 1}
    return Affine(layout.offset, tuple(strides.get(axis, 0) for axis in range(DEPTH + 1)))


def _coalesce(extents: list[Size], outer_count: int, ops: list[Op]) -> tuple[Shape, Shape, list[Op]]:
    """Merge neighbouring axes that every address steps through as one."""
    places = {op.place.strides for op in ops if op.place}
    groups: list[list[int]] = []
    for axis, extent in enumerate(extents):
        if axis not in (0, outer_count) and all(strides[axis - 1] == strides[axis] * extent for strides in places):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    outer = tuple(product(extents[axis] for axis in group) for group in groups if group[0] < outer_count)
    inner = tuple(product(extents[axis] for axis in group) for group in groups if group[0] >= outer_count)

    def merged(op: Op) -> Op:
        if op.place is None:
            return op
        place = Affine(op.place.offset, (*([] if outer else [0]), *(op.place.strides[group[-1]] for group in groups)))
        return op.at(place)

    return outer or (1,), inner, [merged(op) for op in ops]
