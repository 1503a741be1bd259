"""What `explain`, `profile` and `last_run` return: the findings, and the ways to show them."""

from html import escape
from os import PathLike
from pathlib import Path

from fusewright.report import page, text
from fusewright.report.model import Findings


class Report(Findings):
    def html(self, path: str | PathLike[str]) -> Path:
        """Write one page that needs no network, and return its path."""
        (file := Path(path).expanduser()).write_text(page.render(self), encoding="utf-8", errors="replace")
        return file

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0"'
        return f'<iframe {frame} srcdoc="{escape(page.render(self))}"></iframe>'

    def __repr__(self) -> str:
        return text.render(self)
