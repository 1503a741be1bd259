"""A process that holds one peer's trials and runs their phases on command, and the parent's handle on it."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from benchmarks.spec import Cell, Settings
from benchmarks.trial import Trial

# Every place where a compiler leaves something for the next process. Inductor keeps precompiled headers under TMPDIR.
CACHE_VARIABLES = ("FUSEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")
TAIL_LINES = 30


def _tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-TAIL_LINES:])


def _forkserver(settings: Settings) -> Any:
    """Workers are forks of one process that has imported the libraries, but has neither compiled nor used CUDA."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(settings.inductor_threads)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check would start CUDA, which a fork cannot inherit
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", *settings.load_suite().preload])
    return context


class Worker:
    """A failure is written into the cell that it belongs to, and that cell takes no further part."""

    def __init__(self, peer: str, cells: dict[str, Cell], settings: Settings, folder: Path) -> None:
        self.peer, self.cells, self.timeout = peer, cells, settings.timeout
        self.busy_seconds = 0.0
        self.cause_of_death: str | None = None

        caches = {variable: folder / variable.lower() for variable in CACHE_VARIABLES}
        for cache in caches.values():
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.log = folder / "log.txt"
        self.log.touch()
        self.connection, theirs = Pipe()
        with theirs:
            self.process = _forkserver(settings).Process(target=_start, args=(theirs, peer, settings, caches, self.log))
            self.process.start()

    def ask(self, workload: str, phase: str, *arguments: Any) -> Any:
        """Run one phase of one trial. Returns None if the trial has failed, now or earlier."""
        cell = self.cells[workload]
        if "failed" in cell:
            return None
        start = time.monotonic()
        succeeded, reply = self._exchange((workload, phase, arguments))
        self.busy_seconds += time.monotonic() - start
        if succeeded:
            return reply
        cell["failed"] = f"in {phase}: {reply}"
        return None

    def run(self, phases: Sequence[str]) -> None:
        for workload, cell in self.cells.items():
            for phase in phases:
                cell.update(self.ask(workload, phase) or {})

    def _exchange(self, request: tuple[Any, ...]) -> tuple[bool, Any]:
        if self.cause_of_death:
            return False, f"the worker {self.cause_of_death} on another workload (--isolate gives each its own)"
        try:
            self.connection.send(request)
            if self.connection.poll(max(self.timeout - self.busy_seconds, 0)):
                return self.connection.recv()
            self.cause_of_death = f"ran past the timeout of {self.timeout:g} s"
            os.kill(self.process.pid, signal.SIGUSR1)  # writes its stack to the log
            time.sleep(0.2)
            self.close()
        except (EOFError, OSError):
            self.close()
            self.cause_of_death = f"died with status {self.process.exitcode}"
        # The innermost frames come first in the dump of a stack.
        before, _, stack = self.output().partition("(most recent call first):\n")
        evidence = [*before.splitlines()[-(4 if stack else TAIL_LINES) :], *stack.splitlines()[:8]]
        return False, "\n".join([*evidence, f"the worker {self.cause_of_death}"])

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def close(self) -> None:
        if self.process.exitcode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()


def serve(connection: Connection, peer: str, settings: Settings) -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # the reference must be true fp32
    if settings.threads:
        torch.set_num_threads(settings.threads)
    workloads = {workload.name: workload for workload in settings.load_suite().workloads}
    trials: dict[str, Trial] = {}

    while True:
        name, phase, arguments = connection.recv()
        try:
            if phase == "build":
                torch.manual_seed(0)
                trials[name], reply = workloads[name].build(peer, settings), None
            else:
                reply = getattr(trials[name], phase)(*arguments)
            if settings.cuda:
                torch.cuda.synchronize()  # a fault belongs to the phase that caused it
                if phase in ("build", "check") or workloads[name].is_large:
                    torch.cuda.empty_cache()  # the other workers need what the eager runs have left cached
        except Exception:
            connection.send((False, _tail(traceback.format_exc())))
        else:
            connection.send((True, reply))


def _start(connection: Connection, peer: str, settings: Settings, caches: dict[str, Path], log: Path) -> None:
    os.setsid()  # so that `close` also ends the compilers that it starts
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ.update({variable: str(folder) for variable, folder in caches.items()})
    tempfile.tempdir = None
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    with suppress(EOFError):
        serve(connection, peer, settings)
