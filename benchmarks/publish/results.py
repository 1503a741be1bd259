"""The committed results: for each device, workload and peer, the figures of the latest run that measured it."""

import json
from pathlib import Path
from typing import Any

from benchmarks.spec import Cell

FILE = Path(__file__).parent.parent / "results.json"
# A run with any of these set does not measure what the manual describes.
_ALTERING = ("layers", "shrink", "mode", "options")


class Results:
    def __init__(self, path: Path = FILE) -> None:
        self.path, document = path, json.loads(path.read_text(encoding="utf-8"))
        # The machine of each run, by the time at which it started. Each cell names its run.
        self.runs: dict[str, dict[str, str]] = document["runs"]
        self.rows: dict[str, dict[str, Cell]] = document["rows"]

    def cell(self, row: str, peer: str) -> Cell:
        return self.rows.get(row, {}).get(peer, {})

    def add(self, report: dict[str, Any]) -> None:
        """Takes in what `--json` has saved."""
        settings = report["settings"]
        if altered := [f"--{name}" for name in _ALTERING if settings[name]]:
            raise ValueError(f"A run with {' and '.join(altered)} cannot be published.")
        cells = [(name, peer, cell) for name, row in report["rows"].items() for peer, cell in row.items()]
        if unsound := [f"{name} ({peer})" for name, peer, cell in cells if "failed" in cell or "wrong" in cell]:
            raise ValueError(f"These failed or are wrong: {', '.join(unsound)}.")
        run = report["started"]
        self.runs[run] = report["machine"]
        for name, peer, cell in cells:
            parts = settings["device"], settings["module"].rpartition(".")[2], name, settings["quantize"]
            figures = {key: float(f"{cell[key]:.4g}") for key in report["metrics"] if key in cell}
            self.rows.setdefault("/".join(filter(None, parts)), {})[peer] = figures | {"run": run}

    def save(self) -> None:
        used = {cell["run"] for row in self.rows.values() for cell in row.values()}
        runs = {name: machine for name, machine in self.runs.items() if name in used}
        self.path.write_text(f'{{"runs": {_by_line(runs)}, "rows": {_by_line(self.rows)}}}\n', encoding="utf-8")


def _by_line(entries: dict[str, Any]) -> str:
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)) + "\n}"
