"""Workers build and compile side by side. Then, with all of them idle, they are timed one at a time, in turns."""

import fnmatch
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.report import Report
from benchmarks.spec import OURS, PEERS, Row, Settings, Suite, Workload
from benchmarks.worker import Worker

Group = Sequence[Workload]

# What a worker costs before it holds any tensor: a CUDA context, and on the host PyTorch with its compile pool.
CONTEXT_GIGABYTES = 0.7
HOST_GIGABYTES = 3.0
USABLE_SHARE = 0.9
# A check holds several fp32 copies of a result for a moment, which all the workers together have no room for.
CHECKS_AT_ONCE = 6

# Signs in a worker's output that it did not run the way its name says.
WARNING = re.compile(r"\w+Warning: .*|skipping cudagraphs.*|hit config\.recompile_limit.*")
HARMLESS = re.compile(r"(Deprecation|Future)Warning|Profiler clears events|TensorFloat32")


def select(suite: Suite, patterns: Sequence[str]) -> list[Workload]:
    """The workloads whose names contain one of the patterns, or the default ones if there is no pattern."""
    names = [workload.name for workload in suite.workloads]
    chosen = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, "*" if pattern == "all" else f"*{pattern}*")
        if not matches:
            raise SystemExit(f"No workload matches {pattern!r}. The workloads are: {', '.join(names)}.")
        chosen.update(matches)
    return [each for each in suite.workloads if (each.name in chosen if patterns else each.default)]


def plan_waves(groups: Sequence[Group], peers: int, gpu_gigabytes: float, most_workers: int) -> list[list[Group]]:
    """Split groups into waves whose workers fit the machine together. A group's peers are always in one wave."""
    waves: list[list[Group]] = []
    used = math.inf
    for group in groups:
        needed = peers * (CONTEXT_GIGABYTES + sum(workload.gigabytes for workload in group))
        if used + needed > gpu_gigabytes or (len(waves[-1]) + 1) * peers > most_workers:
            waves.append([])
            used = 0
        waves[-1].append(group)
        used += needed
    return waves


