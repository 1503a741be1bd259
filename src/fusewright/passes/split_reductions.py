"""A long reduction with few results cannot fill a device. It becomes two: many partial results, then the rest."""

from bisect import bisect_right
from collections.abc import Callable

from fusewright.ir.build import Value, concat, full, reduce
from fusewright.ir.graph import Graph, Node
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS, identity
from fusewright.ir.sizes import ceil_div, hint, product
from fusewright.passes.collectives import is_barrier

# Parts of the fastest dimension start on multiples of this many elements, so that they can be read as vectors.
PART_ALIGNMENT = 64
# How many nodes to look through for a reduction.
MAX_SEARCH = 64
# First stages that are this many nodes apart come together, so that they can read a common operand once.
NEARBY = 16


def split_reductions(graph: Graph, splits: Callable[[Node, int, int, bool], int]) -> None:
    """`splits(node, outputs, length, contiguous)` gives the number of parts."""
    nodes, graph.nodes, first_stages = graph.nodes, [], []
    for node in nodes:
        if node.op in REDUCTIONS:
            x = Value(*node.args[0])
            order = [dim for dim in x.layout.order if x.sizes[dim] != 1]
            length = hint(product(x.sizes[dim] for dim in node.attr))
            parts = splits(node, hint(node.layout.numel), length, order[-1] in node.attr)
            if parts > 1:
                partial = _first_stage(node.op, x, [dim for dim in order if dim in node.attr], parts, order[-1])
                first_stages.append(graph.append(partial.node, node.source))
                node.args, node.attr = (partial,), tuple(dim for dim in node.attr if partial.sizes[dim] != 1)
        graph.nodes.append(node)
    if first_stages:
        _hoist(graph, first_stages)


def _hoist(graph: Graph, folds: list[Node]) -> None:
    """A fold of what is stored for a call, as a bias's gradient is, moves before the call and does the storing."""
    readers, positions = graph.readers(), {node: position for position, node in enumerate(graph.nodes)}
    barriers = [position for node, position in positions.items() if is_barrier(node)]
    for previous, fold in zip([None, *folds], folds, strict=False):
        chain = [fold]
        while (source := chain[-1].args[0].node).op == "cast" and len(readers[source]) == 1:
            chain.append(source)
        is_stored = source.op in (*ELEMENTWISE, "concat") and any(reader.op == "call" for reader in readers[source])
        if is_stored and not _follows_fold(source):
            place = positions[source]
        elif previous and positions[source] < positions[previous] > positions[fold] - NEARBY:
            place = positions[previous]
        else:
            continue
        if bisect_right(barriers, place) == bisect_right(barriers, positions[fold]):
            positions.update({node: min(place, positions[node]) for node in chain})
    graph.nodes.sort(key=positions.__getitem__)


def _follows_fold(node: Node) -> bool:
    """Such a node is better stored by the kernel that holds its row."""
    pending = [node]
    for found in pending:
        if found.op in REDUCTIONS or len(pending) > MAX_SEARCH:
            return True
        if found.op in ELEMENTWISE or found.op == "concat":
            pending += [arg.node for arg in found.args if arg.node not in pending and arg.node.op != "full"]
    return False


def _first_stage(op: str, x: Value, dims: list[int], parts: int, fastest: int) -> Value:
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
