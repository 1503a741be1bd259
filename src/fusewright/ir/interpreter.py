"""Runs a graph one node at a time with PyTorch's ops. Generated kernels are tested against this definition."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright import compat
from fusewright.ir.attention import ATTENTIONS, Attending, Term, literal_value
from fusewright.ir.graph import Fallback, Graph, Node, Operand, View, leaves, map_leaves
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS, SCANS, Indexed, compute_type
from fusewright.ir.sizes import Expr, Size, evaluate


def _quotient(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    flips = b.long() == -1  # the processor faults on the lowest integer by -1
    return torch.where(flips, -a, torch.div(a, b.masked_fill(flips, 1), rounding_mode="trunc"))


_SPECIAL: dict[str, Callable[..., torch.Tensor]] = {
    "cast": lambda x: x,
    "quotient": _quotient,
    "rest": torch.fmod,
    "fma": lambda a, b, c: torch.addcmul(c.double(), a.double(), b.double()),
    "normal_cdf": lambda x: (1 + torch.erf(x * 0.5**0.5)) * 0.5,
}


def prefixes(scan: str, x: torch.Tensor, dim: int) -> torch.Tensor:
    result = getattr(x.double() if x.is_floating_point() else x, scan)(dim)
    return result if isinstance(result, torch.Tensor) else result.values


def put(memory: torch.Tensor, places: torch.Tensor, values: torch.Tensor, fold: str | None) -> None:
    if fold:
        memory.scatter_reduce_(0, places, values, fold)
    else:
        memory.index_put_((places,), values)


def interpret(graph: Graph, inputs: Sequence[Any]) -> tuple[Any, ...]:
    with torch.no_grad(), compat.without_autocast():
        return Interpreter(graph, inputs).run()


class Interpreter:
    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        self.graph, self.inputs = graph, inputs
        self.values: dict[Node, Any] = {}
        self.symbols: dict[Expr, int] = {}
        for expected, given in zip(graph.inputs, inputs, strict=True):
            if isinstance(expected, Node):
                self.bind((*expected.layout.sizes, *expected.layout.strides), (*given.shape, *given.stride()))
            else:
                self.bind([expected], [given])

    def bind(self, sizes: Sequence[Any], actual: Sequence[int]) -> None:
        for size, value in zip(sizes, actual, strict=True):
            if isinstance(size, Expr) and size.kind == "symbol":
                self.symbols.setdefault(size, int(value))

    def size(self, size: Size) -> int:
        return evaluate(size, self.symbols)

    def concrete(self, layout: Layout) -> tuple[list[int], list[int], int]:
        return [*map(self.size, layout.sizes)], [*map(self.size, layout.strides)], self.size(layout.offset)

    def run(self) -> tuple[Any, ...]:
        for node in self.graph.nodes:
            self.values[node] = self.compute(node)
        returned = [self.read(view) for view in self.graph.returned]
        return tuple(self.fill(self.graph.outputs, returned))

    def read(self, view: View) -> torch.Tensor:
        buffer = self.values[view.node]
        sizes, strides, offset = self.concrete(view.layout)
        backward = [dim for dim, stride in enumerate(strides) if stride < 0]
        offset += sum((sizes[dim] - 1) * strides[dim] for dim in backward)
        offset += buffer.storage_offset() * buffer.itemsize // view.dtype.itemsize
        tensor = torch.empty(0, dtype=view.dtype, device=buffer.device)
        tensor.set_(buffer.untyped_storage(), offset if all(sizes) else 0, sizes, [*map(abs, strides)])
        return tensor.flip(backward) if backward else tensor

    def fill(self, tree: Any, tensors: Sequence[torch.Tensor]) -> Any:
        def leaf(item: Any) -> Any:
            if isinstance(item, Operand):
                tensor = compat.with_lazy_bits(tensors[item.position], item.conj, item.neg)
                return tensor.item() if item.item else tensor
            return self.size(item) if isinstance(item, Expr) else item

        return map_leaves(leaf, tree)

    def compute(self, node: Node) -> Any:
        match node.op:
            case "input":
                return self.inputs[node.position]
            case "constant":
                return self.graph.constants[node.position]
            case "call":
                return self.call(node.fallback, [self.read(arg) for arg in node.args])
            case "written":
                return self.values[node.args[0].node]
            case "scatter":
                memory, places = self.places(node.args[0], node.args[2:], node.indexing.dims)
                put(memory, places[places >= 0], self.read(node.args[1])[places >= 0], node.indexing.fold)
                return self.values[node.args[0].node]
        sizes, strides, _ = self.concrete(node.layout)
        if node.op == "result":
            result = self.values[node.args[0].node][node.position]
            if list(result.stride()) == strides:
                return result
        buffer = torch.empty_strided(sizes, strides, dtype=node.dtype, device=node.device)
        return buffer if node.op == "empty" else buffer.copy_(result if node.op == "result" else self.elements(node))

    def elements(self, node: Node) -> torch.Tensor:
        if node.op == "either":
            return self.read(node.args[0])
        if node.op == "gather":
            memory, places = self.places(node.args[0], node.args[1:], node.indexing.dims)
            return memory[places]
        if node.op in ATTENTIONS:
            return self.attention(node)[ATTENTIONS.index(node.op)]
        args = [self.read(arg).to(compute_type(arg.dtype)) for arg in node.args]
        if node.op in ELEMENTWISE:
            return _elementwise(node.op, args)
        if node.op in REDUCTIONS:
            result = args[0].double() if node.dtype.is_floating_point else args[0]
            for dim in node.dims:
                result = getattr(result, node.op)(dim, keepdim=True)
            return result
        if node.op in SCANS:
            return prefixes(node.op, args[0], *node.dims)
        match node.op:
            case "full":
                number = self.size(node.number) if isinstance(node.number, Expr) else node.number
                return torch.tensor(number, dtype=compute_type(node.dtype))
            case "iota":
                return torch.arange(self.size(node.layout.sizes[0]))
            case "concat":
                return torch.cat(args, node.dim)
        assert node.op == "matmul", node.op
        return (args[0][..., :1, :].squeeze(-2) @ args[1][..., :1, :, :].squeeze(-3).mT).unsqueeze(-1)

    def attention(self, node: Node) -> tuple[torch.Tensor, torch.Tensor]:
        """The result and the log-sum-exp."""
        attending, (q, k, v) = node.attending, (self.read(arg).to(compute_type(arg.dtype)) for arg in node.args[:3])
        owned = torch.ones((), dtype=torch.bool, device=q.device)
        if attending.paging:
            table, starts = (self.read(arg).long() for arg in node.args[3:5])
            k, v, token = _from_pages(k, table), _from_pages(v, table), torch.arange(q.shape[3], device=q.device)
            owned = ((starts[:-1, None] <= token) & (token < starts[1:, None]))[:, None, None, :, None]
        k, v = (x.unsqueeze(2) if x.ndim == 4 else x for x in (k, v))
        products = {"score": (scores := q @ k.mT * attending.scale)}
        if attending.crossed:
            products["cross"], v = self.read(node.args[3]).to(v.dtype) @ v.mT, k
        terms: list[torch.Tensor] = []
        for term in attending.terms:
            terms.append(self.term(node, term, [terms[arg] for arg in term.args], products).to(q.device, term.dtype))
        scores, seen = _adjusted(scores, attending, terms)
        seen = seen & owned
        weights = scores = scores.masked_fill(~seen, -torch.inf if attending.softmax else 0)
        if attending.softmax:
            weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        result = weights @ torch.where(seen.any(3).unsqueeze(-1), v, 0)
        totals = scores.logsumexp(-1, keepdim=True)
        return (result.sum(0, keepdim=True), totals.amax(0, keepdim=True)) if attending.paging else (result, totals)

    def term(self, node: Node, term: Term, args: list[torch.Tensor], products: dict[str, torch.Tensor]) -> torch.Tensor:
        match term.op:
            case "score" | "cross":
                return products[term.op]
            case "full":
                number = literal_value(term.number) if isinstance(term.number, str) else self.size(term.number)
                return torch.tensor(number, dtype=compute_type(term.dtype))
            case "position":
                return _positions(*self.concrete(term.place))
            case "operand" if term.dims:
                memory, places = self.places(node.args[term.operand], args, term.dims)
                return memory[places]
            case "operand":
                return self.read(node.args[term.operand])
        return _elementwise(term.op, [arg.to(compute_type(arg.dtype)) for arg in args])

    def places(
        self, view: View, indices: Sequence[View | torch.Tensor], dims: Sequence[Indexed]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The flat storage under a gather or a scatter, and the place in it of each element. One left out has -1."""
        buffer = self.values[view.node]
        memory = torch.empty(0, dtype=view.dtype, device=buffer.device).set_(buffer.untyped_storage())
        sizes, strides, offset = self.concrete(view.layout)
        places = _positions(sizes, strides, offset + buffer.storage_offset() * buffer.itemsize // view.dtype.itemsize)
        left_out = torch.zeros(sizes, dtype=torch.bool)
        for given, indexed in zip(indices, dims, strict=True):
            index, bound = (self.read(given) if isinstance(given, View) else given).cpu(), self.size(indexed.size)
            index = torch.where(index < 0, index + bound, index) if indexed.wraps else index
            left_out |= (index < 0) | (index >= bound)
            if indexed.error and left_out.any():
                raise indexed.error("index out of range")
            places += index * self.size(indexed.stride)
        return memory, places.masked_fill(left_out, -1).to(buffer.device)

    def call(self, spec: Fallback, operands: list[torch.Tensor]) -> list[Any]:
        args, kwargs = self.fill((spec.args, spec.kwargs), operands)
        results = list(leaves(spec.op(*args, **kwargs)))
        for promise, result in zip(spec.results, results, strict=True):
            if promise and promise.layout:
                self.bind((*promise.layout.sizes, *promise.layout.strides), (*result.shape, *result.stride()))
            elif promise:
                self.bind([promise.number], [result])
        return results


def _elementwise(op: str, args: Sequence[torch.Tensor]) -> torch.Tensor:
    return (_SPECIAL.get(op) or getattr(torch, op))(*args)


def _positions(sizes: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    places = torch.full(sizes, offset)
    for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places += (torch.arange(size) * stride).view(-1, *[1] * (len(sizes) - dim - 1))
    return places


def _from_pages(cache: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Each sequence's keys or values, [B, Hk, Sk, size]."""
    known = table.clamp(0, len(cache) - 1)
    return cache[known].masked_fill((known != table)[..., None, None, None], 0).transpose(1, 2).flatten(2, 3)


def _adjusted(
    scores: torch.Tensor, attending: Attending, terms: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scores after the score function and an additive mask, and which keys each query sees."""
    seen, key = torch.ones_like(scores, dtype=torch.bool), torch.arange(scores.shape[-1], device=scores.device)
    if attending.score is not None:
        scores = terms[attending.score].to(scores.dtype).expand_as(scores)
    if attending.mask is not None:
        mask = terms[attending.mask]
        scores, seen = (scores, seen & mask) if mask.dtype == torch.bool else (scores + mask, seen & ~mask.isneginf())
    if attending.begin is not None:
        seen = seen & (key >= terms[attending.begin])
    if attending.end is not None:
        seen = seen & (key < terms[attending.end])
    return scores, seen
