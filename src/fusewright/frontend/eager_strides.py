"""Finds where fake tensors lay a result out otherwise than eager does.

Strides decide what `as_strided` reads, whether `reshape` and `contiguous` copy, and in which order random numbers fill
a tensor. Fake tensors get them right for contiguous operands, and for the others they often guess. An elementwise op
follows one rule, which is repeated here. Any other op is run once for real, on zeros, to see what eager does.
"""

import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.compat import dispatch
from fusewright.ir.graph import leaves
from fusewright.ir.layout import Layout
from fusewright.lower import schema

aten: Any = torch.ops.aten
# Tagged as pointwise, but eager does not hand their operands to one TensorIterator in the schema's order.
_IRREGULAR = {aten.masked_fill, aten.rsub, aten.ldexp, aten.lerp, aten.isclose, aten.mvlgamma}
# The fakes of these are right, and running them would slow the start of most models.
_TRUSTED = {
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm, aten.convolution, aten.convolution_backward),
    *(aten.clone, aten._to_copy, aten.copy, aten.embedding, aten.sum, aten.mean, aten.amax, aten.native_layer_norm),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_empty_strided),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
}
# Integers beside floats are indices, pivots or offsets, which a kernel may trust. Zeros are safe for these ops.
_ZERO_IS_AN_INDEX = {
    *(aten.index, aten._unsafe_index, aten.index_select, aten.gather, aten.take, aten.cat, aten.stack, aten.ldexp),
    *(aten.index_put, aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce, aten.put),
    *(aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.max_unpool2d, aten.max_unpool3d),
    *(aten.nll_loss2d_forward, aten.rsub),
}


