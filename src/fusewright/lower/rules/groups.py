"""Products in groups, as in a mixture of experts, and the counts that say where each group ends.

Each row is multiplied by the matrix that its group's number gathers. Schedulers know that form, and read each matrix
once. A gather followed by `bmm` is the same graph, so it gets the same kernels.
"""

import math
from collections.abc import Container

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, full, gather, iota, make, matmul, scatter, where
from fusewright.ir.graph import Node
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, Indexed
from fusewright.ir.sizes import Size, hint, provably_le
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.promotion import Operand, constant

# Matrices that take more instructions than this to unpack are stored first, and not computed as they are read.
MAX_UNPACKING_COST = 32
# Up to this many pairs of an element and a bin, each bin looks at every element. That takes one kernel, and not two.
MAX_COMPARISONS = 1 << 21


class _Picker:
    """Gathers along the first dimension. It does so ahead of elementwise work, such as the unpacking of weights."""

    def __init__(self, index: Value, overwritten: Container[Node | None]) -> None:
        self.index, self.overwritten, self.budget = index, overwritten, MAX_UNPACKING_COST
        self.picked: dict[Node, Node | None] = {}

    def pick(self, x: Value, dim: int = 0) -> Value:
        sizes = (*x.sizes[:dim], self.index.sizes[0], *x.sizes[dim + 1 :])
        if x.strides[dim] == 0 or x.sizes[dim] == 1:
            return x.restride(sizes, (*x.strides[:dim], 0, *x.strides[dim + 1 :]))
        if _slices_its_node(x, dim) and (node := self.computed(x.node)):
            return Value(node, x.layout._replace(sizes=sizes), x.dtype)
        origin = x.restride(sizes, (*x.strides[:dim], 0, *x.strides[dim + 1 :]))
        index = self.index.restride(sizes, [self.index.strides[0] * (other == dim) for other in range(x.ndim)])
        return gather(origin, [index], [Indexed(x.sizes[dim], x.strides[dim], False)])

    def computed(self, node: Node) -> Node | None:
        """The node for the picked slices only."""
        if node not in self.picked:
            self.picked[node], dim = None, node.layout.order[0]
            is_lookup = node.op == "gather" and node.args[0].layout.strides[dim] == 0
            moves = is_lookup or (node.op == "concat" and node.dim != dim)
            if (node.op in ELEMENTWISE or moves) and all(x.node not in self.overwritten for x in node.args):
                self.budget -= 1 if moves else ELEMENTWISE[node.op].cost
                if self.budget >= 0:
                    args = [self.pick(Value(*arg), dim) for arg in node.args]
                    sizes = (*node.layout.sizes[:dim], self.index.sizes[0], *node.layout.sizes[dim + 1 :])
                    layout = node.layout._replace(sizes=sizes)
                    self.picked[node] = make(node.op, args, node.attr, node.dtype, layout, node.device).node
        return self.picked[node]


def _slices_its_node(x: Value, dim: int) -> bool:
    """Whether a step along `dim` is one along the slowest dimension of the node, and no other step leaves a slice."""
    whole = x.node.layout
    if x.dtype != x.node.dtype or not whole.is_dense or not whole.sizes:
        return False
    slowest = whole.order[0]
    is_alike = (whole.sizes[slowest], whole.strides[slowest]) == (x.sizes[dim], x.strides[dim])
    forward = all(provably_le(0, stride) for stride in x.strides)
    return is_alike and forward and x.squeeze([dim]).layout.lies_within(x.strides[dim])


def _in_groups(rows: Value, matrices: Value, ends: Value, context: Context) -> Value:
    """Rows past the last group's end count as a part of that group."""
    if rows.dtype != matrices.dtype or not rows.dtype.is_floating_point or not provably_le(1, matrices.sizes[0]):
        raise Unsupported("it has no groups, or its operands are not floats of one dtype")
    pairs = (rows.sizes[0], matrices.sizes[0] - 1)
    passed = ends.narrow(0, 0, pairs[1]).to(torch.int64).expand(pairs) <= iota(pairs, 0, rows.device)
    group = passed.to(torch.int32).sum(1).squeeze([1]).to(torch.int64)
    return matmul(rows.unsqueeze(1), _Picker(group, context.overwritten).pick(matrices)).squeeze([1])


@lowers(aten._grouped_mm)
def grouped_mm(
    a: Value,
    b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    context: Context,
) -> Value:
    """Eager leaves the rows past the last group unset."""
    if offs is None or bias is not None or (a.ndim, b.ndim) != (2, 3):
        raise Unsupported("its groups are not groups of rows")
    return context.or_library(_in_groups(a, b, offs, context))


@lowers("transformers::grouped_mm_fallback")
def grouped_mm_of_any_dtype(input: Value, weight: Value, offs: Value, *, context: Context) -> Value:
    """What `transformers` calls under Dynamo, where `_grouped_mm` takes only bfloat16. Further rows are zeros."""
    product = _in_groups(input, weight, offs, context)
    end = offs.narrow(0, offs.sizes[0] - 1, 1).to(torch.int64)
    return context.or_library(where(iota(product.sizes, 0, input.device) < end, product, 0))


def count_bins(bins: Value, count: Size, weights: Value) -> Value:
    """The sum of the weights in each bin. `bins` is a vector of int64, and one outside the range counts nowhere."""
    if hint(bins.numel) * hint(count) <= MAX_COMPARISONS:
        pairs = (count, bins.sizes[0])
        return where(iota(pairs, 0, bins.device).eq(bins), weights, 0).sum(1).squeeze([1])
    inside = (bins >= 0) & (bins < count)
    totals = full([count], 0, weights.dtype, bins.device).copy().restride(bins.sizes, [0])
    places, terms = where(inside, bins, 0), where(inside, weights, 0)
    return Value(*scatter(totals, terms, [places], [Indexed(count, 1, False)], "sum").whole)


@lowers(aten.histc)
def histc(x: Value, bins: Size = 100, min: Operand = 0, max: Operand = 0) -> Value:
    """An element's bin is computed in its own dtype, as in eager, so one on an edge falls on the same side."""
    low, high = constant(min), constant(max)
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise Unsupported("its range comes from the data")
    flat = x.copy(Layout.dense(x.sizes)).reshape([x.numel])
    if x.dtype in (torch.float32, torch.float64):
        width = full((), high, x.dtype, x.device) - low
        place = ((flat - low) * bins / width).to(torch.int64)
    elif not x.dtype.is_floating_point and x.dtype != torch.bool and (low, high) == (int(low), int(high)):
        flat = flat.to(torch.int64)
        place = elementwise("quotient", (flat - low) * bins, high - low)
    else:
        raise Unsupported(f"eager rounds the bins of {x.dtype} in a way of its own")
    chosen = where((flat >= low) & (flat <= high), elementwise("minimum", place, bins - 1), -1)
    return count_bins(chosen, bins, full((), 1, torch.int64, x.device))
