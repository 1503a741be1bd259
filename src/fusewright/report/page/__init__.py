"""A report as one HTML page. This works out where things go; `page.jinja` draws them, and escapes all text."""

import linecache
import math
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from fusewright.report import text
from fusewright.report.model import Entry, Findings, KernelEntry, Visit

ROW_HEIGHT, GUTTER = 46, 84
# A layer has no more steps than this.
MAX_PERIOD = 400
CONTEXT_LINES = 1
PLOT_WIDTH, PLOT_HEIGHT = 480, 230

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, ""), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
)
_templates.filters |= {"amount": text.amount, "short": text.short, "limit": text.limit_of, "gist": text.gist}
_templates.tests["kernel"] = lambda entry: isinstance(entry, KernelEntry)


class Block(NamedTuple):
    """Steps that are drawn once and run `repeats` times."""

    start: int
    length: int
    repeats: int


def render(report: Findings) -> str:
    blocks = fold([visit.entry.number for visit in report.timeline])
    timed = any(entry.seconds for entry in report.entries)
    weights = {x: x.total_seconds if timed else x.bytes_moved * x.launches for x in report.entries}
    return _templates.get_template("page.jinja").render(
        report=report,
        nothing_ran=text.NOTHING_RAN,
        timed=timed,
        weights=sorted(weights.items(), key=lambda pair: -pair[1]),
        total=sum(weights.values()) or 1,
        blocks=blocks,
        edges=_edges(report.timeline, blocks),
        roofline=Roofline(report) if any(x.flops and x.bandwidth_share for x in report.entries) else None,
        excerpts=_excerpts,
        row_height=ROW_HEIGHT,
        gutter=GUTTER,
    )


def fold(numbers: Sequence[int]) -> list[Block]:
    """From the left, take the repetition that hides the most steps."""
    blocks, start = [], 0
    while start < len(numbers):
        best = Block(start, 1, 1)
        for length in range(1, min(MAX_PERIOD, (len(numbers) - start) // 2) + 1):
            end = start + length
            while end < len(numbers) and numbers[end] == numbers[end - length]:
                end += 1
            repeats = (end - start) // length
            if length * (repeats - 1) > best.length * (best.repeats - 1):
                best = Block(start, length, repeats)
        blocks.append(best)
        start += best.length * best.repeats
    return blocks


def _edges(timeline: Sequence[Visit], blocks: Sequence[Block]) -> list[tuple[str, int, int, bool]]:
    """(path, from which entry, to which, whether it leads to the next repetition)."""
    rows: list[int] = []  # of each visit
    for block in blocks:
        first = rows[-1] + 1 if rows else 0
        rows += [*range(first, first + block.length)] * block.repeats
    edges = {}
    for row, visit in zip(rows, timeline, strict=True):
        for source in visit.reads:
            start, end = (rows[source] + 0.62) * ROW_HEIGHT, (row + 0.38) * ROW_HEIGHT
            bend = GUTTER - min(8 + 20 * math.sqrt(abs(row - rows[source])), 1.25 * GUTTER)
            path = f"M{GUTTER} {start:.0f}C{bend:.0f} {start:.0f} {bend:.0f} {end:.0f} {GUTTER} {end:.0f}"
            if row != rows[source]:
                edges[path] = (path, timeline[source].entry.number, visit.entry.number, row < rows[source])
    return list(edges.values())


def _excerpts(entry: Entry) -> list[tuple[str, list[tuple[int, str, list[str]]]]]:
    """For each stretch of a file: its name, and its lines with their numbers and the ops that came from each."""
    files: dict[str, dict[int, list[str]]] = {}
    for op, line in entry.fused:
        file, _, number = line.rpartition(":")
        key, at = (file, int(number)) if number.isdigit() else (line, 0)
        files.setdefault(key, {}).setdefault(at, []).append(op)
    stretches: list[tuple[str, list[tuple[int, str, list[str]]]]] = []
    for file, ops in files.items():
        near = {at + step for at in ops for step in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
        shown = {at: line for at in sorted(near) if (line := linecache.getline(file, at)) or at in ops}
        for at, line in shown.items():
            if at - 1 not in shown:
                stretches.append((file, []))
            stretches[-1][1].append((at, line.rstrip(), ops.get(at, [])))
    return [(file, _dedented(lines)) for file, lines in stretches]


def _dedented(lines: list[tuple[int, str, list[str]]]) -> list[tuple[int, str, list[str]]]:
    margin = min((len(line) - len(line.lstrip()) for _, line, _ in lines if line), default=0)
    return [(at, line[margin:], ops) for at, line, ops in lines]


class Roofline:
    """FLOPs a second against FLOPs a byte. Both axes are logarithmic, and span whole decades."""

    width, height = PLOT_WIDTH, PLOT_HEIGHT

    def __init__(self, report: Findings) -> None:
        self.points = {
            x: (x.flops / x.bytes_moved, x.flops / x.seconds)
            for x in report.entries
            if x.flops and x.seconds and x.bandwidth_share
        }
        self.limits = report.limits
        ridges = [(flops / bandwidth, flops) for bandwidth, flops in report.limits.values()]
        self.x_decades, self.y_decades = (
            range(math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2)) + 1)
            for values in zip(*self.points.values(), *ridges, strict=True)
        )

    def x(self, intensity: float) -> float:
        return round((math.log10(intensity) - self.x_decades[0]) / (len(self.x_decades) - 1) * self.width, 1)

    def y(self, rate: float) -> float:
        return round((self.y_decades[-1] - math.log10(rate)) / (len(self.y_decades) - 1) * self.height, 1)

    def roof(self, bandwidth: float, flops: float) -> str:
        start = max(10.0 ** self.x_decades[0], 10.0 ** self.y_decades[0] / bandwidth)
        return f"M{self.x(start)} {self.y(start * bandwidth)}L{self.x(flops / bandwidth)} {self.y(flops)}H{self.width}"
