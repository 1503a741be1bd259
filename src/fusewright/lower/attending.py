"""Builds attention nodes. A rule writes their functions as it writes any values, and this turns those into terms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.errors import Unsupported
from fusewright.ir.attention import Attending, Paging, Term
from fusewright.ir.build import Value, make, rounded
from fusewright.ir.graph import Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, compute_type
from fusewright.ir.sizes import Expr, Shape, Size
from fusewright.lower.origins import aligned, operands_of

# Each term is computed for every score that a thread holds, so compile time grows quickly with them.
MAX_TERMS = 160


def plain_scores(sizes: Shape, like: Value) -> Value:
    """What a score function starts from. It stands for the scaled products, and never joins a graph."""
    return make("score", (), None, compute_type(like.dtype), Layout.dense(sizes), like.device)


def attend(
    operands: Sequence[Value],
    scale: float,
    layout: Layout,
    *,
    dtype: torch.dtype | None = None,
    reach: Size | None = None,
    paging: Paging | None = None,
    inlines: Callable[[Value], bool] = lambda x: not x.node.in_graph,
    is_score: Callable[[Value], bool] = lambda x: x.node.op == "score",
    **functions: Value | None,
) -> Value:
    """The attention of q, k and v, and with `paging` of the table and the starts. `ir/attention.py` defines it.

    The `functions` are those of `Attending`, with sizes that broadcast to [B, Hk, G, Sq, Sk]. What they are made from
    is computed inside the attention as far back as `inlines` says, and read from memory from there on.
    """
    q, k = operands[:2]
    keys = operands[3].sizes[1] * paging.page_size if paging else k.sizes[2]
    sizes = (paging.sequences if paging else q.sizes[0], *q.sizes[1:4], keys)
    writer = _Terms(operands, inlines, is_score)
    found: dict[str, Any] = {name: writer.term(x.expand(sizes)) for name, x in functions.items() if x is not None}
    attending = Attending(scale, tuple(writer.terms), reach=reach, paging=paging, **found)
    return make("attention", writer.operands, attending, dtype or q.dtype, layout, q.device)


def logsumexp_of(attention: Node) -> Value:
    layout = Layout.dense((*attention.layout.sizes[:4], 1))
    return make("logsumexp", attention.args, attention.attr, compute_type(attention.dtype), layout, attention.device)


class _Terms:
    def __init__(
        self, operands: Sequence[View], inlines: Callable[[Value], bool], is_score: Callable[[Value], bool]
    ) -> None:
        self.operands, self.inlines, self.is_score = list(operands), inlines, is_score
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
        if self.is_score(x):
            return Term("score", x.dtype)
        if node.op == "full" and x.dtype == node.dtype:
            return Term("full", x.dtype, number=node.number if isinstance(node.number, Expr) else repr(node.number))
        if node.op == "iota" and x.dtype == node.dtype:
            return Term("position", x.dtype, place=x.layout)
        if node.op in ELEMENTWISE and self.inlines(x) and (args := operands_of(x)) is not None:
            return self.elementwise(node.op, x.dtype, tuple(map(self.term, args)))
        if node.op == "gather" and self.inlines(x):
            source, *indices = (aligned(x, arg) for arg in node.args)
            if source is not None and None not in indices:
                return self.read(source, tuple(self.term(index) for index in indices if index is not None), node)
        return self.read(x)

    def elementwise(self, op: str, dtype: torch.dtype, args: tuple[int, ...]) -> Term:
        last = list(self.terms)[args[-1]]
        if op == "cast" and last.dtype == dtype:
            return last
        # A division costs several times what a product does, and a score's last bit is not eager's anyway.
        if op == "div" and dtype == torch.float32 and last.op == "full" and 1e-30 < abs(float(str(last.number))) < 1e30:
            inverse = rounded(1 / float(str(last.number)), dtype)
            return Term("mul", dtype, (args[0], self.add(last._replace(number=repr(inverse)))))
        return Term(op, dtype, args)

    def read(self, x: Value, indices: tuple[int, ...] = (), gather: Node | None = None) -> Term:
        if _needs_score(x.node):
            raise Unsupported("its score function does more than elementwise work on the score")
        if x not in self.operands:
            self.operands.append(x)
        dims = gather.indexing.dims if gather else ()
        return Term("operand", x.dtype, indices, operand=self.operands.index(x), dims=dims)


def _needs_score(root: Node) -> bool:
    seen, pending = set[Node](), [root]
    while pending:
        if not (node := pending.pop()).in_graph and node not in seen:
            seen.add(node)
            pending += [arg.node for arg in node.args]
    return any(node.op == "score" for node in seen)
