"""Add saved runs to benchmarks/results.json, and write the manual's tables and chart from that file."""

import argparse
import json
from pathlib import Path

from benchmarks.publish.chart import chart
from benchmarks.publish.markdown import filled
from benchmarks.publish.results import Results

ROOT = Path(__file__).parents[2]


def files(results: Results) -> dict[Path, str]:
    """What each should hold."""
    pages = ROOT / "README.md", ROOT / "docs/benchmarks.md"
    texts = {page: filled(page.read_text(encoding="utf-8"), results) for page in pages}
    return texts | {ROOT / "docs/models.svg": chart(results)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="a file that `--json` has written")
    results = Results()
    for path in parser.parse_args().runs:
        try:
            results.add(json.loads(path.read_text(encoding="utf-8")))
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
    results.save()
    for path, text in files(results).items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
