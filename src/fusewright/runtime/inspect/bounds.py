"""The interpreter on intervals: for each element of each node, the lowest and highest value that is right.

Most ops have one right answer. A sum may be added in any order and `exp` may be off by a few ulp, and what follows
them can round either way, cancel or compare. One tolerance would therefore be blind or raise false alarms.
A bound that is NaN, on a node that is not exact, allows anything.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch

from fusewright.ir.attention import ATTENTIONS
from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.interpreter import Interpreter
from fusewright.ir.primitives import ELEMENTWISE, compute_type
from fusewright.ir.sizes import Expr

Interval = tuple[torch.Tensor, torch.Tensor]

# The allowance for a function such as `exp`, in ulp. It covers PyTorch's own error too.
FUNCTION_ULPS = 16
# These lose digits near a zero, so that their error is absolute.
_ABSOLUTE = ("normal_cdf", "lgamma", "sin", "cos")
_ADDING, _MULTIPLYING = ("sum", "cumsum"), ("prod", "cumprod")
# Hopper's tensor cores add up products of float8 with about 14 bits.
FLOAT8_SUM_ERROR = 2**-9
# A product is computed in float64, this many columns at a time.
COLUMNS = 4096


def _sum_error(terms: int, dtype: torch.dtype) -> float:
    """Relative to the sum of magnitudes. Roundings mostly cancel, but not among equal terms, nor on tensor cores."""
    return torch.finfo(compute_type(dtype)).eps * (4 + 4 * math.sqrt(terms) + terms / 8)


def _anything(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return math.nan, math.nan
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


class Bounds(Interpreter):
    def __init__(self, sizes: dict[Expr, int], device: torch.device) -> None:
        super().__init__(Graph([], [], [], []), ())
        self.symbols, self.device = sizes, device
        self.low: dict[Node, torch.Tensor] = {}
        self.high: dict[Node, torch.Tensor] = {}
        self.inexact: set[Node] = set()
        self._chosen: dict[View, torch.Tensor] = {}

    def read(self, view: View) -> torch.Tensor:
        return self._chosen[view] if view in self._chosen else super().read(view)

    def view_of(self, buffer: torch.Tensor, view: View) -> torch.Tensor:
        self.values = {view.node: buffer}
        return super().read(view)

    def interval(self, view: View) -> Interval:
        low = self.view_of(self.low[view.node], view)
        return low, self.view_of(self.high[view.node], view) if view.node in self.inexact else low

    def add(self, node: Node) -> None:
        """Its operands must have been added, or put in `low` and `high`. A scatter needs a buffer in each."""
        operands = {arg: self.interval(arg) for arg in node.args}
        if node.op == "scatter":
            return self._scatter(node, operands)
        if node.op == "matmul":
            low, high = _product(operands[node.args[0]], operands[node.args[1]], node.dtype)
        elif node.op == "gather" and not self.inexact.isdisjoint(arg.node for arg in node.args):
            low, high = (torch.tensor(end, dtype=node.dtype) for end in _anything(node.dtype))
        else:
            low, high = self._extremes(node, operands)
        sizes, strides, _ = self.concrete(node.layout)
        ends = [low] if low is high or (not node.dtype.is_floating_point and torch.equal(low, high)) else [low, high]
        buffers = [torch.empty_strided(sizes, strides, dtype=node.dtype, device=self.device).copy_(x) for x in ends]
        self.low[node], self.high[node] = buffers[0], buffers[-1]
        return self.inexact.add(node) if len(ends) > 1 else None

    def _at(self, node: Node, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        self.values, self._chosen = self.low, dict(zip(dict.fromkeys(node.args), operands, strict=True))
        result, self._chosen = self.elements(node), {}
        return result if node.dtype.is_floating_point else result.to(node.dtype)

    def _extremes(self, node: Node, operands: dict[View, Interval]) -> Interval:
        varying = [ends for ends in operands.values() if ends[0] is not ends[1]]
        if node.op in ELEMENTWISE:
            corners = list(itertools.product(*(_turning_points(*ends, node.op) for ends in operands.values())))
        else:  # the result rises with each operand, or `_slack` makes up for it
            corners = [tuple(ends[side] for ends in operands.values()) for side in range(1 + bool(varying))]
        first = self._at(node, corners[0])
        low = high = first
        for corner in corners[1:]:
            result = self._at(node, corner)
            low, high = torch.minimum(low, result), torch.maximum(high, result)
        if node.dtype.is_floating_point:
            slack = self._slack(node, operands, low, high)
            return (low, high) if slack is None else _widened(low, high, slack)
        unknown = [_wide(a).isnan() | _wide(b).isnan() for a, b in varying if node.op in ELEMENTWISE]
        if node.op in ("eq", "ne") and varying and len(operands) == 2:
            (a, b), (c, d) = (map(_wide, ends) for ends in operands.values())
            unknown.append((a <= d) & (c <= b) & ((a < b) | (c < d)))
        if unknown:
            mask, (lowest, highest) = reduce(torch.logical_or, unknown), _anything(node.dtype)
            low, high = low.masked_fill(mask, lowest), high.masked_fill(mask, highest)
        return low, high

    def _slack(
        self, node: Node, operands: dict[View, Interval], low: torch.Tensor, high: torch.Tensor
    ) -> torch.Tensor | None:
        """How far the op itself may err, before its result is rounded to its dtype."""
        limits = torch.finfo(compute_type(node.dtype))
        if node.op in ATTENTIONS:
            return self._attention_slack(node, [low for low, _ in operands.values()])
        if node.op in _ADDING + _MULTIPLYING:
            ((a, b),) = operands.values()
            largest = self._at(node, [torch.maximum(a.abs(), b.abs())])
            slack = largest * _sum_error(math.prod(a.shape[dim] for dim in node.dims), node.dtype)
            if node.op in _MULTIPLYING:
                slack += 2 * (largest - self._at(node, [torch.zeros_like(a).clamp(a, b).abs()])) + limits.tiny
            return slack
        is_function = node.op in ELEMENTWISE and ELEMENTWISE[node.op].cost > 1 and node.op not in ("div", "fmod")
        if not is_function and node.op != "fma":
            return None
        slack = (torch.maximum(low.abs(), high.abs()) + (node.op in _ABSOLUTE) / 4) * (FUNCTION_ULPS * limits.eps)
        if node.op in ("sin", "cos"):  # a peak may lie between the ends
            ((a, b),) = operands.values()
            slack += (_wide(b) - _wide(a)).square()
        return slack + limits.tiny

    def _attention_slack(self, node: Node, distinct: list[torch.Tensor]) -> torch.Tensor:
        views = dict(zip(dict.fromkeys(node.args), distinct, strict=True))
        if not node.attending.softmax:  # weights of both signs may cancel, so the error is that of the largest sums
            return self._at(node, distinct).abs().nan_to_num(0).amax() * torch.finfo(node.args[0].dtype).eps ** 0.5
        q, k, v = (_wide(views[arg]) for arg in node.args[:3])
        longest = k.norm(dim=-1).nan_to_num(0).amax((0, 2) if node.attending.paging else 2, keepdim=True)
        scores = q.norm(dim=-1, keepdim=True) * longest[..., None, None] * abs(node.attending.scale)
        # The weights may be rounded to the operands' dtype, and the error of a score is relative in its weight.
        error = torch.finfo(node.args[0].dtype).eps + _sum_error(k.shape[-2], q.dtype)
        error += scores * _sum_error(q.shape[-1], q.dtype)
        # A score that a function or a bias has made large is rounded coarsely.
        totals = self._at(replace(node, op="logsumexp"), distinct).abs()
        error += (totals * torch.finfo(q.dtype).eps * FUNCTION_ULPS).clamp(max=2)
        if node.op == "logsumexp":
            return error
        magnitudes = Node(node.op, node.args, node.attr, node.dtype, node.layout, node.device)
        values = node.args[2]._replace(node=magnitudes)  # a view of its own, since it may also be the keys
        magnitudes.args = (*node.args[:2], values, *node.args[3:])
        views[values] = v.abs()
        return error * self._at(magnitudes, [views[arg] for arg in dict.fromkeys(magnitudes.args)])

    def _scatter(self, node: Node, operands: dict[View, Interval]) -> None:
        (target, x, *indices), (dims, folds, _) = node.args, node.indexing
        if indices or not self.inexact.isdisjoint((target.node, x.node)):
            self.inexact.add(node)
        lost = not self.inexact.isdisjoint(index.node for index in indices)
        for side, values in enumerate((self.low, self.high)):
            self.values, anything = values, _anything(target.dtype)[side]
            values[node] = values[target.node] if lost else self.compute(node)
            if not indices:
                continue
            memory, places = self.places(target, () if lost else indices, () if lost else dims)
            kept = places.flatten() >= 0
            written, which, counts = places.flatten()[kept].unique(return_inverse=True, return_counts=True)
            if lost:
                memory.fill_(anything)
            elif not folds:  # of several writes to one element, any may be the last
                memory[written[counts > 1]] = anything
            elif target.dtype.is_floating_point:  # in any order, and rounded each time
                result, terms = memory[written].double(), operands[x][side].flatten()[kept].double().abs()
                slack = result.abs().index_add(0, which, terms, alpha=2) * counts * torch.finfo(target.dtype).eps
                memory[written] = _widened(result, result, slack)[side].to(target.dtype)

    def misses(self, view: View, got: torch.Tensor) -> torch.Tensor:
        """Where `got`, the elements of `view` as a kernel left them, is wrong."""
        (low, high), got = map(_wide, self.interval(view)), _wide(got)
        allows_nan = low.isnan() | high.isnan()
        wrong = (got < low) | (got > high) | (got.isnan() & ~allows_nan)
        return wrong if view.node in self.inexact else wrong | (allows_nan & ~got.isnan())


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(compute_type(x.dtype))


def _widened(low: torch.Tensor, high: torch.Tensor, slack: torch.Tensor) -> Interval:
    slack = slack.nan_to_num(0, 0, 0)
    return low - slack, high + slack


def _turning_points(low: torch.Tensor, high: torch.Tensor, op: str) -> list[torch.Tensor]:
    """The points of an interval at which an elementwise op may be lowest or highest."""
    if low is high:
        return [low]
    if op in ("add", "sub", "where", "fma") or low.dtype == torch.bool:
        return [low, high]
    low, high = _wide(low), _wide(high)
    return [low, high, torch.zeros_like(low).clamp(low, high)]


def _product(left: Interval, right: Interval, dtype: torch.dtype) -> Interval:
    """The operands are [..., M, N, K], and repeat along N and along M."""

    def centre_and_radius(low: torch.Tensor, high: torch.Tensor) -> Interval:
        return (low.double() + high.double()) / 2, (high.double() - low.double()).nan_to_num(0) / 2

    a, a_radius = centre_and_radius(*(end[..., 0, :] for end in left))
    error = _sum_error(a.shape[-1], dtype) + FLOAT8_SUM_ERROR * (left[0].itemsize == 1)
    centres, slacks = [], []
    for ends in zip(*(end[..., 0, :, :].split(COLUMNS, -2) for end in right), strict=True):
        b, b_radius = (part.mT for part in centre_and_radius(*ends))
        centres.append(a @ b)
        slacks.append((a.abs() * error + a_radius) @ (b.abs() + b_radius) + a.abs() @ b_radius)
    centre, slack = (torch.cat(parts, -1).unsqueeze(-1) for parts in (centres, slacks))
    return _widened(centre, centre, slack + torch.finfo(dtype).tiny)
