"""Type promotion, and Python numbers as operands."""

from typing import Any, TypeAlias

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Number, Value, full, rounded
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import Expr
from fusewright.lower.registry import HostScalar, RuntimeNumber

Operand: TypeAlias = Value | Number

_CPU = torch.device("cpu")
# Among operands of one kind (bool, integer, float), only those of the highest rank decide the dtype.
_NUMBER, _ZERO_DIM, _DIMENSIONED = range(3)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _rank_and_dtype(x: Operand) -> tuple[int, torch.dtype]:
    if isinstance(x, RuntimeNumber):
        return _NUMBER, torch.get_default_dtype() if x.dtype.is_floating_point else x.dtype
    if isinstance(x, Value):
        return _DIMENSIONED if x.ndim else _ZERO_DIM, x.dtype
    if isinstance(x, float):
        return _NUMBER, torch.get_default_dtype()
    return _NUMBER, torch.bool if isinstance(x, bool) else torch.int64


def result_type(*operands: Operand) -> torch.dtype:
    """`torch.result_type` for any number of operands."""
    by_rank: dict[int, torch.dtype] = {}
    for rank, dtype in map(_rank_and_dtype, operands):
        known = by_rank.get(rank, dtype)
        by_rank[rank] = dtype if known == dtype else torch.promote_types(known, dtype)
    return max((by_rank[rank] for rank in sorted(by_rank, reverse=True)), key=_kind)


def float_type(*operands: Operand) -> torch.dtype:
    """The result type of an op that turns integers into floats."""
    dtype = result_type(*operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def device_of(*operands: Operand) -> torch.device:
    return next((x.device for x in operands if isinstance(x, Value)), _CPU)


def on_cpu(*operands: Operand) -> bool:
    return device_of(*operands).type == "cpu"


def cast(x: Operand, dtype: torch.dtype, device: torch.device) -> Value:
    return x.to(dtype) if isinstance(x, Value) else full((), x, dtype, device)


def like(x: Value, operand: Operand) -> Value:
    """`operand` in the dtype of `x`."""
    return cast(operand, x.dtype, x.device)


def promote(*operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
    dtype, device = dtype or result_type(*operands), device_of(*operands)
    return [cast(x, dtype, device) for x in operands]


def promote_to_compute_type(*operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
    return [x.to_compute_type() for x in promote(*operands, dtype=dtype)]


def is_host_scalar(x: Operand) -> bool:
    """Whether a CUDA kernel gets `x` as an argument rather than from memory."""
    return not isinstance(x, Value) or isinstance(x, HostScalar | RuntimeNumber)


def promote_unrounded(dtype: torch.dtype, *operands: tuple[Operand, bool]) -> list[Value]:
    """Operands for one primitive whose result is rounded to `dtype`. Those paired with True skip that rounding.

    If it would change none of them, all stay in `dtype`: the primitive widens them anyway, and this saves the casts.
    """
    plain = [x for x, _ in operands]
    wide, device = compute_type(dtype), device_of(*plain)
    if wide == dtype or all(_holds(dtype, x) for x, unrounded in operands if unrounded):
        return promote(*plain, dtype=dtype)
    return [cast(x, wide if unrounded else dtype, device).to(wide) for x, unrounded in operands]


def _holds(dtype: torch.dtype, x: Operand) -> bool:
    if isinstance(x, Value):
        return x.dtype in (dtype, torch.bool)
    return not isinstance(x, Expr) and rounded(x, dtype) == x


def constant(x: Any) -> int | float:
    """A number that decides which primitives an op becomes."""
    if not isinstance(x, int | float):
        raise Unsupported("a parameter is known only at run time")
    return x
