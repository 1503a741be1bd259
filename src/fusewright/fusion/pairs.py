"""Elements that lie in pairs, as those of complex numbers and of interleaved RoPE do.

Vectors along an axis of two would be nearly empty. They run along the pairs instead, and each lane takes a whole pair.
"""

from dataclasses import replace

import torch

from fusewright.fusion.kernel import Affine, Kernel, Op

_TRUE, _FALSE = (Op("number", torch.bool, (), repr(truth)) for truth in (True, False))


def pair_of(kernel: Kernel, op: Op, axis: int) -> tuple[Op, Op] | None:
    """If `op` takes every other element along the axis and another access takes the rest: both, the earlier first."""
    if op.kind == "accumulate" or op.attr.place.strides[axis] != 2:
        return None

    def all_but_offset(x: Op) -> tuple[object, ...]:
        (buffer, (_, strides), steps, _), follows = x.attr, kernel.buffers[x.attr.buffer].follows
        return x.kind, x.args[x.kind == "store" :], x.mask, buffer if follows is None else follows, strides, steps

    alike = [x for x in kernel.ops if x.kind == op.kind and all_but_offset(x) == all_but_offset(op)]

    def neighbours(x: Op) -> list[Op]:
        return [other for other in alike if other.attr.place.offset - x.attr.place.offset in (1, -1)]

    if len(found := neighbours(op)) != 1 or neighbours(found[0]) != [op]:
        return None  # it is alone, or one of three in a row
    return (op, found[0]) if found[0].attr.place.offset - op.attr.place.offset == 1 else (found[0], op)


def by_whole_pairs(kernel: Kernel) -> Kernel:
    """If a kernel stores pairs along its last axis: the same without that axis, in which a point does both sides."""
    stores = [kernel.ops[position] for position in kernel.stores]
    is_paired = all(op.kind == "store" and op.attr.place.strides[-2:] == (2, 1) for op in stores)
    if kernel.inner or kernel.outer[-1] != 2 or not is_paired:
        return kernel
    ops: list[Op] = []
    sides: tuple[list[int], list[int]] = [], []  # where each of the kernel's ops now is
    for old in kernel.ops:
        for side, positions in enumerate(sides):
            op = _simplified(_on_side(_renumbered(old, positions), side), ops)
            if op not in ops:
                ops.append(op)
            positions.append(ops.index(op))
    whole = replace(kernel, outer=kernel.outer[:-1], ops=tuple(ops))
    needed = {old: new for new, old in enumerate(whole.needed(whole.stores))}
    return replace(whole, ops=tuple(_renumbered(ops[old], needed) for old in needed))


def _renumbered(op: Op, positions: list[int] | dict[int, int]) -> Op:
    mask = None if op.mask is None else positions[op.mask]
    return op._replace(args=tuple(positions[arg] for arg in op.args), mask=mask)


def _on_side(op: Op, side: int) -> Op:
    if (place := op.place) is None:
        return op
    return op.at(Affine(place.offset + side * place.strides[-1], place.strides[:-1]))


def _simplified(op: Op, ops: list[Op]) -> Op:
    """Once the side is known, so is the piece that a `stack` chooses."""
    if op.kind == "inside":
        (offset, strides), bound = op.attr
        if isinstance(offset, int) and isinstance(bound, int) and all(stride == 0 for stride in strides):
            return _TRUE if 0 <= offset < bound else _FALSE
    if op.kind == "where" and ops[op.args[0]] in (_TRUE, _FALSE):
        return ops[op.args[1 if ops[op.args[0]] == _TRUE else 2]]
    return op._replace(mask=None) if op.mask is not None and ops[op.mask] == _TRUE else op
