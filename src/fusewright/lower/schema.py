"""What an op's schema and tags say about it."""

from functools import cache
from typing import Any

import torch

from fusewright import compat
from fusewright.ir.graph import Fallback, Promise, View

aten: Any = torch.ops.aten
# Views whose schemas do not say so.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten._reshape_alias}
# Ops that update running statistics, at these positions, although their schemas do not say so.
_UNDECLARED_WRITES = dict.fromkeys((aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm), (3, 4))
_HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}


@cache
def changes_layout_only(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _UNDECLARED_VIEWS


@cache
def _written_parameters(op: Any) -> tuple[tuple[int, str], ...]:
    if changes_layout_only(op):
        return ()
    parameters = enumerate(compat.schema(op).arguments)
    return tuple((position, p.name) for position, p in parameters if p.alias_info and p.alias_info.is_write)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that it writes to. One may be a list, or None."""
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_parameters(op)]
    if op.overloadpacket in _UNDECLARED_WRITES and args[5]:
        written += [args[at] for at in _UNDECLARED_WRITES[op.overloadpacket]]
    return written


@cache
def is_effectful(op: Any) -> bool:
    """Whether a call matters beyond its results and its writes: random ops, collectives, asserts, prints."""
    returns_nothing = not compat.schema(op).returns and not (op.namespace == "aten" and _written_parameters(op))
    return returns_nothing or torch.Tag.nondeterministic_seeded in op.tags or op.namespace not in ("aten", "prims")


@cache
def out_parameters(op: Any) -> tuple[str, ...]:
    return tuple(parameter.name for parameter in compat.schema(op).arguments if parameter.is_out)


@cache
def functional_form(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor` and `add.out`. An op that has no such form is its own."""
    if op.namespace != "aten" or not _written_parameters(op):
        return op

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in compat.schema(overload).arguments if not p.is_out]

    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((o for o in overloads if not _written_parameters(o) and inputs(o) == inputs(op)), op)


def argument(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """The value of a parameter in a call, or None if the op has no such parameter."""
    for position, parameter in enumerate(compat.schema(op).arguments):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default_value)
    return None


def is_replayable(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call's launches do all its work, and do so again when repeated. Anything may go on in a custom op."""
    # Linear algebra reads status codes back, but a triangular system has none.
    if op.namespace != "aten" or ("linalg" in op.name() and op.overloadpacket is not aten.linalg_solve_triangular):
        return False
    if op.overloadpacket is aten._grouped_mm:  # on most cards and in most dtypes it reads its offsets back
        return False
    if torch.Tag.nondeterministic_seeded in op.tags:
        return bool(argument(op, args, kwargs, "dropout_p") == 0)
    return not _HOST_TAGS.intersection(op.tags)


def library_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], like: View) -> Fallback:
    """A call with no effects, of which only the first result is used. That result is laid out `like` this view."""
    first = Promise(like.layout, like.dtype, like.node.device, exact=False)
    results = (first, *[None] * (len(compat.schema(op).returns) - 1))
    return Fallback(op, args, kwargs, results, "the vendor's library is faster", effectful=False)
