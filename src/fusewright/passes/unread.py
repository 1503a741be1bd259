"""Computes only those rows of a tensor that are read.

A model that keeps the last token's logits, or classifies by its first token, needs its last layer for that token
alone. Fusion spares unread elementwise work by itself, but a product that is a library call would do all its rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.attention import QUERY, Attending
from fusewright.ir.build import Value
from fusewright.ir.graph import Graph, Node, Operand, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import AVOIDABLE, ELEMENTWISE, REDUCTIONS
from fusewright.ir.sizes import Size, hint, product
from fusewright.lower.origins import path
from fusewright.lower.registry import aten
from fusewright.lower.schema import argument, library_call
from fusewright.passes.dead_code import drop_dead_code

# A node is narrowed if at most this share of it is read.
MAX_READ_SHARE = 1 / 2
# Their operands have their own dimensions, element for element.
_ALIGNED = {*ELEMENTWISE, *REDUCTIONS, "matmul"}
_PRODUCTS = (aten.mm.default, aten.addmm.default)


class _Rows(NamedTuple):
    dim: int
    first: Size
    length: Size
    step: Size

    def of(self, x: View) -> Value:
        return Value(*x).narrow(self.dim, self.first, self.length, self.step)


def narrow_to_what_is_read(graph: Graph) -> None:
    if not any(map(_is_product, graph.nodes)):
        return
    drop_dead_code(graph)
    readers, returned = graph.readers(), {view.node for view in graph.returned}
    for node in reversed(graph.nodes):
        can_narrow = node.op in _ALIGNED or _is_product(node) or _is_unmasked_attention(node)
        if can_narrow and node not in returned and all(_reads_only_its_views(x) for x in readers[node]):
            while _narrow_once(node, readers[node]):
                pass


def _reads_only_its_views(node: Node) -> bool:
    """Unlike a gather, whose operand is only where it starts from."""
    is_plain_attention = node.op == "attention" and len(node.args) == 3
    return node.op in _ALIGNED or node.op == "either" or is_plain_attention


def _is_product(node: Node) -> bool:
    is_choice = node.op == "either" and node.fallback.op in _PRODUCTS
    return is_choice and node.args[0].node.layout.sizes[:2] == node.layout.sizes


def _is_unmasked_attention(node: Node) -> bool:
    return node.op == "either" and node.args[0].node.op == "attention" and len(node.args) == 4


def _narrow_once(node: Node, readers: Sequence[Node]) -> bool:
    views = dict.fromkeys(arg for reader in readers for arg in reader.args if arg.node is node)
    found = {_rows_read(view) for view in views}
    if len(found) != 1 or (rows := found.pop()) is None or (_is_unmasked_attention(node) and _is_cut(node, rows)):
        return False
    moved = {view: _moved(view, rows) for view in views}
    (_narrow if node.op != "either" else _narrow_product if _is_product(node) else _narrow_attention)(node, rows)
    for reader in readers:
        reader.args = tuple(moved.get(arg, arg) for arg in reader.args)
    return True


def _path_around(x: View, dim: int) -> tuple[list[Size], list[list[Size]]] | None:
    """The `path` of `x`, with the node's dimensions that are slower than `dim` as one, and the faster ones as one."""
    sizes, order = x.node.layout.sizes, x.node.layout.order
    at = order.index(dim)
    slower, faster = (product(sizes[d] for d in dims) for dims in (order[:at], order[at + 1 :]))
    merged = Layout.dense((slower, sizes[dim], faster))
    return path(x._replace(node=replace(x.node, layout=merged)), merged.sizes) if x.node.layout.is_dense else None


def _rows_read(x: View) -> _Rows | None:
    """Along the slowest dimension of which `x` takes a few, at even steps. The node's fastest one stays whole."""
    node, whole = x.node, x.node.layout
    distinct = product(size for size, stride in zip(*x.layout[:2], strict=True) if stride != 0)
    if not 0 < hint(distinct) <= MAX_READ_SHARE * hint(whole.numel):
        return None
    for dim in whole.order[:-1] if node.op != "either" else [len(whole.sizes) - 2]:
        if (found := _path_around(x, dim)) is not None:
            steps = [(size, move[1]) for size, move in zip(x.sizes, found[1], strict=True) if move[1] != 0]
            length, step = steps[0] if steps else (1, 1)
            if len(steps) <= 1 and hint(length) <= MAX_READ_SHARE * hint(whole.sizes[dim]):
                return _Rows(dim, found[0][1], length, step)
    return None


def _moved(x: View, rows: _Rows) -> View:
    """The same elements, once the node has only these rows."""
    found, row = _path_around(x, rows.dim), x.node.layout.strides[rows.dim]
    assert found
    (slower, _, faster), moves = found
    steps = tuple((before * rows.length + (along != 0)) * row + after for before, along, after in moves)
    return x._replace(layout=Layout(x.sizes, steps, slower * rows.length * row + faster))


def _narrowed_layout(node: Node, rows: _Rows) -> Layout:
    return Layout.dense(rows.of(node.whole).sizes, node.layout.order)


def _narrow(node: Node, rows: _Rows) -> None:
    node.layout, node.args = _narrowed_layout(node, rows), tuple(map(rows.of, node.args))
    if node.attr is AVOIDABLE:  # its operand can no longer stand in for it
        node.attr = None


def _narrow_product(node: Node, rows: _Rows) -> None:
    """An `either` stands for all of its first operand's node, so the two are narrowed together."""
    (own, *operands), call, node.layout = node.args, node.fallback, _narrowed_layout(node, rows)
    _narrow(own.node, rows)
    for operand in call.args[:-1]:  # the left operand, and before it perhaps a bias
        x = operands[operand.position]
        if len(x.sizes) == 2 and x.sizes[0] != 1:
            operands[operand.position] = rows.of(x)
    node.args = (own._replace(layout=node.layout), *operands)
    node.attr = library_call(call.op, call.args, call.kwargs, node.whole)


def _is_cut(node: Node, rows: _Rows) -> bool:
    """Whether a causal mask may hide a key from one of these queries."""
    call, keys = node.fallback, node.args[2].sizes[2]
    return bool(argument(call.op, call.args, call.kwargs, "is_causal")) and rows.first != keys - 1


def _narrow_attention(node: Node, rows: _Rows) -> None:
    (own, q, k, v), attention, node.layout = node.args, node.args[0].node, _narrowed_layout(node, rows)
    queries, scale = rows._replace(dim=QUERY).of(attention.args[0]), attention.attending.scale
    attention.args, attention.attr = (queries, *attention.args[1:3]), Attending(scale, has_library=True)
    attention.layout = Value(*node.whole).unflatten(1, queries.sizes[1:3]).layout
    node.args = (own._replace(layout=node.layout), rows.of(q), k, v)
    keywords = {"scale": scale, "enable_gqa": q.sizes[1] != k.sizes[1]}
    operands = (Operand(0), Operand(1), Operand(2))
    node.attr = library_call(aten.scaled_dot_product_attention.default, operands, keywords, node.whole)
