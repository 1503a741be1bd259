"""Builds attention nodes. A rule writes their functions as it writes any values, and this turns those into terms."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from fusewright.errors import Unsupported
from fusewright.ir.attention import Attending, Term
from fusewright.ir.build import Value, elementwise, make, rounded, where
from fusewright.ir.graph import Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, LIBRARY_WORK, Indexed, compute_type
from fusewright.ir.sizes import Expr, Shape, Size, divide
from fusewright.lower.masks import gathered_view
from fusewright.lower.origins import aligned, copied_from, operands_of

# Each term is computed for every score that a thread holds, so compile time grows quickly with them.
MAX_TERMS = 160
_HALVES = (torch.float16, torch.bfloat16)
# The dimensions of the scores.
QUERIES, KEYS = 3, 4


def plain_scores(sizes: Shape, like: Value) -> Value:
    """What a score function starts from. It stands for the scaled products, and never joins a graph."""
    return make("score", (), None, compute_type(like.dtype), Layout.dense(sizes), like.device)


def is_new(x: Value) -> bool:
    return not x.node.in_graph


def is_cheap(x: Value) -> bool:
    """Whether computing an element costs less than loading it would."""
    return is_new(x) or (x.node.op in ELEMENTWISE and ELEMENTWISE[x.node.op].cost <= 1)


def varies(x: Value, dim: int) -> bool:
    return x.sizes[dim] != 1 and x.strides[dim] != 0


def attend(
    operands: Sequence[Value],
    attending: Attending,
    layout: Layout,
    *,
    dtype: torch.dtype | None = None,
    inlines: Callable[[Value], bool] = is_new,
    products: Mapping[Node, str] | None = None,
    overwritten: Container[Node | None] = (),
    **functions: Value | None,
) -> Value:
    """An attention node, as `ir/attention.py` defines it. `attending` has no functions yet.

    The `functions` have sizes that broadcast to [B, Hk, G, Sq, Sk]. What they are made from is computed inside the
    attention as far back as `inlines` says, and read from memory from there on. `products` has the nodes that the terms
    `score` and `cross` stand for.
    """
    (q, k), paging = operands[:2], attending.paging
    keys = operands[3].sizes[1] * paging.page_size if paging else k.sizes[-2]
    sizes = (paging.sequences if paging else q.sizes[0], *q.sizes[1:4], keys)
    writer = _Terms(operands, inlines, products or {}, overwritten)
    found: dict[str, Any] = {name: writer.term(x.expand(sizes)) for name, x in functions.items() if x is not None}
    if "score" in found and list(writer.terms)[found["score"]].op == "score":
        del found["score"]
    attending = attending._replace(terms=tuple(writer.terms), **found)
    return make("attention", writer.operands, attending, dtype or q.dtype, layout, q.device)


def logsumexp_of(attention: Node) -> Value:
    layout = Layout.dense((*attention.layout.sizes[:4], 1))
    return make("logsumexp", attention.args, attention.attr, compute_type(attention.dtype), layout, attention.device)


def with_sink(result: Value, sink: Value) -> Value:
    """A sink is one more score of each query. It takes its share of the weight, and gives nothing for it."""
    log_total = logsumexp_of(result.node)
    return result * where(log_total.eq(-torch.inf), 0, elementwise("sigmoid", log_total - sink.to(log_total.dtype)))


def product_of(either: Node) -> Node:
    """The work for which an `either` has a library call. A bias is added after it."""
    node = either
    while node.op not in LIBRARY_WORK and node.args:
        node = node.args[0].node
    return node


def has_templates(*operands: Value) -> bool:
    """Whether every device can generate an attention of these, whatever its functions."""
    alike = all(x.dtype == operands[0].dtype and isinstance(x.sizes[-1], int) and x.sizes[-1] for x in operands)
    return alike and compute_type(operands[0].dtype) == torch.float32


def _repeats(x: Value) -> Size:
    """How many neighbouring heads are the same, if `x` is an expanded tensor or a copy of one."""
    node = x.node
    if x.strides[1] == 0:
        return x.sizes[1]
    if node.op != "cast":
        return 1
    dims = zip(node.layout.sizes, node.layout.strides, node.args[0].layout.strides, strict=True)
    return next((size for size, stride, read in dims if size != 1 and stride == x.strides[1] and read == 0), 1)


def without_repeats(k: Value, v: Value, overwritten: Container[Node | None]) -> tuple[Value, Value]:
    """Keys and values, [B, H, Sk, size], with each run of repeated heads as one head."""
    repeats = _repeats(k)
    if repeats == 1 or (heads := divide(k.sizes[1], repeats)) is None:
        return k, v
    found = []
    for x in (k.unflatten(1, (heads, repeats)), v.unflatten(1, (heads, repeats))):
        source = x if x.strides[2] == 0 else copied_from(x)
        if source is None or source.strides[2] != 0 or source.strides[4] != 1 or source.node in overwritten:
            return k, v
        found.append(source.squeeze([2]))
    return found[0], found[1]


class _Terms:
    def __init__(
        self,
        operands: Sequence[View],
        inlines: Callable[[Value], bool],
        products: Mapping[Node, str],
        overwritten: Container[Node | None],
    ) -> None:
        self.operands, self.inlines, self.products, self.overwritten = list(operands), inlines, products, overwritten
        self.terms: dict[Term, int] = {}
        self.known: dict[Value, int] = {}

    def term(self, x: Value) -> int:
        if x not in self.known:
            self.known[x] = self.add(self.describe(x))
        return self.known[x]

    def add(self, term: Term) -> int:
        if len(self.terms) >= MAX_TERMS:
            raise Unsupported(f"its score and mask functions have more than {MAX_TERMS} ops")
        return self.terms.setdefault(term, len(self.terms))

    def describe(self, x: Value) -> Term:
        node = x.node
        if node.op == "score" or node in self.products:
            product = Term(self.products.get(node, "score"), compute_type(x.dtype))
            return self.elementwise("cast", x.dtype, (self.add(product),))
        if node.op == "full" and x.dtype == node.dtype:
            return Term("full", x.dtype, number=node.number if isinstance(node.number, Expr) else repr(node.number))
        if node.op == "iota" and x.dtype == node.dtype:
            return Term("position", x.dtype, place=x.layout)
        if any(arg.node in self.overwritten for arg in node.args):
            return self.read(x)
        if node.op == "either" and self.products.get(product_of(node)) and self.inlines(x):
            return self.describe(Value(node.args[0].node, x.layout, x.dtype))
        if node.op in ELEMENTWISE and self.inlines(x) and (args := operands_of(x)) is not None:
            return self.elementwise(node.op, x.dtype, tuple(map(self.term, args)))
        if node.op == "gather" and (view := gathered_view(x)) is not None:
            return self.describe(view)
        if node.op == "gather" and self.inlines(x):
            source, *indices = (aligned(x, arg) for arg in node.args)
            if source is not None and all(index is not None for index in indices):
                positions = tuple(self.term(index) for index in indices if index is not None)
                return self.read(source, positions, node.indexing.dims)
        return self.read(x)

    def elementwise(self, op: str, dtype: torch.dtype, args: tuple[int, ...]) -> Term:
        last = (terms := list(self.terms))[args[-1]]
        if op == "cast" and last.dtype == dtype:
            return last
        # A product is not rounded to 16 bits only to be widened again.
        if op == last.op == "cast" and last.dtype in _HALVES and terms[last.args[0]] == Term("score", dtype):
            return terms[last.args[0]]
        # A division costs several times what a product does, and a score's last bit is not eager's anyway.
        if op == "div" and dtype == torch.float32 and last.op == "full" and 1e-30 < abs(float(str(last.number))) < 1e30:
            inverse = rounded(1 / float(str(last.number)), dtype)
            return Term("mul", dtype, (args[0], self.add(last._replace(number=repr(inverse)))))
        return Term(op, dtype, args)

    def read(self, x: Value, indices: tuple[int, ...] = (), dims: tuple[Indexed, ...] = ()) -> Term:
        if x not in self.operands:
            self.operands.append(x)
        return Term("operand", x.dtype, indices, operand=self.operands.index(x), dims=dims)
