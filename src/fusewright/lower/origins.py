"""Looks back from a value to the operands that it was made from, element for element."""

from collections.abc import Container

from fusewright.ir.build import Value
from fusewright.ir.graph import Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.sizes import Shape, Size, long_division, provably_le


def _digits(distance: Size, layout: Layout) -> list[Size]:
    """How far a distance in a dense layout goes along each of its dimensions."""
    digits: list[Size] = [0] * len(layout.sizes)
    for dim in layout.order:
        if layout.sizes[dim] != 1:
            digits[dim], distance = long_division(distance, layout.strides[dim])
    return digits


def path(x: View, bounds: Shape, start: Shape | None = None) -> tuple[list[Size], list[list[Size]]] | None:
    """In the indices of `x.node`, counted from `start`: where `x` begins, and one step along each of its dimensions.

    None unless all of `x` stays within `bounds` that way, as a view that merges dimensions does not.
    """
    whole = x.node.layout
    if x.dtype != x.node.dtype or not whole.is_dense:
        return None
    first = [digit - (start[dim] if start else 0) for dim, digit in enumerate(_digits(x.layout.offset, whole))]
    moves = [_digits(0 if size == 1 else stride, whole) for size, stride in zip(*x.layout[:2], strict=True)]
    for dim, bound in enumerate(bounds):
        steps = [move[dim] for move in moves]
        last = first[dim] + sum((size - 1) * step for size, step in zip(x.sizes, steps, strict=True))
        if not (all(provably_le(0, step) for step in (first[dim], *steps)) and provably_le(last + 1, bound)):
            return None
    return first, moves


def aligned(x: View, operand: View, start: Shape | None = None) -> Value | None:
    """The elements of an operand of `x.node` that lie where `x`'s do, or None if they are no view of it.

    `start` is where the operand begins within the node, if it is only a piece of it.
    """
    if (found := path(x, operand.sizes, start)) is None:
        return None
    first, moves = found

    def distance(digits: list[Size]) -> Size:
        return sum(digit * stride for digit, stride in zip(digits, operand.layout.strides, strict=True))

    return Value(*operand).restride(x.sizes, [distance(move) for move in moves], distance(first))


def operands_of(x: View) -> list[Value] | None:
    """What an elementwise node reads for each element of `x`, if those are views. `x` may merge dimensions."""
    whole, found = x.node.layout, []
    if x.node.op not in ELEMENTWISE or x.dtype != x.node.dtype or not whole.is_dense:
        return None
    for arg in x.node.args:
        if arg.layout.same_elements(whole._replace(offset=arg.layout.offset)):
            found.append(Value(*arg).restride(x.sizes, x.layout.strides, x.layout.offset))
        elif all(stride == 0 for stride in arg.layout.strides):
            found.append(Value(*arg).restride(x.sizes, [0] * len(x.sizes)))
        elif (operand := aligned(x, arg)) is not None:
            found.append(operand)
        else:
            return None
    return found


def copied_from(x: Value) -> Value | None:
    """The same values one step back, if `x` is a copy or lies within one piece of a concatenation."""
    node = x.node
    if node.op == "cast" and node.args[0].dtype == node.dtype:
        return aligned(x, node.args[0])
    if node.op == "concat":
        start: list[Size] = [0] * len(node.layout.sizes)
        for piece in node.args:
            if (found := aligned(x, piece, tuple(start))) is not None:
                return found
            start[node.dim] += piece.sizes[node.dim]
    return None


def original(x: Value, overwritten: Container[Node | None] = ()) -> Value:
    """`x` before it was copied or padded, as far back as its values are still there."""
    while (source := copied_from(x)) is not None and source.node not in overwritten:
        x = source
    return x


def fill_value(x: View) -> bool | int | float | None:
    """The number that every element of `x` provably is, but for rounding."""
    while x.node.op == "cast" and x.dtype == x.node.dtype:
        if x.dtype != x.node.args[0].dtype and not x.dtype.is_floating_point:
            return None
        x = x.node.args[0]
    number = x.node.number if x.node.op == "full" and x.dtype == x.node.dtype else None
    return number if isinstance(number, int | float) else None
