"""The least memory traffic and arithmetic that a kernel or a call needs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fusewright import compat
from fusewright.fusion.groups import choosing_index
from fusewright.fusion.kernel import FOLDS, Kernel, Op
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.sizes import Expr, Size, evaluate
from fusewright.lower import schema
from fusewright.options import op_name
from fusewright.program.program import CallStep, KernelStep, Memory
from fusewright.runtime.inspect.tap import Action

Sizes = Mapping[Expr, int]
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::_addmm_activation", "aten::_scaled_mm")


class Work(NamedTuple):
    bytes_moved: int
    flops: int
    dtype: torch.dtype = torch.float32  # of the arithmetic


def counted(action: Action) -> Action:
    """Notes how many different matrices each index chooses, which only the data of a launch can tell."""
    step, distinct = action.step, {}
    for which, kernel in enumerate(step.kernels) if isinstance(step, KernelStep) and action.memories else ():
        for index in {choosing_index(kernel, load) for load in kernel.find("load")} - {None}:
            assert index is not None and action.memories and isinstance(step, KernelStep)
            op = kernel.ops[index]
            while op.kind in ("checked", "cast", "minimum", "maximum"):  # none of them makes more values
                op = kernel.ops[op.args[0]]
            if op.kind == "load" and not op.operands:
                with compat.without_modes(), compat.without_torch_function():
                    data = action.memories()[step.buffers[which][op.attr.buffer]].tensor()
                    distinct[which, index] = _loaded(kernel, op, data, action.sizes).unique().numel()
    return action._replace(memories=None, distinct=distinct)


def _loaded(kernel: Kernel, op: Op, data: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    places = torch.tensor([evaluate(op.attr.place.offset, sizes)], device=data.device)
    for extent, stride in zip(kernel.extents, op.attr.place.strides, strict=True):
        if stride != 0:
            steps = torch.arange(evaluate(extent, sizes), device=data.device) * evaluate(stride, sizes)
            places = (places[:, None] + steps).flatten()
    return data[: len(data) - len(data) % op.dtype.itemsize].view(op.dtype)[places]


def of_kernel(kernel: Kernel, memories: Sequence[Memory], sizes: Sizes, distinct: Mapping[int, int]) -> Work:
    """Each element counts once for reading and once for writing, however often it is touched.

    `distinct` says how many matrices some of the indices choose. Any other is taken to choose as many as it can.
    """
    if not kernel.outer:  # it comes from a file, which keeps its memories but not its ops
        return Work(sum(evaluate(memory.nbytes, sizes) for memory in memories), 0)
    extents = [evaluate(extent, sizes) for extent in kernel.extents]
    moved, flops, dtype = Counter[tuple[int, bool]](), 0, torch.float32
    for at, (op, axes) in enumerate(zip(kernel.ops, kernel.axes, strict=True)):
        points = math.prod(extents[axis] for axis in axes)
        if (index := choosing_index(kernel, at)) is not None and index in distinct:
            points = distinct[index] * math.prod(extents[axis] for axis in axes - kernel.axes[index])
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
    if name == "aten::_grouped_mm" and [*map(len, shapes[:2])] == [2, 3]:
        (rows, depth), (groups, _, columns) = shapes[:2]
        moved -= max(groups - rows, 0) * depth * columns * step.operands[1].dtype.itemsize
        flops = 2 * rows * depth * columns
    elif name in _PRODUCTS:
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
