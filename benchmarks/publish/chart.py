"""Draws the table of models as bars."""

from html import escape

from benchmarks.publish.results import Results
from benchmarks.publish.tables import MODEL_RIVALS, TABLES
from benchmarks.report import number

TITLE = "Time for a call on an H100, beside the fastest of eager and Inductor's modes"
WIDTH, LEFT, TOP, ROW, BAR = 760, 220, 44, 44, 16
# The longest bar leaves this much room for its label.
LABEL_ROOM = 190


def chart(results: Results) -> str:
    prefix, rows = TABLES["models"].prefix, TABLES["models"].rows
    assert rows
    height = TOP + ROW * len(rows)
    shapes = [
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">{TITLE}</text>',
    ]
    for place, (model, name) in enumerate(rows.items()):
        rivals = [peer for peer in MODEL_RIVALS if results.cell(prefix + name, peer)]
        times = {peer: results.cell(prefix + name, peer)["time"] for peer in (*rivals, "jit")}
        top, best = TOP + ROW * place, min(rivals, key=times.__getitem__)
        shapes.append(f'<text x="{LEFT - 10}" y="{top + BAR + 4}" text-anchor="end">{escape(model)}</text>')
        bars = [(best, best, "#b4bac4"), ("jit", f"Fusewright, {times[best] / times['jit']:.2f}×", "#d9622b")]
        for y, (peer, label, colour) in zip((top, top + BAR + 1), bars, strict=True):
            length = round((WIDTH - LEFT - LABEL_ROOM) * times[peer] / times[best])
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + length + 6}" y="{y + BAR - 3}">{number(times[peer])} ms: {label}</text>')
    font = 'font-family="sans-serif" font-size="13"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" {font}>'
    return "\n".join([svg, *shapes, "</svg>\n"])
