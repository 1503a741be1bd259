"""Finds attention that is written as a product, elementwise work, a softmax along the keys and another product."""

import math
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.ir.attention import Attending
from fusewright.ir.build import Value, where
from fusewright.ir.graph import Graph, Node, View, new_nodes
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.sizes import Shape, divide, hint, product
from fusewright.lower.attending import (
    attend,
    has_templates,
    is_cheap,
    logsumexp_of,
    product_of,
    with_sink,
    without_repeats,
)
from fusewright.lower.masks import lowest
from fusewright.lower.origins import copied_from, fill_value, operands_of, original
from fusewright.lower.registry import aten
from fusewright.lower.visibility import Visibility
from fusewright.passes.dead_code import drop_dead_code
from fusewright.plan.attention import MAX_HEAD_SIZE

# The most nodes from the first product to the second.
MAX_NODES = 96


class _Softmax(NamedTuple):
    """Its values have the sizes in which it was written, with the keys last."""

    scores: Value
    is_safe: bool  # a query that sees no key gives zeros, and not NaN
    sink: Value | None  # a last score, whose weight is dropped


def fuse_written_out(graph: Graph, generates: Callable[[Node], bool]) -> None:
    """Makes an attention node of each, if nothing else needs its scores and the device `generates` that node.

    The graph must have no dead code, which would count as needing them.
    """
    if not any(node.op == "exp" for node in graph.nodes):
        return
    readers, returned, overwritten = graph.readers(), {view.node for view in graph.returned}, set[Node | None]()
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.op == "either" and node.fallback.op in (aten.bmm.default, aten.mm.default):
            try:
                attention, result = _Match(node, readers, returned, overwritten).fused()
            except Unsupported:
                pass
            else:
                if generates(attention):
                    graph.append(result.node, node.source)
                    node.op, node.args, node.attr = "cast", (result,), None
        graph.nodes.append(node)
        overwritten.add(node.base)
    drop_dead_code(graph)


def _require(holds: object) -> None:
    if not holds:
        raise Unsupported("it is no attention")


def _operands(x: Value, op: str) -> list[Value]:
    return (x.node.op == op and operands_of(x)) or []


def _before_casts(x: Value) -> Value:
    while (args := _operands(x, "cast")) and args[0].dtype.is_floating_point:
        x = args[0]
    return x


def _same(a: Value, b: Value) -> bool:
    return a.node is b.node and a.layout.same_elements(b.layout)


def _is_row_fold(x: Value, op: str, of: Value) -> bool:
    """Whether `x` is the fold of each whole row that `of` begins."""
    x, last = _before_casts(x), x.ndim - 1
    if x.node.op != op or x.node.dims != (last,) or not _same(x, Value(*x.node.whole).expand(x.sizes)):
        return False
    row = Value(*x.node.args[0])
    is_whole = row.sizes[last] == of.node.layout.sizes[-1]
    return is_whole and _same(_before_casts(row.narrow(last, 0, x.sizes[last])), _before_casts(of))


def _unshifted(x: Value) -> Value | None:
    """What `x` was before the highest of each row was subtracted."""
    args = _operands(_before_casts(x), "sub")
    return args[0] if args and _is_row_fold(args[1], "amax", args[0]) else None


def _softmax(weights: Value) -> _Softmax:
    weights, peak = _before_casts(weights), None
    if args := _operands(weights, "where"):
        test = _operands(args[0], "eq")
        _require(test and fill_value(test[1]) == -math.inf and fill_value(args[1]) == 0)
        weights, peak = args[2], test[0]
    args = _operands(weights, "div")
    if (factors := _operands(weights, "mul")) and (inverse := _operands(factors[1], "div")):
        args = [factors[0], inverse[1]] if fill_value(inverse[0]) == 1 else []
    _require(args and _is_row_fold(args[1], "sum", args[0]) and (power := _operands(_before_casts(args[0]), "exp")))
    if (scores := _unshifted(power[0])) is None:
        raise Unsupported("it is no softmax")
    _require(peak is None or _is_row_fold(peak, "amax", scores))
    if (earlier := _unshifted(scores)) is not None:
        scores = earlier
    if weights.node.layout.sizes[-1] == weights.sizes[-1]:
        return _Softmax(scores, peak is not None, None)
    joined = _before_casts(scores)
    node, piece = joined.node, copied_from(joined)
    _require(node.op == "concat" and node.dim == scores.ndim - 1 and joined.layout[1:] == node.layout[1:])
    _require(piece is not None and [arg.sizes for arg in node.args] == [scores.sizes, (*scores.sizes[:-1], 1)])
    return _Softmax(Value(*node.args[0]), True, Value(*node.args[1]))