def _each(workers: Sequence[Worker], phases: Sequence[str], at_once: int) -> None:
    pool = ThreadPoolExecutor(at_once)
    try:
        list(pool.map(lambda worker: worker.run(phases), workers))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a compile


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.suite = settings.load_suite()
        self.workloads = select(self.suite, settings.only)
        self.peers = [peer for peer in PEERS if peer in (settings.peers or self.suite.peers)]
        self.report = Report(settings, self.suite, self.peers)

    def run(self) -> Report:
        with tempfile.TemporaryDirectory(prefix="benchmarks-", ignore_cleanup_errors=True) as scratch:
            caches = Path(self.settings.cache_dir or scratch).resolve()
            for wave in self._waves():
                self._run_wave(wave, caches)
        return self.report

    def _waves(self) -> list[list[Group]]:
        size = 1
        if self.suite.share_workers and not self.settings.isolate:
            size = math.ceil(len(self.workloads) / max(1, self.settings.jobs // len(self.peers)))
        groups = [self.workloads[start : start + size] for start in range(0, len(self.workloads), size)]
        if not self.settings.cuda:
            return [[group] for group in groups]
        gpu = torch.cuda.get_device_properties(0).total_memory / 1e9
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
        return plan_waves(groups, len(self.peers), USABLE_SHARE * gpu, int(USABLE_SHARE * host / HOST_GIGABYTES))

    @contextmanager
    def _started(
        self, wave: Sequence[Group], peers: Sequence[str], rows: dict[str, Row], caches: Path
    ) -> Iterator[list[Worker]]:
        """Workers with their trials built. No compile starts until then, so that none is timed beside an import."""
        with ExitStack() as stack:
            workers = []
            for peer in peers:
                for group in wave:
                    cells = {workload.name: rows[workload.name][peer] for workload in group}
                    workers.append(Worker(peer, cells, self.settings, caches / peer / group[0].name))
                    stack.callback(workers[-1].close)
            _each(workers, ["build"], len(workers))
            self.report.progress(f"{len(workers)} workers have built their workloads")
            yield workers

    def _run_wave(self, wave: Sequence[Group], caches: Path) -> None:
        settings, report = self.settings, self.report
        if any(workload.is_large for group in wave for workload in group):
            settings = replace(settings, jobs=1)
        shown = {metric.key for metric in self.suite.metrics}
        rows = {workload.name: {peer: {} for peer in self.peers} for group in wave for workload in group}
        report.rows.update(rows)

        # The slowest compiles go first, which shortens the wait for the last one.
        with self._started(wave, sorted(self.peers, key=lambda peer: peer != "max-autotune"), rows, caches) as workers:
            _each(workers, ["first_call", "warm_up"], settings.jobs)
            report.progress("compiled")
            if "bandwidth_share" in shown and report.copy_bandwidth is None:
                report.copy_bandwidth = measure.copy_bandwidth(settings)
            timed = [worker for worker in workers if worker.peer not in self.suite.untimed]
            for name in rows:
                self._time(name, [worker for worker in timed if name in worker.cells])
                report.row_timed(name)

            _each(timed, ["observe"], settings.jobs)
            # A profile slows every later launch of its process, so it comes after all the timing.
            profiled = [worker for worker in workers if settings.profile and worker.peer in OURS]
            _each(profiled, ["profile"], 1)
            if "launches" in shown and settings.cuda:
                _each([worker for worker in timed if worker not in profiled], ["profile"], settings.jobs)
            _each(workers, ["check"], min(settings.jobs, CHECKS_AT_ONCE))
            for worker in workers:
                found = [line for line in WARNING.findall(worker.output()) if not HARMLESS.search(line)]
                report.warn(f"{worker.peer} on {', '.join(worker.cells)}", found)
        report.progress("checked")

        if settings.warm:
            self._measure_warm_starts(wave, rows, caches)

    def _time(self, name: str, workers: Sequence[Worker]) -> None:
        spent = dict.fromkeys(workers, 0.0)
        for index in range(self.suite.rounds):
            # Each round starts with another peer, so that none always inherits the same neighbour's heat and caches.
            first = index % max(len(workers), 1)
            for worker in [*workers[first:], *workers[:first]]:
                if index >= 3 and spent[worker] > self.suite.enough_seconds:
                    continue
                start = time.monotonic()
                sample = worker.ask(name, "sample", index)
                spent[worker] += time.monotonic() - start
                if sample is not None:
                    worker.cells[name].setdefault("samples", []).append(sample)
        for cell in (worker.cells[name] for worker in workers):
            if "samples" in cell and "failed" not in cell:
                cell["time"] = self.suite.combine(cell["samples"])

    def _measure_warm_starts(self, wave: Sequence[Group], rows: dict[str, Row], caches: Path) -> None:
        """New processes, on the cache folders that the first ones filled."""
        peers = [peer for peer in self.peers if peer != "eager"]
        if not peers:
            return
        # A cell that has failed would only fail again, perhaps after another whole timeout.
        again = {
            name: {peer: {"failed": row[peer]["failed"]} if "failed" in row[peer] else {} for peer in peers}
            for name, row in rows.items()
        }
        with self._started(wave, peers, again, caches) as workers:
            _each(workers, ["first_call"], self.settings.jobs)
            _each(workers, ["check"], min(self.settings.jobs, CHECKS_AT_ONCE))
        for name, row in again.items():
            for peer, cell in row.items():
                for key, value in cell.items():
                    if key in ("failed", "wrong"):
                        rows[name][peer].setdefault(key, f"with a warm cache, {value}")
                    else:
                        rows[name][peer][f"warm_{key}"] = value
        self.report.progress("measured warm starts")
