"""The committed results: for each device and workload, every peer's figures from the latest run that measured it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.spec import Cell

FILE = Path(__file__).parent.parent / "results.json"
# A run with any of these set does not measure what the manual describes.
_ALTERING = ("layers", "shrink", "mode", "options")


class Results:
    def __init__(self, path: Path = FILE) -> None:
        self.path, document = path, json.loads(path.read_text(encoding="utf-8"))
        # The machine of each run, by the time at which it started.
        self.runs: dict[str, dict[str, str]] = document["runs"]
        # Each row names its `run`, and has a cell for each of its `peers`.
        self.rows: dict[str, dict[str, Any]] = document["rows"]

    def cell(self, row: str, peer: str) -> Cell:
        return self.rows[row]["peers"].get(peer, {}) if row in self.rows else {}

    def add(self, report: dict[str, Any]) -> None:
        """Takes in what `--json` has saved. A row is replaced whole, so that its peers always come from one run."""
        settings = report["settings"]
        if altered := [f"--{name}" for name in _ALTERING if settings[name]]:
            raise ValueError(f"A run with {' and '.join(altered)} cannot be published.")
        cells = [(name, peer, cell) for name, row in report["rows"].items() for peer, cell in row.items()]
        if unsound := [f"{name} ({peer})" for name, peer, cell in cells if "failed" in cell or "wrong" in cell]:
            raise ValueError(f"These failed or are wrong: {', '.join(unsound)}.")
        run = report["started"]
        self.runs[run] = report["machine"]
        for name, row in report["rows"].items():
            parts = settings["device"], settings["module"].rpartition(".")[2], name, settings["quantize"]
            peers = {peer: _rounded(cell, report["metrics"]) for peer, cell in row.items()}
            self.rows["/".join(filter(None, parts))] = {"run": run, "peers": peers}

    def save(self) -> None:
        used = {row["run"] for row in self.rows.values()}
        runs = {name: machine for name, machine in self.runs.items() if name in used}
        self.path.write_text(f'{{"runs": {_by_line(runs)}, "rows": {_by_line(self.rows)}}}\n', encoding="utf-8")


def _rounded(cell: Cell, metrics: Iterable[str]) -> Cell:
    return {key: float(f"{cell[key]:.4g}") for key in metrics if key in cell}


def _by_line(entries: dict[str, Any]) -> str:
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)) + "\n}"
