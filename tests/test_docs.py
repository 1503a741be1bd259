"""The `python` samples of each page run in order, as one script. A fragment is marked `py`."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path, monkeypatch):
    text, code = page.read_text(), ""
    for sample in SAMPLE.finditer(text):  # at the lines that they have on the page, for tracebacks
        code += "\n" * (text.count("\n", 0, sample.start(1)) - code.count("\n")) + sample[1]
    (script := tmp_path / f"{page.stem}_samples.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    # Each page gets a process that has imported PyTorch, which is slow, and nothing of ours.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(exec, f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", {}).result()
