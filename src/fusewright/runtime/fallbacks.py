"""The slow paths around a fallback call: unusual operands, and results that are not quite as promised."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright import compat
from fusewright.devices import Plugin
from fusewright.errors import LayoutError
from fusewright.ir.graph import leaves
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, evaluate, provably_le
from fusewright.options import Options, op_name
from fusewright.program.program import CallStep

# Our own ops. Each entry makes a function for calls that all have one signature, which skips the dispatcher.
DIRECT_CALLS: dict[Any, Callable[[], Callable[..., Any]]] = {}


def retyped(
    tensor: torch.Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    conj: bool,
    neg: bool,
) -> torch.Tensor:
    """Like `compat.reinterpret`, with a dtype and lazy bits of its own."""
    start = tensor.storage_offset() * tensor.itemsize // dtype.itemsize + offset
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    return compat.with_lazy_bits(
        view.set_(tensor.untyped_storage(), start if all(sizes) else 0, sizes, strides), conj, neg
    )


def conform(
    step: CallStep,
    options: Options,
    position: int,
    result: Any,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    plugin: Plugin,
) -> torch.Tensor:
    """A result as the kernels after it assume it is, or a LayoutError."""
    promise, name = step.fallback.results[position], op_name(step.fallback.op)
    assert promise is not None

    def mismatch(what: str, got: Any, promised: Any, advice: str = "") -> LayoutError:
        return LayoutError(
            f"{name} returned {what} {got}, but its fake kernel promised {promised} ({step.source}).\n"
            f"Correct the fake kernel{advice}."
        )

    if not isinstance(result, torch.Tensor):
        raise mismatch("a result of type", type(result).__name__, "a tensor")
    if result.shape != sizes:
        raise mismatch("sizes", tuple(result.shape), sizes)
    if result.dtype != promise.dtype:
        raise mismatch("dtype", result.dtype, promise.dtype)
    if result.device != promise.device:
        raise mismatch("a tensor on", result.device, promise.device)
    if result.is_conj() != promise.conj:  # the memory must hold what the promised bit implies
        result = compat.with_lazy_bits(result.detach(), True, False).resolve_conj()
    strided = Layout(sizes, strides).same_elements(Layout(sizes, result.stride()))
    excess = result.data_ptr() % plugin.alignment
    if result.numel() == 0 or (strided and not excess):
        return compat.reinterpret(result, sizes, strides, 0)
    if promise.exact and name not in (*options.skip_layout_checks, *map(op_name, plugin.skip_layout_checks)):
        advice = f', or pass options={{"skip_layout_checks": ["{name}"]}}'
        if not strided:
            raise mismatch("strides", result.stride(), strides, advice)
        promised = f"{plugin.alignment}-byte alignment"
        raise mismatch("a tensor with an alignment offset of", f"{excess} bytes", promised, advice)
    return _copied(result, strides)


def restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    same = Layout(tuple(tensor.shape), strides).same_elements(Layout(tuple(tensor.shape), tensor.stride()))
    return tensor if same or not tensor.numel() else _copied(tensor.detach(), strides)


def _copied(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if any(new == 0 != old and size > 1 for size, old, new in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        raise LayoutError(
            f"A tensor with strides {tensor.stride()} was promised as one that repeats elements, {strides}."
        )
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    once = tuple(slice(1 if stride == 0 else None) for stride in strides)
    copy[once] = tensor[once]
    return copy


def bind_results(
    step: CallStep, options: Options, known: Mapping[Expr, int], operand: Any, returned: Any, plugin: Plugin
) -> tuple[Any, ...]:
    """The used results of a call with data-dependent sizes, and then the values of the symbols that it binds."""
    results, values = list(leaves(returned)), dict(known)
    for promise, result in zip(step.fallback.results, results, strict=True):
        if promise and promise.layout:
            start = result.storage_offset()
            if promise.aliased:
                start += evaluate(step.operands[0].layout.offset, known) - operand.storage_offset()
            described = (*promise.layout.sizes, *promise.layout.strides, promise.layout.offset)
            pairs = list(zip(described, (*result.shape, *result.stride(), start), strict=False))
        else:
            pairs = [(promise.number, result)] if promise and promise.number is not None else []
        for size, actual in pairs:
            # A check that a number is not negative made its symbol so, and was then dropped as proved.
            if size in step.fallback.binds and values.setdefault(size, int(actual)) < 0 and provably_le(0, size):
                raise RuntimeError(f"A number read from a tensor is {actual}, but may not be negative ({step.source}).")
    tensors = []
    for position in step.results:
        layout: Layout = step.fallback.results[position].layout  # type: ignore[union-attr,assignment]
        sizes, strides = (tuple(evaluate(size, values) for size in part) for part in layout[:2])
        tensors.append(conform(step, options, position, results[position], sizes, strides, plugin))
    return (*tensors, *(values[symbol] for symbol in step.fallback.binds))
