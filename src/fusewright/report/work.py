"""The least memory traffic and arithmetic that a kernel or a call needs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.sizes import Expr, Size, evaluate
from fusewright.lower import schema
from fusewright.options import op_name
from fusewright.program.program import CallStep, Memory

Sizes = Mapping[Expr, int]
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::_addmm_activation", "aten::_scaled_mm")


class Work(NamedTuple):
    bytes_moved: int
    flops: int
    dtype: torch.dtype = torch.float32  # of the arithmetic


def of_kernel(kernel: Kernel, memories: Sequence[Memory], sizes: Sizes) -> Work:
    """Each element counts once for reading and once for writing, however often it is touched."""
    if not kernel.outer:  # it comes from a file, which keeps its memories but not its ops
        return Work(sum(evaluate(memory.nbytes, sizes) for memory in memories), 0)
    extents = [evaluate(extent, sizes) for extent in kernel.extents]
    moved, flops, dtype = Counter[tuple[int, bool]](), 0, torch.float32
    for op, axes in zip(kernel.ops, kernel.axes, strict=True):
        points = math.prod(extents[axis] for axis in axes)
        if op.kind in ("load", "store", "accumulate"):
            moved[op.attr.buffer, op.kind == "load"] += points * op.dtype.itemsize
        elif op.kind == "attention":
            *queries, values, keys, depth = extents[bool(op.attr.paging) :]
            flops, dtype = 2 * math.prod(queries) * keys * (depth + values) // (1 + (op.attr.end is not None)), op.dtype
        elif op.kind == "matmul":
            flops, dtype = flops + 2 * math.prod(extents), kernel.ops[op.args[0]].dtype
        elif op.kind in FOLDS:
            flops += points * math.prod(extents[len(kernel.outer) :])
        elif op.kind in ELEMENTWISE and op.kind != "cast" and op.dtype.is_floating_point:
            flops += points
    total = sum(min(count, evaluate(memories[buffer].nbytes, sizes)) for (buffer, _), count in moved.items())
    return Work(total, flops, dtype)


def of_call(step: CallStep, memories: Sequence[Memory], sizes: Sizes) -> Work:
    """Arithmetic is counted for products, convolutions and attention only."""

    def known(shape: Sequence[Size]) -> list[int]:
        return [evaluate(size, sizes) for size in shape]

    results = () if step.fallback.binds else step.results.values()  # whose sizes are not known yet
    moved = sum(evaluate(memories[memory].nbytes, sizes) for memory in results)
    for _, layout, dtype in step.operands:
        distinct = (size for size, stride in zip(layout.sizes, layout.strides, strict=True) if stride != 0)
        moved += math.prod(known(list(distinct))) * dtype.itemsize
    spec, shapes = step.fallback, [known(window.layout.sizes) for window in step.operands]
    if getattr(spec.op, "namespace", "") != "aten":
        return Work(moved, 0)
    name, flops = op_name(spec.op), 0
    if name in _PRODUCTS:
        left, right = shapes[1:3] if "add" in name else shapes[:2]
        flops = 2 * math.prod(left) * right[-1]
    elif name == "aten::convolution" and (result := spec.results[0]) and result.layout:
        pixels = shapes[0] if spec.args[6] else known(result.layout.sizes)  # a transposed one spreads its input
        flops = 2 * math.prod(pixels) * math.prod(shapes[1][1:])
    elif name == "aten::convolution_backward":
        flops = 2 * math.prod(shapes[bool(spec.args[7])]) * math.prod(shapes[2][1:]) * sum(spec.args[-1][:2])
    elif name.startswith("aten::_scaled_dot_product"):
        backward = name.endswith("backward")
        q, k, v = shapes[backward : backward + 3]
        causal = schema.argument(spec.op, spec.args, spec.kwargs, "is_causal")
        flops = (5 if backward else 2) * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1]) // (1 + bool(causal))
    return Work(moved, flops, step.operands[min(1, len(shapes) - 1)].dtype) if flops else Work(moved, 0)