class _Zeros(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def run_on_fakes(op: Any, args: Any, kwargs: Any) -> Any:
    """The result of a call, with eager's strides. Call this in a dispatch mode."""
    if op is aten._grouped_mm.default and (args[0].ndim, args[1].ndim) == (2, 3) and args[0].dtype == args[1].dtype:
        rows, columns = args[0].shape[0], args[1].shape[2]
        # Its fake kernel takes only bfloat16. Eager pads the rows of the result to 16 bytes.
        if isinstance(columns, int) and columns * args[0].itemsize % 16 == 0:
            return args[0].new_empty((rows, columns))
    return with_eager_strides(op, args, kwargs, op(*args, **kwargs))


def with_eager_strides(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """The result of a call on fake tensors, in which each tensor has eager's order of dimensions in memory.

    Call this in a dispatch mode. A tensor that it replaces is a copy, made by ops that the modes below see.
    """
    results = list(result) if isinstance(result, list | tuple) else [result]
    if not _makes_new_tensors(op) or not any(isinstance(x, torch.Tensor) and x.ndim > 1 for x in results):
        return result
    try:
        orders = _orders(op, args, kwargs, results)
        corrected = [in_order(x, order) for x, order in zip(results, orders, strict=False)]
    except _DependsOnData:
        return result
    if all(new is old for new, old in zip(corrected, results, strict=False)):
        return result
    return type(result)(corrected) if isinstance(result, list | tuple) else corrected[0]


def memory_order(x: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from the slowest in memory to the fastest, as they are at the sizes of the first call."""
    try:
        return Layout(_hints(x.shape), _hints(x.stride())).order
    except _DependsOnData:
        return tuple(range(x.ndim))


class _DependsOnData(Exception):
    """A size has no value while the program is traced."""


@cache
def _makes_new_tensors(op: Any) -> bool:
    if not isinstance(op, compat.OpOverload) or op.namespace != "aten" or op.overloadpacket in _TRUSTED:
        return False
    return not (schema.changes_layout_only(op) or any(each.alias_info for each in compat.schema(op).returns))


def in_order(x: Any, order: Sequence[int] | None) -> Any:
    """`x` if its dimensions lie in memory in this order, from the slowest to the fastest. Else such a copy of it."""
    if order is None or not isinstance(x, torch.Tensor) or x.layout != torch.strided or len(order) != x.ndim:
        return x
    sizes, strides = _hints(x.shape), _hints(x.stride())
    steps = [strides[dim] for dim in order if sizes[dim] > 1]
    if 0 in sizes or (steps == sorted(steps, reverse=True) and 0 not in steps):
        return x
    copy = aten.clone.default(aten.permute.default(x, order), memory_format=torch.contiguous_format)
    return aten.permute.default(copy, [order.index(dim) for dim in range(x.ndim)])


def _orders(op: Any, args: Any, kwargs: Any, results: list[Any]) -> Sequence[Sequence[int] | None]:
    """For each result, its dimensions from the slowest to the fastest. Empty if there is no reason for doubt."""
    operands = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if any(x.layout != torch.strided or x.is_nested or dispatch.is_wrapper(x) for x in operands):
        return ()
    is_contiguous = all(_hints(x.stride()) == Layout.dense(_hints(x.shape)).strides for x in operands)
    if is_contiguous and op is not aten._fft_r2c.default:  # PyTorch 2.11 gets that one wrong even so
        return ()
    packet = op.overloadpacket
    if packet is aten.floor_divide or (torch.Tag.pointwise in op.tags and packet not in _IRREGULAR):
        strides = [_broadcast_strides(x, results[0].ndim) for x in operands]
        return [_iterator_order(_hints(results[0].shape), strides)] * len(results)
    if "attention" in op.name() or not _takes_zeros(packet, operands):  # attention is trusted, under all its names
        return ()
    return _observed_orders(op, _described(args), _described(tuple(kwargs.items())))


def _takes_zeros(packet: Any, operands: list[torch.Tensor]) -> bool:
    """Whether the op is safe to run on zeros. On a GPU, a kernel that rejects its data makes every later call fail."""
    if packet is aten.multinomial or any(0 in _hints(x.shape) for x in operands):
        return False
    kinds = {x.is_floating_point() or x.is_complex() for x in operands if x.dtype != torch.bool}
    return len(kinds) < 2 or packet in _ZERO_IS_AN_INDEX


def _described(tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return tuple(map(_described, tree))
    if isinstance(tree, torch.Tensor):
        return _Zeros(_hints(tree.shape), _hints(tree.stride()), tree.dtype, tree.device)
    return _hint(tree)


def _real(tree: Any) -> Any:
    if isinstance(tree, _Zeros):
        memory = torch.zeros(Layout(tree.sizes, tree.strides).span, dtype=tree.dtype, device=tree.device)  # type: ignore[arg-type]
        return memory.as_strided(tree.sizes, tree.strides)
    return [*map(_real, tree)] if isinstance(tree, tuple) else tree


@lru_cache(maxsize=1024)
def _observed_orders(op: Any, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> Sequence[Sequence[int] | None]:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if is_random and not any(each.name == "generator" and each.kwarg_only for each in compat.schema(op).arguments):
        return ()  # it would draw from the user's generator
    with compat.without_modes(), compat.without_torch_function(), dispatch.without_python_dispatcher():
        try:
            operands, keywords = _real(args), dict(_real(kwargs))
            if is_random:
                keywords["generator"] = torch.Generator(next(x.device for x in operands if isinstance(x, torch.Tensor)))
            with warnings.catch_warnings(action="ignore"):
                result = op(*operands, **keywords)
        # A matrix may be singular, or the machine may lack the device. The fake's strides then stay.
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return ()
        results = result if isinstance(result, list | tuple) else [result]
        return [memory_order(x) if isinstance(x, torch.Tensor) and x.layout == torch.strided else None for x in results]


def _hint(number: Any) -> Any:
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    if not number.node.has_hint():
        raise _DependsOnData
    return number.node.pytype(number.node.hint)


def _hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(_hint, sizes))


def _broadcast_strides(x: torch.Tensor, rank: int) -> list[int]:
    own = [0 if size == 1 else stride for size, stride in zip(_hints(x.shape), _hints(x.stride()), strict=True)]
    return [0] * (rank - x.ndim) + own


def _iterator_order(sizes: Sequence[int], strides: list[list[int]]) -> list[int]:
    """TensorIterator sorts dimensions by insertion. Of the operands that move along both of two, the first decides."""

    def compare(a: int, b: int) -> int:
        for steps in strides:
            if steps[a] and steps[b] and (steps[a] != steps[b] or sizes[a] > sizes[b]):
                return -1 if steps[a] < steps[b] else 1
        return 0

    fastest_first = list(reversed(range(len(sizes))))
    for start in range(1, len(sizes)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(fastest_first[other], fastest_first[moving])
            if verdict < 0:
                break
            if verdict > 0:
                fastest_first[other], fastest_first[moving] = fastest_first[moving], fastest_first[other]
                moving = other
    return fastest_first[::-1]
