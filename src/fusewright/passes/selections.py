"""Work on the few elements that indices select, rather than on all. A cross-entropy needs both rewrites."""

from collections import Counter

from fusewright.ir.build import Value, elementwise, gather, make, where
from fusewright.ir.graph import Graph, Node
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import hint
from fusewright.lower.origins import fill_value, operands_of

# A gather moves ahead of this many ops at most, and only if it takes at most this share of their elements.
MAX_OVERTAKEN, MAX_SELECTED_SHARE = 8, 1 / 16


def narrow_selections(graph: Graph) -> None:
    overwritten = {node.base for node in graph.nodes}
    uses = Counter(view.node for views in (graph.returned, *(node.args for node in graph.nodes)) for view in views)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        value = None
        if node.op == "gather" and uses[node.args[0].node] == 1:
            value = _gather_first(node, overwritten)
        elif node.op == "sum" and len(node.dims) == 1:
            value = _sum_of_one(node, overwritten)
        if value is not None:
            graph.append(value.node, node.source)
            node.op, node.args, node.attr = "cast", (value,), None
        graph.nodes.append(node)


def _operands(x: Value, overwritten: set[Node | None]) -> list[Value] | None:
    return None if any(arg.node in overwritten for arg in x.node.args) else operands_of(x)


def _gather_first(node: Node, overwritten: set[Node | None]) -> Value | None:
    """`f(x)[i]` as `f(x[i])`, for a gather would need all of `f(x)` in memory."""
    source, *indices = (Value(*arg) for arg in node.args)
    if len(indices) > 1 or hint(node.layout.numel) > MAX_SELECTED_SHARE * hint(source.node.layout.numel):
        return None
    (dim,), budget = node.indexing.dims, MAX_OVERTAKEN

    def selected(x: Value) -> Value:
        """The last dimension of `x` is the indexed one."""
        nonlocal budget
        origin = x.squeeze([-1])
        if x.strides[-1] == 0:
            return origin
        if budget == 0 or _rounds_a_product(x.node) or (operands := _operands(x, overwritten)) is None:
            return gather(origin, indices, [dim._replace(stride=x.strides[-1])])
        budget -= 1
        taken = [*map(selected, operands)]
        return make(x.node.op, taken, None, x.dtype, Layout.dense(origin.sizes), x.device)

    whole = source.restride((*source.sizes, dim.size), (*source.strides, dim.stride))
    if dim.stride == 0 or _operands(whole, overwritten) is None:
        return None
    value = selected(whole)
    return value if _checks_an_index(value.node) else None


def _rounds_a_product(node: Node) -> bool:
    """Before this cast, all of the product would have to be stored in float32."""
    if node.op != "cast" or node.dtype.itemsize >= node.args[0].dtype.itemsize:
        return False
    wide = node.args[0].node
    return wide.op == "matmul" or (wide.op == "add" and any(arg.node.op == "matmul" for arg in wide.args))


def _checks_an_index(node: Node) -> bool:
    """Whether a gather is left among the new nodes, so that an index out of range still fails."""
    return not node.in_graph and (node.op == "gather" or any(_checks_an_index(arg.node) for arg in node.args))


def _before_widening(x: Value, overwritten: set[Node | None]) -> Value:
    """Back through copies, and through casts to a wider float."""
    while x.node.op == "cast" and (found := _operands(x, overwritten)):
        old, new = found[0].dtype, x.dtype
        if old != new and not (old.is_floating_point and new.is_floating_point and old.itemsize < new.itemsize):
            break
        (x,) = found
    return x


def _sum_of_one(node: Node, overwritten: set[Node | None]) -> Value | None:
    """A sum along `i` of `where(i == chosen, term, 0)` has one term or none."""
    x, dim = _before_widening(Value(*node.args[0]), overwritten), node.dims[0]
    if x.node.op != "where" or not (choice := _operands(x, overwritten)):
        return None
    condition, term, other = choice
    if condition.node.op != "eq" or not (compared := _operands(condition, overwritten)):
        return None
    position, chosen = _before_widening(compared[0], overwritten), compared[1]
    counting = tuple(int(axis == dim) for axis in range(x.ndim))
    is_iota = position.node.op == "iota" and position.layout.same_elements(Layout(x.sizes, counting))
    if not (is_iota and fill_value(other) == 0 and chosen.strides[dim] == term.strides[dim] == 0):
        return None
    chosen, term = chosen.narrow(dim, 0, 1), term.narrow(dim, 0, 1)
    # Adding zero is what turns -0.0 into 0.0 in a sum.
    return elementwise("add", where((chosen >= 0) & (chosen < x.sizes[dim]), term, 0).to(node.dtype), 0)
