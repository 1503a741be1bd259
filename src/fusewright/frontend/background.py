"""`background=True` at the `torch.compile` door."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fusewright.errors import Unsupported
from fusewright.frontend import fx
from fusewright.lower.trace import TensorRef
from fusewright.runtime.compiled import Compiled

Runner = Callable[..., Any]
# A signature that is forgotten runs eagerly once more, but compiles nothing.
MAX_SIGNATURES = 4096


class Background:
    """Runs the graph eagerly at sizes and alignments whose program is not ready, and meanwhile gets it ready."""

    def __init__(
        self,
        build: Callable[[], Compiled],
        runner: Callable[[Compiled], Runner],
        recording: fx.Recording,
        eager: Runner,
        refuse: Callable[[Unsupported], None],
    ) -> None:
        self._build, self._runner, self._eager, self._refuse = build, runner, eager, refuse
        self._attributes, trace = recording.attributes, recording.trace
        self._moving = [
            at for at, x in enumerate(trace.inputs) if isinstance(x, TensorRef) and x.storage not in trace.static
        ]
        self._ready: tuple[Compiled, Runner] | None = None
        self._prepared: dict[tuple[int, ...], None] = {}
        self._work: tuple[int, Future[None]] | None = None  # with the process that it runs in

    def __call__(self, *args: Any) -> Any:
        inputs, work = (*args, *self._attributes), self._work
        if work and (work[1].done() or work[0] != os.getpid()):
            self._work = None
            if work[1].done():
                work[1].result()
        if self._ready and self._signature(self._ready[0], inputs) in self._prepared:
            return self._ready[1](*args)
        if self._work is None:
            self._work = (os.getpid(), future := Future[None]())
            threading.Thread(target=self._prepare, args=(inputs, future), name="fusewright-background").start()
        return self._eager(*args)

    def _signature(self, compiled: Compiled, inputs: tuple[Any, ...]) -> tuple[int, ...]:
        return (
            *compiled.symbol_values(*inputs),
            *(at for at in self._moving if inputs[at].data_ptr() % compiled.alignment),
        )

    def _prepare(self, inputs: tuple[Any, ...], future: Future[None]) -> None:
        try:
            compiled = self._ready[0] if self._ready else self._build()
            compiled.prepare(*inputs)
            self._ready = self._ready or (compiled, self._runner(compiled))
            if len(self._prepared) >= MAX_SIGNATURES:
                del self._prepared[next(iter(self._prepared))]
            self._prepared[self._signature(compiled, inputs)] = None
        except Unsupported as reason:
            self._refuse(reason)  # the work stays pending, so every call is eager
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)
