"""Fills each place in a page that is marked `<!-- table NAME -->`, up to `<!-- end -->`."""

import re
from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.publish.results import Results
from benchmarks.publish.tables import TABLES, Column, Table
from benchmarks.report import number

_PLACE = re.compile(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, results: Results) -> str:
    return _PLACE.sub(lambda place: f"{place[1]}{table(TABLES[place[2]], results)}\n{place[3]}", page)


def table(shown: Table, results: Results) -> str:
    every = {name.removeprefix(shown.prefix) for name in results.rows if name.startswith(shown.prefix)}
    workloads = {
        label: [shown.prefix + name + column.suffix for column in shown.columns]
        for label, name in (shown.rows or {f"`{name}`": name for name in sorted(every)}).items()
    }
    rows = {
        label: [_figure(name, column, results) for name, column in zip(names, shown.columns, strict=True)]
        for label, names in workloads.items()
    }
    lines = [[shown.heading, *(column.title for column in shown.columns)], ["---"] * (1 + len(shown.columns))]
    lines += [[label, *map(_text, figures, shown.columns)] for label, figures in rows.items()]
    if shown.has_mean:
        lines.append(["geometric mean", *map(_mean, zip(*rows.values(), strict=True), shown.columns)])
    text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    dates = {results.rows[name]["run"][:10] for names in workloads.values() for name in names if name in results.rows}
    return f"{text}\n\nMeasured on {' and '.join(sorted(dates))}."


def _figure(row: str, column: Column, results: Results) -> float | None:
    own = results.cell(row, column.peer).get(column.metric)
    if own is None or not column.rivals:
        return own
    rivals = [cell[column.metric] for peer in column.rivals if column.metric in (cell := results.cell(row, peer))]
    return min(rivals) / own if rivals else None


def _mean(figures: Sequence[float | None], column: Column) -> str:
    return _text(geometric_mean(x for x in figures if x is not None), column) if column.rivals else ""


def _text(value: float | None, column: Column) -> str:
    return "" if value is None else f"{value:.2f}×" if column.rivals else number(value)
