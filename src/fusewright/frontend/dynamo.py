"""The `torch.compile` back end."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import FusewrightWarning, Unsupported
from fusewright.frontend import fx
from fusewright.frontend.journal import with_logbook
from fusewright.frontend.overlap import writes_overlap
from fusewright.frontend.training import compile_both_passes, needs_autograd
from fusewright.ir.sizes import evaluator
from fusewright.lower.trace import TensorRef
from fusewright.options import Options
from fusewright.runtime.background import EagerUntilReady
from fusewright.runtime.compiled import Compiled, collector_paused

Runner = Callable[..., Any]
_address = torch.Tensor.data_ptr


def backend(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Runner:
    settings = with_logbook(Options.parse(mode, options), module)
    compat.guard_on_forward_ad_level()
    if compat.forward_ad_level() >= 0:  # Dynamo's examples do not show which arguments have tangents
        _warn_uncompiled(Unsupported("it is called under forward-mode differentiation"))
        return module.forward
    compat.name_default_device(module.graph)
    if needs_autograd(module):
        return compile_both_passes(partial(_compile, options=settings, functional=True), module, inputs)
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [
        given if fx.example(node) is None else fx.example(node)
        for node, given in zip(placeholders, inputs, strict=True)
    ]
    # Dynamo's examples are as the graph leaves them, which after `t_` and the like is not as it gets them.
    if not all(map(fx.is_laid_out_like, examples, inputs)):
        _warn_uncompiled(Unsupported(fx.CHANGES_LAYOUT))
        return module.forward
    return _compile(module, examples, settings, False)


def _compile(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Options,
    functional: bool,
    released: Sequence[int] = (),
    donated: Sequence[int] = (),
) -> Runner:
    def build() -> tuple[Compiled, Runner]:
        compiled = Compiled(recording.trace, options, functional)
        return compiled, _guarded(compiled, recording, module.forward)

    try:
        with collector_paused():
            compile_body = partial(_compile, options=replace(options, logbook=None), functional=True)
            recording = fx.record(module, examples, functional, compile_body)
        recording.trace.released, recording.trace.donated = (
            {x.storage for at in positions if isinstance(x := recording.trace.inputs[at], TensorRef)}
            for positions in (released, donated)
        )
        if options.background:
            return EagerUntilReady(recording.trace, build, recording.attributes, module.forward, _warn_uncompiled)
        return build()[1]
    except Unsupported as reason:
        _warn_uncompiled(reason)
        return module.forward


def _warn_uncompiled(reason: Unsupported) -> None:
    warnings.warn(f"A graph runs uncompiled, because {reason}.", FusewrightWarning, stacklevel=1)


def _guarded(compiled: Compiled, recording: fx.FxRecording, eager: Runner) -> Runner:
    """Adds the checks that Dynamo's guards lack."""
    trace, attributes, at_offset_zero, finishers = recording
    if not (attributes or at_offset_zero or finishers or compiled.written):
        return compiled.run
    positions = [at for at, x in enumerate(trace.inputs) if isinstance(x, TensorRef)]
    refs = [x for x in trace.inputs if isinstance(x, TensorRef)]
    spans = evaluator(tuple(x.layout.span * x.dtype.itemsize for x in refs), compiled.symbols)
    written = [at in compiled.written for at in positions]

    @lru_cache(maxsize=16)
    def overlap(values: tuple[int, ...], *addresses: int) -> bool:
        placed = zip(addresses, spans(*values), written, strict=True)
        return writes_overlap((start, start + nbytes, writes) for start, nbytes, writes in placed)

    def run(*args: Any) -> Any:
        inputs = (*args, *attributes)
        if any(inputs[at].storage_offset() for at in at_offset_zero) or (
            compiled.written
            and overlap(compiled.symbol_values(*inputs), *map(_address, map(inputs.__getitem__, positions)))
        ):
            return eager(*args)
        outputs = compiled.run(*inputs)
        return [finishers[at](x) if at in finishers else x for at, x in enumerate(outputs)] if finishers else outputs

    return run
