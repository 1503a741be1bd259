"""The one thread that compiles in the background, for every door."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fusewright.errors import Unsupported
from fusewright.lower.trace import TensorRef, Trace
from fusewright.runtime.compiled import Compiled

Runner = Callable[..., Any]
Result = TypeVar("Result")
# A signature that is forgotten runs eagerly once more, but compiles nothing.
MAX_SIGNATURES = 4096

_worker = ThreadPoolExecutor(1, "fusewright-background")
# A fork waits for the job in hand. The child would otherwise inherit its locks and its half-imported modules.
_working = threading.RLock()


def submit(job: Callable[[], Result]) -> Future[Result]:
    """Jobs run one at a time. In the child of a fork, one that had not begun never ends, and must be submitted anew."""

    def run() -> Result:
        with _working:
            return job()

    return _worker.submit(run)


def _after_fork_in_child() -> None:
    global _worker, _working
    _worker, _working = ThreadPoolExecutor(1, "fusewright-background"), threading.RLock()


os.register_at_fork(
    before=lambda: _working.acquire(), after_in_parent=lambda: _working.release(), after_in_child=_after_fork_in_child
)


class EagerUntilReady:
    """Runs a trace's function eagerly at sizes and alignments whose program is not ready, and gets it ready."""

    def __init__(
        self,
        trace: Trace,
        build: Callable[[], tuple[Compiled, Runner]],
        attributes: Sequence[Any],
        eager: Runner,
        refuse: Callable[[Unsupported], None],
    ) -> None:
        """The trace's inputs are the function's arguments, and then the `attributes`."""
        self._build, self._attributes, self._eager, self._refuse = build, attributes, eager, refuse
        inputs = enumerate(trace.inputs)
        self._moving = [at for at, x in inputs if isinstance(x, TensorRef) and x.storage not in trace.static]
        self._ready: tuple[Compiled, Runner] | None = None
        self._prepared: dict[tuple[int, ...], None] = {}
        self._work: tuple[int, Future[None]] | None = None  # with the process that it runs in
        self._is_refused = False

    def __call__(self, *args: Any) -> Any:
        inputs, work = (*args, *self._attributes), self._work
        if work and (work[0] != os.getpid() or work[1].done()):
            self._work = None
            if work[0] == os.getpid():
                work[1].result()
        if self._ready and self._signature(self._ready[0], inputs) in self._prepared:
            return self._ready[1](*args)
        if self._work is None and not self._is_refused:
            self._work = os.getpid(), submit(lambda: self._prepare(inputs))
        return self._eager(*args)

    def _signature(self, compiled: Compiled, inputs: tuple[Any, ...]) -> tuple[int, ...]:
        misaligned = (at for at in self._moving if inputs[at].data_ptr() % compiled.alignment)
        return (*compiled.symbol_values(*inputs), *misaligned)

    def _prepare(self, inputs: tuple[Any, ...]) -> None:
        try:
            compiled, _ = ready = self._ready or self._build()
            compiled.prepare(*inputs)
        except Unsupported as reason:
            self._is_refused = True
            self._refuse(reason)
            return
        self._ready = ready
        if len(self._prepared) >= MAX_SIGNATURES:
            del self._prepared[next(iter(self._prepared))]
        self._prepared[self._signature(compiled, inputs)] = None
