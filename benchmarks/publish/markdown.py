"""Fills each place in a page that is marked `<!-- table NAME -->`, up to `<!-- end -->`."""

import re

from benchmarks.publish.results import Results
from benchmarks.publish.tables import TABLES, Column, Table
from benchmarks.report import number

_PLACE = re.compile(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_EARLIER = "†"


def filled(page: str, results: Results) -> str:
    return _PLACE.sub(lambda place: f"{place[1]}{table(TABLES[place[2]], results)}\n{place[3]}", page)


def table(shown: Table, results: Results) -> str:
    every = {name.removeprefix(shown.prefix) for name in results.rows if name.startswith(shown.prefix)}
    lines = [[shown.heading, *(column.title for column in shown.columns)], ["---"] * (1 + len(shown.columns))]
    dates = set()
    for label, name in (shown.rows or {f"`{name}`": name for name in sorted(every)}).items():
        figures = [_figure(shown.prefix + name + column.suffix, column, results) for column in shown.columns]
        # A row belongs to the run that gave most of it.
        runs = [run for _, own in figures for run in own]
        usual = max(runs, key=lambda run: (runs.count(run), run), default="")
        lines.append([label, *(text + _EARLIER * any(run != usual for run in own) for text, own in figures)])
        dates |= {run[:10] for run in runs}
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    remark = f" {_EARLIER} rests on another run than the rest of its row." if _EARLIER in text else ""
    return f"{text}\n\nMeasured on {' and '.join(sorted(dates))}.{remark}"


def _figure(row: str, column: Column, results: Results) -> tuple[str, list[str]]:
    """Its text, and the runs that it comes from."""
    own = results.cell(row, column.peer)
    rivals = [cell for peer in column.rivals if column.metric in (cell := results.cell(row, peer))]
    if column.metric not in own or (column.rivals and not rivals):
        return "", []
    if not rivals:
        return number(own[column.metric]), [own["run"]]
    best = min(rivals, key=lambda cell: cell[column.metric])
    return f"{best[column.metric] / own[column.metric]:.2f}×", [own["run"], best["run"]]
