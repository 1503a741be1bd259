"""Fills each place in a page that is marked `<!-- table NAME -->`, up to `<!-- end -->`."""

import re
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.publish.results import Results
from benchmarks.publish.tables import TABLES, Column, Table
from benchmarks.report import number

_PLACE = re.compile(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_EARLIER = "†"


class _Figure(NamedTuple):
    value: float | None
    runs: list[str]  # those that it comes from


def filled(page: str, results: Results) -> str:
    return _PLACE.sub(lambda place: f"{place[1]}{table(TABLES[place[2]], results)}\n{place[3]}", page)


def table(shown: Table, results: Results) -> str:
    every = {name.removeprefix(shown.prefix) for name in results.rows if name.startswith(shown.prefix)}
    rows = {
        label: [_figure(shown.prefix + name + column.suffix, column, results) for column in shown.columns]
        for label, name in (shown.rows or {f"`{name}`": name for name in sorted(every)}).items()
    }
    lines = [[shown.heading, *(column.title for column in shown.columns)], ["---"] * (1 + len(shown.columns))]
    lines += [[label, *_texts(figures, shown.columns)] for label, figures in rows.items()]
    if shown.has_mean:
        lines.append(["geometric mean", *map(_mean, zip(*rows.values(), strict=True), shown.columns)])
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    dates = {run[:10] for figures in rows.values() for figure in figures for run in figure.runs}
    remark = f" {_EARLIER} rests on another run than the rest of its row." if _EARLIER in text else ""
    return f"{text}\n\nMeasured on {' and '.join(sorted(dates))}.{remark}"


def _figure(row: str, column: Column, results: Results) -> _Figure:
    own = results.cell(row, column.peer)
    rivals = [cell for peer in column.rivals if column.metric in (cell := results.cell(row, peer))]
    if column.metric not in own or (column.rivals and not rivals):
        return _Figure(None, [])
    if not rivals:
        return _Figure(own[column.metric], [own["run"]])
    best = min(rivals, key=lambda cell: cell[column.metric])
    return _Figure(best[column.metric] / own[column.metric], [own["run"], best["run"]])


def _texts(row: Sequence[_Figure], columns: Sequence[Column]) -> list[str]:
    """A row belongs to the run that gave most of it, and a figure from another run is marked."""
    runs = [run for figure in row for run in figure.runs]
    usual = max(runs, key=lambda run: (runs.count(run), run), default="")
    return [
        _text(figure.value, column) + _EARLIER * any(run != usual for run in figure.runs)
        for figure, column in zip(row, columns, strict=True)
    ]


def _mean(figures: Sequence[_Figure], column: Column) -> str:
    values = [figure.value for figure in figures if figure.value is not None]
    return _text(geometric_mean(values), column) if column.rivals else ""


def _text(value: float | None, column: Column) -> str:
    return "" if value is None else f"{value:.2f}×" if column.rivals else number(value)
