"""The `foreach` ops of optimizers, as one ordinary op for each tensor. Fusion then joins each tensor's ops."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from fusewright import compat

aten: Any = torch.ops.aten


def _norm(x: torch.Tensor, order: Any = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    return aten.linalg_vector_norm(x, order, dtype=dtype)


def _with_value(op: Any, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, value: Any = 1) -> torch.Tensor:
    return op(x, a, b, value=value)


def _fma(a: Any, b: Any, c: Any) -> torch.Tensor:
    return torch.addcmul(c, a, b) if isinstance(b, torch.Tensor) else torch.add(c, a, alpha=b)


_SCALED = ("addcmul", "addcmul_", "addcdiv", "addcdiv_")
_IRREGULAR: dict[str, Callable[..., Any]] = {
    "norm": _norm,
    "maximum": aten.clamp_min,
    "maximum_": aten.clamp_min_,
    "minimum": aten.clamp_max,
    "minimum_": aten.clamp_max_,
    **{name: partial(_with_value, getattr(aten, name)) for name in _SCALED},
}


def _for_each(single: Callable[..., Any], returns: bool, *args: Any, **kwargs: Any) -> list[Any] | None:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    results = [single(*row, **kwargs) for row in zip(*columns, strict=True)]
    return results if returns else None


@cache
def unrolled(op: Any) -> Callable[..., Any] | None:
    """A definition of `op` by ordinary ops, if it is one that optimizers use and that would be a fallback."""
    if op.name() == "prims::fma":  # Dynamo's spelling of `addcmul_`
        return _fma
    packet, _, overload = op.name().partition(".")
    name = packet.removeprefix("aten::_foreach_")
    # The factors of `addcmul.Tensor` are a tensor's elements, which the host must read.
    if name == packet or overload.endswith("out") or (name in _SCALED and overload == "Tensor"):
        return None
    single = _IRREGULAR.get(name) or getattr(aten, name, None)
    return single and partial(_for_each, single, bool(compat.schema(op).returns))
