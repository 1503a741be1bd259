"""Proves that a stage treats each token alone, so that padding the token dimension cannot reach a real result."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.fusion.kernel import Access, Kernel, Op
from fusewright.ir.graph import leaves
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, Size, divide, hint, symbols_of
from fusewright.program.program import CallStep, Memory, Stage

aten: Any = torch.ops.aten


def row_bytes(memory: Memory, tokens: Expr | None) -> int | None:
    """0 for a memory of constant size. If it is one row for each token, the row's size. Otherwise None."""
    if not symbols_of((*memory.layout.sizes, *memory.layout.strides)):
        return 0
    row = None if tokens is None else divide(memory.nbytes, tokens)
    return row if isinstance(row, int) and not symbols_of(_moving(memory.layout)) else None


def _moving(layout: Layout) -> list[Size]:
    return [stride for size, stride in zip(layout.sizes, layout.strides, strict=True) if size != 1]


def is_tokenwise(stage: Stage, memories: Sequence[Memory], tokens: Expr | None) -> bool:
    """With no `tokens`, whether all its sizes are constant."""
    rows = {memory: row_bytes(memories[memory], tokens) for step in stage.steps for memory in step.memories}
    if not stage.replayable or None in rows.values():
        return False
    kernels = []
    for step in stage.steps:
        if isinstance(step, CallStep):
            if not _call_is_tokenwise(step, rows, tokens):
                return False
        else:
            pairs = zip(step.kernels, step.buffers, strict=True)
            kernels += [(kernel, [rows[m] or 0 for m in buffers]) for kernel, buffers in pairs]
    # Floats in the padding are arbitrary, so no index may be made of them.
    casts = [(k.ops[op.args[0]].dtype, op.dtype) for k, _ in kernels for op in k.ops if op.kind == "cast"]
    truncates = any(old.is_floating_point and not new.is_floating_point for old, new in casts)
    if tokens is not None and truncates and any(kernel.find("checked") for kernel, _ in kernels):
        return False
    return all(_kernel_is_tokenwise(kernel, buffer_rows, tokens) for kernel, buffer_rows in kernels)


def _stays_in_row(layout: Layout, itemsize: int, row: int, tokens: Expr) -> bool:
    """Whether the first dimension is a whole number of steps for each token, all of which stay in its row."""
    steps = divide(layout.sizes[0], tokens)
    if not isinstance(steps, int) or symbols_of((*layout.sizes[1:], *layout.strides, layout.offset)):
        return False
    reaches = [
        hint((size - 1) * stride) for size, stride in zip((steps, *layout.sizes[1:]), layout.strides, strict=True)
    ]
    low, high = (hint(layout.offset) + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    return steps * layout.strides[0] * itemsize == row and low >= 0 and high * itemsize < row


def _kernel_is_tokenwise(kernel: Kernel, rows: Sequence[int], tokens: Expr | None) -> bool:
    sized = [op.place or () for op in kernel.ops] + [
        op.attr for op in kernel.ops if op.kind in ("size", "checked", "inside")
    ]
    if symbols_of(_numbers(sized)):
        return False
    if tokens is None or not symbols_of(kernel.extents):
        return not any(rows) and not symbols_of(kernel.extents)
    if divide(kernel.outer[0], tokens) is None or symbols_of(kernel.extents[1:]):
        return False
    for op in kernel.ops:
        if (place := op.place) is None:
            continue
        if isinstance(op.attr, Access) and (row := rows[op.attr.buffer]):
            layout = _where_made(kernel, op, Layout(kernel.extents, place.strides, place.offset))
            if op.attr.steps or not _stays_in_row(layout, op.dtype.itemsize, row, tokens):
                return False
        elif place.strides[0] != 0 or op.kind in ("store", "accumulate"):
            return False
    return True


def _where_made(kernel: Kernel, op: Op, layout: Layout) -> Layout:
    """The part of an access that its mask leaves, if that is a range of one axis, as in a concatenation."""
    if op.mask is None or kernel.ops[op.mask].kind != "inside":
        return layout
    (start, steps), bound = kernel.ops[op.mask].attr
    if steps[0] != 0 or sorted(steps) != [0] * (len(steps) - 1) + [1]:
        return layout
    axis = steps.index(1)
    first, end = max(-start, 0), min(bound - start, hint(layout.sizes[axis]))
    sizes = (*layout.sizes[:axis], max(end - first, 1), *layout.sizes[axis + 1 :])
    return Layout(sizes, layout.strides, layout.offset + first * layout.strides[axis])


def _numbers(items: Sequence[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (_numbers(item) if isinstance(item, tuple) else [item])]


def _call_is_tokenwise(step: CallStep, rows: dict[int, int | None], tokens: Expr | None) -> bool:
    spec = step.fallback
    layouts = [window.layout for window in step.operands]
    if not any(rows[memory] for memory in step.memories):
        return not symbols_of(_numbers([*layouts, *leaves((spec.args, spec.kwargs))]))
    if tokens is None or spec.op not in (aten.mm.default, aten.addmm.default):
        return False
    *others, left, right = step.operands
    constant = not any(rows[window.memory] or symbols_of(_numbers([window.layout])) for window in (*others, right))
    return constant and _stays_in_row(left.layout, left.dtype.itemsize, rows[left.memory] or 0, tokens)