class _Match:
    """Each step raises `Unsupported` if the second product is not that of an attention."""

    def __init__(
        self,
        second: Node,
        readers: Mapping[Node, list[Node]],
        returned: Container[Node],
        overwritten: Container[Node | None],
    ) -> None:
        self.second, self.readers, self.returned, self.overwritten = second, readers, returned, overwritten
        weights, self.values = (x if x.ndim == 3 else x.unsqueeze(0) for x in map(Value._make, second.args[1:]))
        written = weights.node
        while written.op == "cast":
            written = written.args[0].node
        _require(written.op in ("mul", "div", "where") and len(sizes := written.layout.sizes[:-1]) in range(1, 5))
        # The dimensions of the products' batch, and those of their rows.
        ends = [end for end in range(len(sizes)) if product(sizes[:end]) == weights.sizes[0]]
        _require(ends and product(sizes[ends[-1] :]) == weights.sizes[1])
        self.batch, self.rows = sizes[: ends[-1]], sizes[ends[-1] :]
        self.softmax = _softmax(self.unflattened(weights))
        _require((first := self.first_product(self.softmax.scores, set())) is not None)
        self.first: Node = first  # type: ignore[assignment]
        self.between = self.nodes_between()

    def unflattened(self, x: Value) -> Value:
        """A matrix for each of the products' batch, in the dimensions of the softmax."""
        return x.unflatten(1, self.rows).unflatten(0, self.batch)

    def first_product(self, x: Value, seen: set[Node]) -> Node | None:
        node = x.node
        if node in seen or len(seen) > MAX_NODES or x.numel != node.layout.numel:
            return None
        seen.add(node)
        if node.op == "either":
            first = product_of(node)
            is_plain = first.op == "matmul" and x.layout.same_elements(Layout.dense(x.sizes))
            sizes = (1, *first.layout.sizes)[-4:-1] if is_plain else ()
            return first if sizes == (product(self.batch), product(self.rows), x.sizes[-1]) else None
        found = (self.first_product(arg, seen) for arg in operands_of(x) or ())
        return next((first for first in found if first is not None), None)

    def nodes_between(self) -> set[Node]:
        """All that needs the first product must end in the second."""
        found, pending = {self.first}, [self.first]
        for node in pending:
            _require(len(found) <= MAX_NODES and node not in self.returned)
            _require(node.op not in ("call", "scatter", "written"))
            new = [x for x in self.readers[node] if x not in found and x not in (self.second, product_of(self.second))]
            found.update(new)
            pending += new
        return found

    def reads_in_place(self, x: Value) -> bool:
        """Whether the score function reads each product where its own score lies, and not transposed or shifted."""
        if x.node not in self.between:
            return True
        if x.node.op == "either":
            return product_of(x.node) is self.first and x.layout.same_elements(Layout.dense(x.sizes))
        return x.node.op in ELEMENTWISE and (args := operands_of(x)) is not None and all(map(self.reads_in_place, args))

    def operands(self) -> tuple[list[Value], Callable[[Value], Value]]:
        """q, k and v, with the function that gives any value of the softmax's dimensions those of q."""
        left, right = (x if x.ndim == 4 else x.unsqueeze(0) for x in map(Value._make, self.first.args))
        q = original(self.unflattened(left.squeeze([2])), self.overwritten)
        k, v = (original(x.unflatten(0, self.batch), self.overwritten) for x in (right.squeeze([1]), self.values))
        batch: Shape = self.batch
        rows: Shape = self.rows
        if len(batch) > 2 and k.ndim == 5 and k.strides[2] == v.strides[2] == 0:
            k, v, batch, rows = k.squeeze([2]), v.squeeze([2]), batch[:2], (*batch[2:], *rows)
        _require(len(batch) <= 2 and len(rows) <= 2)
        k, v = (x.expand((*[1] * (4 - x.ndim), *x.sizes)) for x in (k, v))
        heads = k.sizes[1]
        if len(rows) == 1:
            k, v = without_repeats(k, v, self.overwritten)
        split: Shape = (k.sizes[1], divide(heads, k.sizes[1]) or 1)

        def grouped(x: Value) -> Value:
            x = x.expand((*[1] * (2 - len(batch)), *x.sizes))
            return x.unflatten(1, split) if len(rows) == 1 else x

        packed = [x if x.strides[-1] == 1 else x.copy(Layout.dense(x.sizes)) for x in (grouped(q), k, v)]
        return packed, grouped

    def unmasked(self, scores: Value, visibility: Visibility) -> Value:
        """Gives what the last steps of the score function hide to `visibility`."""
        scores = visibility.unmasked(scores)
        last = _before_casts(scores)
        args = visibility.operands(last) if last.dtype.itemsize <= scores.dtype.itemsize else []
        outside = [arg.node not in self.between for arg in args]
        if last.node.op == "add" and sum(outside) == 1:
            if visibility.take_over(original(args[outside[1]], self.overwritten)) is None:
                return args[outside[0]].to(scores.dtype)
        elif last.node.op == "where" and outside and outside[0]:
            for fill, kept in (args[2], args[0]), (args[1], ~args[0]):
                if (number := fill_value(fill)) is not None and number <= lowest(fill.dtype):
                    visibility.hide_lowest(kept, scores.sizes)
        return scores

    def fused(self) -> tuple[Node, View]:
        """The attention node, and what takes the place of the second product."""
        _require(self.reads_in_place(self.softmax.scores))
        (q, k, v), grouped = self.operands()
        _require(has_templates(q, k, v) and max(hint(q.sizes[-1]), hint(v.sizes[-1])) <= MAX_HEAD_SIZE)
        visibility, scores, sink = Visibility(self.overwritten), grouped(self.softmax.scores), self.softmax.sink
        scores = self.unmasked(scores, visibility)
        functions, layout = visibility.functions(scores.sizes), Layout.dense((*q.sizes[:4], v.sizes[-1]))
        result = attend(
            [q, k, v],
            Attending(1.0, sight_block=visibility.sight_block),
            layout,
            dtype=q.dtype if sink is None else torch.float32,
            inlines=lambda x: x.node in self.between or is_cheap(x),
            products={self.first: "score"},
            overwritten=self.overwritten,
            score=scores,
            **functions,
        )
        attention = result.node
        if sink is not None:
            result = with_sink(result, grouped(sink))
        elif not self.softmax.is_safe:
            result = where(logsumexp_of(attention).eq(-math.inf), math.nan, result)
        needed = {arg.node for node in new_nodes([result.node]) for arg in node.args}
        _require(not any(node in self.between or node in self.overwritten for node in needed))
        return attention, result.copy(layout, self.second.dtype).reshape(self.second.layout.sizes)
