"""The `torch.compile` back end."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import FusewrightWarning, Unsupported
from fusewright.frontend import fx
from fusewright.ir.graph import leaves
from fusewright.ir.sizes import evaluator
from fusewright.lower.trace import TensorRef
from fusewright.options import Options
from fusewright.runtime.compiled import Compiled

Runner = Callable[..., Any]
_address = torch.Tensor.data_ptr


def backend(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Runner:
    settings = Options.parse(mode, options)
    if _needs_autograd(module):
        return compat.through_aot_autograd(
            lambda graph, examples: _compile(graph, examples, settings, True), module, inputs
        )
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


def _needs_autograd(module: torch.fx.GraphModule) -> bool:
    """Whether gradients flow, or there are tensor subclasses, which AOTAutograd takes apart."""
    returned = set(module.graph.output_node().all_input_nodes)
    for node in module.graph.nodes:
        for value in leaves(fx.example(node)):
            if isinstance(value, torch.Tensor):
                tracked = value.requires_grad and node.op != "placeholder" and (node in returned or value.grad_fn)
                if tracked or compat.is_subclass(value):
                    return True
    return False


def _compile(module: torch.fx.GraphModule, examples: Sequence[Any], options: Options, functional: bool) -> Runner:
    def runner(compiled: Compiled) -> Runner:
        return _guarded(compiled, recording, module.forward)

    try:
        recording = fx.record(module, examples, functional)
        if options.background:
            return _Background(
                lambda: Compiled(recording.trace, options, functional), runner, recording, module.forward
            )
        return runner(Compiled(recording.trace, options, functional))
    except Unsupported as reason:
        _warn_uncompiled(reason)
        return module.forward


def _warn_uncompiled(reason: Unsupported) -> None:
    warnings.warn(f"A graph runs uncompiled, because {reason}.", FusewrightWarning, stacklevel=1)


def _guarded(compiled: Compiled, recording: fx.Recording, eager: Runner) -> Runner:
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
        end = written_end = 0
        for start, nbytes, writes in sorted(zip(addresses, spans(*values), written, strict=True)):
            if nbytes and start < (end if writes else written_end):
                return True
            end, written_end = max(end, start + nbytes), max(written_end, (start + nbytes) * writes)
        return False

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


class _Background:
    """Runs the graph eagerly at sizes whose program is not ready, and meanwhile gets it ready."""

    def __init__(
        self,
        build: Callable[[], Compiled],
        runner: Callable[[Compiled], Runner],
        recording: fx.Recording,
        eager: Runner,
    ) -> None:
        self._build, self._runner, self._attributes, self._eager = build, runner, recording.attributes, eager
        self._ready: tuple[Compiled, Runner] | None = None
        self._prepared: dict[tuple[int, ...], None] = {}
        self._work: tuple[int, Future[None]] | None = None  # with the process that it runs in

    def __call__(self, *args: Any) -> Any:
        inputs, work = (*args, *self._attributes), self._work
        if work and (work[1].done() or work[0] != os.getpid()):
            self._work = None
            if work[1].done():
                work[1].result()
        if self._ready and self._ready[0].symbol_values(*inputs) in self._prepared:
            return self._ready[1](*args)
        if self._work is None:
            self._work = (os.getpid(), future := Future[None]())
            threading.Thread(target=self._prepare, args=(inputs, future), name="fusewright-background").start()
        return self._eager(*args)

    def _prepare(self, inputs: tuple[Any, ...], future: Future[None]) -> None:
        try:
            compiled = self._ready[0] if self._ready else self._build()
            compiled.prepare(*inputs)
            self._ready = self._ready or (compiled, self._runner(compiled))
            self._prepared[compiled.symbol_values(*inputs)] = None
        except Unsupported as reason:
            _warn_uncompiled(reason)  # the work stays pending, so every call is eager
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)
