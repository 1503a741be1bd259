"""A process that holds one peer's trials and runs their phases on command, and the parent's handle on it."""

import faulthandler
import os
import signal
import subprocess
import sys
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


class Worker:
    """A failure is written into the cell that it belongs to, and that cell takes no further part."""

    def __init__(self, peer: str, cells: dict[str, Cell], settings: Settings, folder: Path) -> None:
        self.peer, self.cells, self.timeout = peer, cells, settings.timeout
        self.busy_seconds = 0.0
        self.cause_of_death: str | None = None

        caches = {variable: folder / variable.lower() for variable in CACHE_VARIABLES}
        for cache in caches.values():
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        environment = os.environ | {variable: str(cache) for variable, cache in caches.items()}
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = str(settings.inductor_threads)

        self.log = folder / "log.txt"
        self.connection, theirs = Pipe()
        with theirs, self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.worker", str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that `close` also ends the compilers that it started
            )
        self.connection.send((peer, settings))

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
            self.process.send_signal(signal.SIGUSR1)  # writes its stack to the log
            time.sleep(0.2)
            self.close()
        except (EOFError, OSError):
            self.close()
            self.cause_of_death = f"died with status {self.process.returncode}"
        # The innermost frames come first in the dump of a stack.
        before, _, stack = self.output().partition("(most recent call first):\n")
        evidence = [*before.splitlines()[-(4 if stack else TAIL_LINES) :], *stack.splitlines()[:8]]
        return False, "\n".join([*evidence, f"the worker {self.cause_of_death}"])

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def close(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def serve(connection: Connection) -> None:
    peer, settings = connection.recv()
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
                if phase in ("build", "check"):
                    torch.cuda.empty_cache()  # the other workers need what the eager runs have left cached
        except Exception:
            connection.send((False, _tail(traceback.format_exc())))
        else:
            connection.send((True, reply))


if __name__ == "__main__":
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    with suppress(EOFError):
        serve(Connection(descriptor))
