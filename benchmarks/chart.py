"""Draws the table of models in docs/benchmarks.md, so that its figures stand in one place.

python -m benchmarks.chart
"""

import itertools
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
HEADING = "## Models on the GPU"
TITLE = "Time for a call on an H100, beside the faster of eager and reduce-overhead"
RIVALS, OURS = ("Eager", "`reduce-overhead`"), "`jit`"
WIDTH, LEFT, TOP, ROW, BAR = 760, 220, 44, 44, 16
# The longest bar leaves this much room for its label.
LABEL_ROOM = 190


def read_rows(page: str) -> list[dict[str, str]]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), page.partition(HEADING)[2].splitlines())
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in itertools.takewhile(str, lines)
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def draw(rows: list[dict[str, str]]) -> str:
    height = TOP + ROW * len(rows)
    shapes = [
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">{TITLE}</text>',
    ]
    for number, row in enumerate(rows):
        top, best = TOP + ROW * number, min(RIVALS, key=lambda name: float(row[name]))
        shapes.append(f'<text x="{LEFT - 10}" y="{top + BAR + 4}" text-anchor="end">{escape(row["Model"])}</text>')
        bars = [(best, best.strip("`").lower(), "#b4bac4"), (OURS, f"Fusewright, {row['Ratio']}", "#d9622b")]
        for y, (column, label, colour) in zip((top, top + BAR + 1), bars, strict=True):
            length = round((WIDTH - LEFT - LABEL_ROOM) * float(row[column]) / float(row[best]))
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + length + 6}" y="{y + BAR - 3}">{row[column]} ms: {escape(label)}</text>')
    font = 'font-family="sans-serif" font-size="13"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" {font}>'
    return "\n".join([svg, *shapes, "</svg>\n"])


def chart() -> str:
    return draw(read_rows((DOCS / "benchmarks.md").read_text(encoding="utf-8")))


if __name__ == "__main__":
    (DOCS / "models.svg").write_text(chart(), encoding="utf-8")
