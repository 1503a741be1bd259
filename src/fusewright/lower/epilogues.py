"""Looks ahead in a trace for the elementwise calls that a product's kernel could take in."""

from collections.abc import Iterator

import torch

from fusewright.ir.graph import leaves
from fusewright.lower.registry import aten
from fusewright.lower.trace import Call, Formula, TensorRef, Trace

# An activation or a residual comes within this many calls.
REACH = 16
# A residual, a scale or a cast costs as little in the norm or the softmax that usually comes next.
_ARITHMETIC = {getattr(aten, name + suffix) for name in ("add", "sub", "mul", "div") for suffix in ("", "_")}
_FREE = {*_ARITHMETIC, aten.clone, aten._to_copy}


def has_activation(trace: Trace, position: int) -> bool:
    return any(call.op.overloadpacket not in _FREE for call in epilogue(trace, position))


def epilogue(trace: Trace, position: int) -> Iterator[Call]:
    """The calls that use the result of the one at `position` element for element, up to the first that does not."""
    first = trace.calls[position].results[0]
    made = {first.storage}
    for call in trace.calls[position + 1 : position + 1 + REACH]:
        operands = list(leaves((call.args, call.kwargs)))
        if not (own := [x for x in operands if type(x) is TensorRef and x.storage in made]):
            continue
        elementwise = torch.Tag.pointwise in call.op.tags or call.op.overloadpacket is aten._to_copy
        whole = all(type(x) is TensorRef and x.layout.numel == first.layout.numel for x in (*own, *call.results))
        if not (elementwise and whole) or any(type(x) is Formula for x in operands):
            return
        made.update(result.storage for result in call.results)
        yield call
