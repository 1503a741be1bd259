"""Whether two recordings say the same."""

from functools import cache
from typing import Any

import torch

from fusewright.frontend.jit.naming import Recording
from fusewright.frontend.jit.obstacle import Obstacle, Remedy
from fusewright.frontend.jit.recording import Outcome
from fusewright.ir.graph import leaves, map_leaves
from fusewright.lower.trace import TensorRef, Trace


def is_current(recording: Recording) -> bool:
    """Whether what the run read beyond the reach of the function's own watches is as it was."""
    return recording.beyond is None or recording.beyond[0].refresh()[0].state is recording.beyond[1]


def circumstances(recording: Recording) -> tuple[Any, ...]:
    """What may rightly differ between the recordings of one signature: aliasing, and the values that were read."""
    return recording.conditions, [probe.read.outcome for probe in recording.probes]


def disagreement(old: Recording, new: Recording) -> Obstacle | None:
    cause = "it gave two different recordings for one signature"
    for a, b in zip(old.trace.calls, new.trace.calls, strict=False):
        if not _same(a[:4], b[:4]):
            return Obstacle(f"{cause}, from {b.op} on", Remedy.UNSTABLE, b.source)
    is_same = (
        len(old.trace.calls) == len(new.trace.calls)
        and _same(_interface(old), _interface(new))
        and old.result.tokens == new.result.tokens
        and all(a.tensor() is b.tensor() for a, b in zip(old.hidden, new.hidden, strict=True))
        and all(_same_elements(value, new.trace.constants[key]) for key, value in old.trace.constants.items())
    )
    return None if is_same else Obstacle(cause, Remedy.UNSTABLE)


def audit_failure(recording: Recording, names: dict[str, Any], outcome: Outcome) -> Obstacle | None:
    """How a run differs from the recording whose program would have served it. `names` has the symbols' values."""
    if outcome.recording is None or outcome.recording.doubt:
        return outcome.recording.doubt if outcome.recording else outcome.obstacle
    if recording.generality is None:
        return disagreement(recording, outcome.recording)
    conditions, log = recording.generality.conditions, recording.generality.log
    entry = log.first_difference(outcome.call_log, lambda number: conditions.value_of(number, names))
    return entry and Obstacle(f"they part at {entry.name}", Remedy.UNSTABLE, entry.source)


def outline(trace: Trace, with_numbers: bool) -> int:
    """A hash of the ops and their lines, which traces for other shapes share. The numbers are those of arithmetic."""
    steps: list[Any] = [(call.op, call.source) for call in trace.calls]
    if with_numbers:
        steps += [repr(constant.tolist()) for constant in trace.constants.values()]
        for call in trace.calls:
            kinds = (int, float) if _is_pointwise(call.op) else float
            steps += [repr(leaf) for leaf in leaves((call.args, call.kwargs)) if isinstance(leaf, kinds)]
    return hash(tuple(steps))


@cache
def _is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def _interface(recording: Recording) -> tuple[Any, ...]:
    trace, result = recording.trace, recording.result
    reads = [(probe.read.position, probe.read.call[:4]) for probe in recording.probes]
    hidden, constants = len(recording.hidden), list(trace.constants)
    return trace.inputs, trace.outputs, constants, recording.names, hidden, reads, result.lines, result.expression


def _same(a: Any, b: Any) -> bool:
    return a == b or map_leaves(_canonical, a) == map_leaves(_canonical, b)


def _canonical(leaf: Any) -> Any:
    """Without the strides of dimensions of size 1, and with NaN equal to itself."""
    if type(leaf) is TensorRef:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(*leaf.layout[:2], strict=True))
        return leaf._replace(layout=leaf.layout._replace(strides=strides))
    return repr(leaf) if isinstance(leaf, float | complex) else leaf


def _same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
