"""The results of a run, as tables and as JSON."""

import dataclasses
import json
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.spec import OURS, Cell, Metric, Row, Settings, Suite

PROFILE_LINES = 16
NAME_WIDTH = 72
# The JSON has all of a failure's text. A terminal gets its end, and only once if several cells share the cause.
FAILURE_LINES = 12


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def short_name(kernel: str) -> str:
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", kernel)[:NAME_WIDTH]


def is_sound(cell: Cell) -> bool:
    return "failed" not in cell and "wrong" not in cell


def ran_eagerly(cell: Cell) -> bool:
    counters = cell.get("call_counters")
    return bool(counters) and not counters["kernel_launches"] and not counters["fallback_calls"]


def advantage(row: Row, peer: str, metric: Metric) -> float | None:
    """The best rival's value over ours, so that more than 1 is a win. A wrong result of ours wins nothing."""
    rivals = [row[rival][metric.key] for rival in metric.rivals if metric.key in row.get(rival, {})]
    ours = row[peer].get(metric.key, 0)
    if peer not in OURS or not is_sound(row[peer]) or not rivals or min(*rivals, ours) <= 0:
        return None
    return min(rivals) / ours


class Report:
    def __init__(self, settings: Settings, suite: Suite, peers: Sequence[str]) -> None:
        self.settings, self.suite, self.peers = settings, suite, peers
        self.rows: dict[str, Row] = {}
        self.warnings: dict[str, list[str]] = {}
        self.copy_bandwidth: float | None = None
        self.interrupted = False
        self.start, self.started = time.monotonic(), datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")

    @property
    def passed(self) -> bool:
        return not self.interrupted and all(is_sound(cell) for row in self.rows.values() for cell in row.values())

    def warn(self, source: str, lines: Sequence[str]) -> None:
        if lines:
            self.warnings[source] = list(dict.fromkeys(lines))

    def row_timed(self, name: str) -> None:
        self._derive()
        texts = {peer: self._text(self.rows[name], peer, self.suite.metrics[0]) for peer in self.peers}
        self.progress(f"{name}: " + ", ".join(f"{peer} {text}" for peer, text in texts.items() if text))

    def progress(self, message: str) -> None:
        """Also saves what there is, so that a run that is cut short still leaves its results."""
        print(f"[{time.monotonic() - self.start:3.0f} s] {message}", file=sys.stderr, flush=True)
        if self.settings.json:
            self._save(Path(self.settings.json))

    def _derive(self) -> None:
        for row in self.rows.values():
            dynamo = row.get("dynamo", {}).get("first_call_s")
            for peer, cell in row.items():
                if "first_call_s" in cell and peer == "jit":
                    cell["compile_s"] = cell["first_call_s"]
                elif "first_call_s" in cell and dynamo and peer not in ("eager", "dynamo"):
                    cell["compile_s"] = cell["first_call_s"] - dynamo
                    cell["over_dynamo"] = 100 * cell["compile_s"] / dynamo
                if self.copy_bandwidth and "bytes" in cell and "time" in cell:
                    cell["bandwidth_share"] = 100 * cell["bytes"] / (cell["time"] / 1e6) / self.copy_bandwidth
                if self.settings.cuda and "profile" in cell:
                    cell["launches"] = sum(count for _, count, _ in cell["profile"])
                elif not self.settings.cuda and cell.get("call_counters"):
                    cell["launches"] = cell["call_counters"]["kernel_launches"]
        self.suite.derive(self.rows)

    def _advantages(self, peer: str, metric: Metric) -> dict[str, float]:
        return {name: ratio for name, row in self.rows.items() if (ratio := advantage(row, peer, metric))}

    def _machine(self) -> dict[str, str]:
        versions = {name: metadata.version(name) for name in ("torch", "transformers")}
        if self.settings.cuda:
            return {"device": torch.cuda.get_device_name(), **versions}
        return {"device": f"{platform.machine()} CPU", "threads": str(torch.get_num_threads()), **versions}

    def _save(self, path: Path) -> None:
        self._derive()
        ratios = {
            metric.key: {
                peer: {"rows": found, "geometric_mean": statistics.geometric_mean(found.values())}
                for peer in self.peers
                if (found := self._advantages(peer, metric))
            }
            for metric in self.suite.metrics
            if metric.rivals
        }
        document = {
            "started": self.started,
            "settings": dataclasses.asdict(self.settings),
            "machine": self._machine(),
            "copy_bandwidth": self.copy_bandwidth,
            "metrics": {metric.key: metric.title for metric in self.suite.metrics},
            "rows": self.rows,
            "best_rival_over_ours": ratios,
            "warnings": self.warnings,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(path.name + ".part")
        unfinished.write_text(json.dumps(document, indent=1) + "\n")
        os.replace(unfinished, path)

    def _text(self, row: Row, peer: str, metric: Metric) -> str:
        cell = row[peer]
        words = [number(cell[metric.key])] if metric.key in cell else []
        if ratio := advantage(row, peer, metric):
            words.append(f"({ratio:.2f}x)")
        if metric is self.suite.metrics[0]:
            words += [flag.upper() for flag in ("failed", "wrong") if flag in cell]
            words += ["NOT COMPILED"] if ran_eagerly(cell) else []
        return " ".join(words)

    def _table(self, metric: Metric) -> str:
        peers = [peer for peer in self.peers if any(self._text(row, peer, metric) for row in self.rows.values())]
        if not peers:
            return ""
        lines = [[name, *(self._text(row, peer, metric) for peer in peers)] for name, row in self.rows.items()]
        ratios = [self._advantages(peer, metric).values() for peer in peers]
        if len(self.rows) > 1 and any(ratios):
            lines.append(["geometric mean", *(self._mean(found) for found in ratios)])
        alignment = ["left", *["right"] * len(peers)]
        return metric.title + "\n" + tabulate(lines, ["", *peers], disable_numparse=True, colalign=alignment)

    def _mean(self, ratios: Sequence[float]) -> str:
        if not ratios:
            return ""
        missing = f" of {len(ratios)} rows" if len(ratios) < len(self.rows) else ""
        return f"({statistics.geometric_mean(ratios):.2f}x{missing})"

    def _profile(self, name: str, peer: str) -> str:
        kernels = self.rows[name][peer]["profile"]
        lines = [(short_name(kernel), count, micros) for kernel, count, micros in kernels[:PROFILE_LINES]]
        for label, part in (("others", kernels[PROFILE_LINES:]), ("total", kernels)):
            if len(kernels) > 1 and part:
                lines.append((label, sum(entry[1] for entry in part), sum(entry[2] for entry in part)))
        return tabulate(lines, [f"{name}, {peer}", "count", "µs a call"], "plain", floatfmt=("", "g", ".1f"))

    def _problems(self) -> list[str]:
        places: dict[str, list[str]] = {}
        for name, row in self.rows.items():
            for peer, cell in row.items():
                if not is_sound(cell):
                    lines = cell.get("failed", cell.get("wrong")).splitlines()
                    text = "\n".join(f"  {line[:200]}" for line in lines[-FAILURE_LINES:])
                    places.setdefault(text, []).append(f"{name} ({peer})")
        warnings = [f"{source}: {line[:240]}" for source, lines in self.warnings.items() for line in lines[:2]]
        return [*(f"{', '.join(where)}:\n{text}" for text, where in places.items()), "\n".join(warnings)]

    def __str__(self) -> str:
        """The main table comes last, where it stays on the screen."""
        self._derive()
        profiles = [
            self._profile(name, peer)
            for name, row in self.rows.items()
            for peer, cell in row.items()
            if self.settings.profile and peer in OURS and "profile" in cell
        ]
        tables = [self._table(metric) for metric in reversed(self.suite.metrics)]
        facts = [f"{key} {value}" for key, value in self._machine().items()]
        if self.copy_bandwidth:
            facts.append(f"copy bandwidth {number(self.copy_bandwidth / 1e9)} GB/s")
        verdict = "Every result was checked against eager." if self.passed else "SOME CELLS FAILED OR ARE WRONG."
        if self.interrupted:
            verdict = "THE RUN WAS INTERRUPTED, so some results may be unchecked."
        footer = f"{', '.join(facts)}\n(2.00x): the best rival's figure is twice ours. {verdict}"
        return "\n\n".join(part for part in [*profiles, *self._problems(), *tables, footer] if part)
