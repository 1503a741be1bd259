"""The functional forms of `torch.distributed`'s collectives. The ops behind the usual ones take objects of C++."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_functional: Any = torch.ops._c10d_functional
# The op that wraps a collective's result in a tensor subclass, which waits for it on first use.
DEFERS_WAIT = "_c10d_functional::_wrap_tensor_autograd"
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX")


def functional_form(func: Any) -> Callable[..., Any] | None:
    """It takes the same arguments, and returns NotImplemented where it cannot stand in, as for `async_op=True`."""
    return _FORMS.get(func.__name__) if func.__module__ == "torch.distributed.distributed_c10d" else None


def wait(tensor: torch.Tensor) -> torch.Tensor:
    return _functional.wait_tensor(tensor)


def _group(group: Any, async_op: bool) -> Any:
    group = group or dist.group.WORLD
    return group if isinstance(group, dist.ProcessGroup) and not async_op else None


def _reduction(op: Any) -> str | None:
    return next((name.lower() for name in _REDUCTIONS if op == getattr(dist.ReduceOp, name)), None)


def _all_reduce(tensor: torch.Tensor, op: Any, group: Any = None, async_op: bool = False) -> Any:
    if not (group := _group(group, async_op)) or not (reduction := _reduction(op)):
        return NotImplemented
    tensor.copy_(wait(_functional.all_reduce(tensor, reduction, group.group_name)))
    return None


def _all_gather_into_tensor(output: torch.Tensor, part: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
    if not (group := _group(group, async_op)):
        return NotImplemented
    whole = _functional.all_gather_into_tensor(part, group.size(), group.group_name)
    output.copy_(wait(whole).view(output.shape))
    return None


_FORMS: dict[str, Callable[..., Any]] = {"all_reduce": _all_reduce, "all_gather_into_tensor": _all_gather_into_tensor}
