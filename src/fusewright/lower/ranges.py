"""Eager raises for some numbers that their dtype cannot hold, such as `torch.full((2,), 300, dtype=torch.int8)`.

A call with such a number is left to PyTorch, which then does whatever it does in eager.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import Expr, Size
from fusewright.lower import schema
from fusewright.lower.registry import aten
from fusewright.lower.trace import Call, Formula, tensor_refs

# Whether one size is at most another, in every call that the graph is for.
AtMost = Callable[[Size, Size], bool]

# These parameters are operands, which wrap around or become infinite.
_OPERANDS = ("self", "other", "start", "end", "step")
# These become elements of the result. All other numbers are factors, and may be held in the compute type.
_ELEMENTS = ("value", "fill_value", "s")
_BOUNDS = ("min", "max", "min_val", "max_val")
_VALUE_IS_A_FACTOR = (aten.addcmul, aten.addcdiv)


@cache
def _scalar_parameters(op: Any) -> tuple[str, ...]:
    scalars = (each for each in compat.schema(op).arguments if str(each.type) in ("number", "Optional[number]"))
    return tuple(each.name for each in scalars if each.name not in _OPERANDS)


def _numbers(call: Call) -> Iterator[tuple[Any, torch.dtype, bool]]:
    """Each number, the dtype that must hold it, and whether it is more than a factor."""
    result = tensor_refs(call.results)[0]
    for name in _scalar_parameters(call.op) if result.dtype not in (torch.bool, torch.float64) else ():
        is_element = name in _ELEMENTS and schema.functional_form(call.op).overloadpacket not in _VALUE_IS_A_FACTOR
        dtype = result.dtype if is_element or result.device.type == "cpu" else compute_type(result.dtype)
        yield schema.argument(call.op, call.args, call.kwargs, name), dtype, is_element or name in _BOUNDS


def require_in_range(call: Call, at_most: AtMost) -> None:
    for number, dtype, _ in _numbers(call):
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        if isinstance(number, Expr):
            holds_any = limits.max >= torch.iinfo(torch.int64).max
            fits = holds_any or (at_most(int(limits.min), number) and at_most(number, int(limits.max)))
        elif isinstance(number, int | float):
            fits = limits.min <= number <= limits.max or (dtype.is_floating_point and not math.isfinite(number))
        else:
            continue
        if not fits:
            raise Unsupported(f"{number} may be outside the range of {dtype}")


def floats_to_check(call: Call) -> list[tuple[Formula, torch.dtype]]:
    """The elements and bounds that are known only at run time."""
    return [(number, dtype) for number, dtype, is_kept in _numbers(call) if is_kept and type(number) is Formula]
