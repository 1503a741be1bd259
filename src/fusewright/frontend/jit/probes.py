"""Checks, ahead of a compiled call, that the values which Python read while recording are the same again.

A probe computes the operands of one read from the inputs, with no visible effect, and repeats the read. Tensors of
data-dependent size that the read makes become inputs of the later probes and of the main trace.
"""

from collections.abc import Sequence

import torch

from fusewright import compat
from fusewright.frontend.jit.observer import ValueRead, outcome_of
from fusewright.frontend.jit.obstacle import Refused, Remedy
from fusewright.ir.graph import leaves, map_leaves
from fusewright.ir.sizes import Expr
from fusewright.lower.schema import argument, is_effectful, written_arguments
from fusewright.lower.trace import Call, Formula, TensorRef, Trace, tensor_refs

# Each probe costs a program and, on a GPU, a wait for the device. Each read costs a pass over the trace.
MAX_PROBES = 32
MAX_READS = 256
# Probes repeat work of the main trace. Beyond this many times its calls, eager is the better choice.
MAX_PROBE_WORK = 3
FREE_PROBE_CALLS = 256


class Probe:
    def __init__(self, read: ValueRead, whole: Trace) -> None:
        self.read = read
        self.trace = _slice(read, whole)
        self.made = tensor_refs(read.call.results)
        if any(isinstance(x, Expr | Formula) for x in leaves((read.call.args, read.call.kwargs))):
            raise Refused(f"it passes a size to {read.call.op}", Remedy.VALUE, read.call.source)

    def check(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """Repeat the read on the outputs of `trace`. Returns the tensors that it made, or None on a mismatch."""
        call, given = self.read.call, iter(operands)
        args, kwargs = map_leaves(lambda x: next(given) if type(x) is TensorRef else x, (call.args, call.kwargs))
        with compat.without_autocast(), compat.without_autograd():
            result = call.op(*args, **kwargs)
        if outcome_of(result) != self.read.outcome:
            return None
        return [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]


def plan_probes(reads: Sequence[ValueRead], trace: Trace) -> list[Probe]:
    """One probe for each read that can vary. The tensors that they make are added to the inputs of `trace`."""
    probes, allowance = [], FREE_PROBE_CALLS + MAX_PROBE_WORK * len(trace.calls)
    for number, read in enumerate(reads):
        probe = Probe(read, trace)
        if probe.trace.inputs or probe.made:  # else the value follows from constants and sizes
            probes.append(probe)
            trace.inputs += probe.made
            allowance -= len(probe.trace.calls)
        if len(probes) > MAX_PROBES or number > MAX_READS or allowance < 0:
            cause = f"it reads {len(reads)} values of tensors, and checking them would take longer than the call"
            raise Refused(cause, Remedy.VALUE, read.call.source)
    return probes


def _slice(read: ValueRead, whole: Trace) -> Trace:
    """The calls that the operands of a read depend on."""
    operands = tensor_refs((read.call.args, read.call.kwargs))
    needed = {ref.storage for ref in operands}
    inputs = {ref.storage for ref in tensor_refs(whole.inputs)}
    calls = []
    # A custom op that only makes tensors is not repeated by the main trace, which takes them as inputs.
    if isinstance(read.call.op, compat.OpOverload) and not tensor_refs(read.call.results):
        _check_repeatable(read.call, read)
    for call in reversed(whole.calls[: read.position]):
        written = {ref.storage for ref in tensor_refs(written_arguments(call.op, call.args, call.kwargs))}
        if needed.isdisjoint(written) and needed.isdisjoint(ref.storage for ref in tensor_refs(call.results)):
            continue
        if written & inputs:
            cause = "it reads a value that depends on its own write to a tensor, which cannot be checked in time"
            raise Refused(cause, Remedy.VALUE, read.call.source)
        _check_repeatable(call, read)
        calls.append(call)
        needed.update(ref.storage for ref in tensor_refs((call.args, call.kwargs)))
    return Trace(
        inputs=[x for x in whole.inputs if not isinstance(x, TensorRef) or x.storage in needed],
        calls=calls[::-1],
        outputs=list(operands),
        constants={storage: value for storage, value in whole.constants.items() if storage in needed},
        static=whole.static & needed,
        misaligned=whole.misaligned,
    )


def _check_repeatable(call: Call, read: ValueRead) -> None:
    if is_effectful(call.op) and argument(call.op, call.args, call.kwargs, "dropout_p") != 0:
        cause = f"it reads a value that depends on {call.op}, which cannot be run ahead of time to check it"
        raise Refused(cause, Remedy.VALUE, read.call.source)
