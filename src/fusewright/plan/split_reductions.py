"""A long reduction with few results cannot fill a device. It becomes two: many partial results, then the rest."""

from collections.abc import Callable, Sequence
from itertools import pairwise, takewhile

from fusewright.ir.build import Value, concat, full, reduce
from fusewright.ir.graph import Graph, Node
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS, identity
from fusewright.ir.sizes import ceil_div, hint, product
from fusewright.passes.collectives import is_barrier

# Parts of the fastest dimension start on multiples of this many elements, so that they can be read as vectors.
PART_ALIGNMENT = 64
# Up to this length, saving launches counts for more than reading whole sectors.
MAX_INTERLEAVED_LENGTH = 1 << 16
# First folds that are fewer nodes apart than this come together.
NEARBY = 16


def split_reductions(graph: Graph, splits: Callable[[Node, int, int, bool], int]) -> None:
    """`splits(node, outputs, length, contiguous)` gives the number of parts."""
    nodes, graph.nodes, first_folds = graph.nodes, [], []
    for node in nodes:
        if node.op in REDUCTIONS:
            x = Value(*node.args[0])
            order = [dim for dim in x.layout.order if x.sizes[dim] != 1]
            dims = _folded_first(x, order, node.dims)
            length = hint(product(x.sizes[dim] for dim in dims))
            outputs = hint(product(x.sizes[dim] for dim in order if dim not in dims))
            parts = splits(node, outputs, length, order[-1] in dims)
            if parts > 1 or len(dims) < sum(dim in node.dims for dim in order):
                partial = _first_fold(node.op, x, dims, parts, order[-1])
                if not partial.node.in_graph and partial.node.op == node.op:  # parts of one element need no fold
                    first_folds.append(partial.node)
                graph.append(partial.node, node.source)
                node.args, node.attr = (partial,), tuple(dim for dim in node.dims if partial.sizes[dim] != 1)
        graph.nodes.append(node)
    if len(first_folds) > 1:
        _gather(graph, first_folds)


def _folded_first(x: Value, order: list[int], dims: Sequence[int]) -> list[int]:
    """Of the reduced `dims`, from the slowest on: all, unless the fastest form short runs in a long reduction.

    That is so for a group norm in channels-last. Its pixels are then folded first, whole lines at a time.
    """
    folded, run = [dim for dim in order if dim in dims], [*takewhile(dims.__contains__, reversed(order))]
    length, together = (hint(product(x.sizes[dim] for dim in own)) for own in (folded, run))
    is_interleaved = together < PART_ALIGNMENT and length > MAX_INTERLEAVED_LENGTH
    return [dim for dim in folded if dim not in run] if is_interleaved else folded


def _gather(graph: Graph, folds: list[Node]) -> None:
    """Moves each fold up to the one just before it, so that one kernel can do both, as for a norm's weight and bias."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for previous, fold in pairwise(folds):
        chain, place = [fold], positions[previous]
        between = graph.nodes[place : min(positions[fold], place + NEARBY)]
        if len(between) >= NEARBY or any(map(is_barrier, between)):
            continue
        for node in chain:
            chain += [arg.node for arg in node.args if positions[arg.node] > place and arg.node not in chain]
        if all(node.op in (*ELEMENTWISE, "full") for node in chain[1:]):
            positions.update(dict.fromkeys(chain, place))
    graph.nodes.sort(key=positions.__getitem__)


def _first_fold(op: str, x: Value, dims: list[int], parts: int, fastest: int) -> Value:
    """Keep the slowest of the reduced `dims`, and cut the next one, until there are about `parts` results."""
    while len(dims) > 1 and hint(x.sizes[dims[0]]) <= parts:
        parts //= max(hint(x.sizes[dims.pop(0)]), 1)
    if parts < 2:
        return reduce(op, x, dims)
    dim, size = dims[0], x.sizes[dims[0]]
    unit = PART_ALIGNMENT if dim == fastest else 1
    if isinstance(size, int) and dim != fastest:  # equal parts need no mask
        nearby = sorted(range(max(parts * 2 // 3, 2), parts * 3 // 2 + 1), key=lambda count: abs(count - parts))
        parts = next((count for count in nearby if size % count == 0), parts)
    part = ceil_div(size, parts * unit) * unit
    if isinstance(size, int):
        parts = hint(ceil_div(size, part))
    padding = [parts * part - size if other == dim else extent for other, extent in enumerate(x.sizes)]
    padded = concat([x, full(padding, identity(op, x.dtype), x.dtype, x.device)], dim).unflatten(dim, [parts, part])
    return reduce(op, padded, [other + (other >= dim) for other in dims]).squeeze([dim + 1])
