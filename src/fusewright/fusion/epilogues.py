"""Whether a product, or the elementwise work after it, may join a segment and so make that its epilogue."""

from fusewright.fusion.costs import Cost
from fusewright.fusion.indexing import Point, axes_in
from fusewright.fusion.segment import Place
from fusewright.ir.graph import Node
from fusewright.ir.sizes import hint
from fusewright.lower.origins import aligned

# A tile's epilogue is quick only on runs of this many elements.
VECTOR = 8


def why_no_epilogue(node: Node, cost: Cost, place: Place) -> str | None:
    home = place.segment
    if not home.has_product:
        is_open = not (home.folded or home.sealed or home.accumulates) and home.attention_dims is None
    elif home.isolated or cost.after_isolated:
        is_open = home.awaited_partner in cost.reads
        is_open = is_open and (node.op != "matmul" or _move_alike(home.products[0].point, place.point))
    else:
        is_open = True
    if not is_open or place.prologue or place.mask or axes_in(place.point) != set(home.outer):
        return "it comes from a product, and what reads it cannot be that product's epilogue"
    if cost.after_isolated and home.outer and hint(home.outer[-1].extent) % VECTOR and not place.runs_along(node):
        return "it comes from a product, and what reads it would turn it one element at a time"
    if node.op == "matmul" and _skips_in_memory(node, place.point):
        return "what reads it takes every other column, and those lie side by side in its operand"
    return None


def are_partners(node: Node, cost: Cost, a: Place, b: Place) -> bool:
    """Whether these are the two halves of a product that planning has made its own partner."""
    if a.segment is not b.segment or a.segment.has_product or not any(x.partner is x for x in cost.reads):
        return False
    return node.op != "matmul" or _move_alike(a.point, b.point)


def _move_alike(a: Point, b: Point) -> bool:
    """Whether two points of a `matmul` have the same rows, and columns that stay the same distance apart."""
    (*rows, columns, _), (*other_rows, other_columns, _) = ([index.current() for index in point] for point in (a, b))
    return rows == other_rows and columns.terms == other_columns.terms


def _skips_in_memory(product: Node, point: Point) -> bool:
    """Whether computing a product at `point` steps over elements of an operand along its contiguous dimension."""
    for operand in product.args:
        source = aligned(operand, operand.node.args[0]) if operand.node.op == "gather" else operand
        for index, size, stride in zip(point, *(operand if source is None else source).layout[:2], strict=True):
            if stride == 1 and size != 1 and index.terms and all(scale != 1 for _, scale in index.terms):
                return True
    return False
