"""Under a recording, a higher-order op is the Python that defines it: `cond` is an `if`, and `while_loop` a loop.

So what its functions read from closures is seen like anything else, and a predicate is checked on each call.
Likewise a collective of `torch.distributed` is its functional form, which a program can call.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from fusewright import compat
from fusewright.compat import collectives, higher_order
from fusewright.frontend import flex

_INLINED = ("cond", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention")


def definition_of(func: Any) -> Callable[..., Any] | None:
    """What a recording runs in place of a function."""
    if isinstance(func, compat.HigherOrderOperator):
        return partial(_run_inline, func) if func.name() in _INLINED else None
    return collectives.functional_form(func) if type(func) is FunctionType else None


def _run_inline(op: Any, *args: Any, **kwargs: Any) -> Any:
    higher_order.forgive_skipped_frames()
    return (flex.DEFINITIONS.get(op.name()) or higher_order.definition(op))(*args, **kwargs)
