import html
import json
import re
import runpy
import shutil
import subprocess

import pytest
import torch

import fusewright
from fusewright.report.page import fold

MODEL = """
def tower(x, w):
    for _ in range(28):
        x = (x @ w).softmax(-1)  # </pre><img src=x onerror="document.title = 'hit'">
        x = x.logcumsumexp(0).tanh()
    return x.sum(0)
"""
# Clicks the last box of the graph, and reports what is then on the screen.
PROBE = """<script>
const shown = () => [...document.querySelectorAll("#details > section")].filter((section) => section.offsetHeight);
const all = (selector) => [...document.querySelectorAll(selector)];
all("#graph .repeated button.kernel").find((box) => box.title.includes("softmax")).click();
const [lines, generated] = [".lines", ".generated"].map((part) => shown()[0].querySelector(part));
document.body.dataset.facts = JSON.stringify({
  title: document.title, images: all("img").length, shown: shown().length, boxes: all("#graph button").length,
  colours: new Set(all("#graph .kernel").map((box) => getComputedStyle(box).backgroundColor)).size,
  counts: all(".count").map((count) => count.textContent), dots: all("#roofline circle").length,
  lines: lines.textContent, generated: generated.textContent, beside: lines.offsetTop === generated.offsetTop,
  fits: document.documentElement.scrollWidth <= innerWidth, height: document.body.offsetHeight,
  fetched: performance.getEntriesByType("resource").length,
});
</script>"""


def test_repeats_are_folded_by_their_longest_period():
    assert fold([1, *[2, 2, 2, 3] * 5, 4, 4]) == [(0, 1, 1), (1, 4, 5), (21, 1, 2)]


def test_a_report_without_times_or_kernels_has_a_page(tmp_path):
    report = fusewright.explain(torch.sin, torch.randn(9))
    assert "Where the bytes go" in report.html(str(tmp_path / "a.html")).read_text()
    (framed,) = re.findall('srcdoc="([^"]*)"', report._repr_html_())
    assert html.unescape(framed) == (tmp_path / "a.html").read_text()
    assert "No compiled code" in fusewright.last_run(fusewright.jit(torch.sin)).html(tmp_path / "b.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_chromium(tmp_path):
    (source := tmp_path / "<img src=y> & co.py").write_text(MODEL)
    tower = runpy.run_path(str(source))["tower"]
    tower.__qualname__ = "</title><img src=z>"
    report = fusewright.profile(tower, torch.randn(40, 32), torch.randn(32, 32))
    page = report.html(tmp_path / "the page.html")
    page.write_text(page.read_text() + PROBE)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=1300,900"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    facts = json.loads(html.unescape(re.search('data-facts="([^"]*)"', dom)[1]))

    assert facts["title"].startswith(tower.__qualname__) and facts["images"] == facts["fetched"] == 0
    assert MODEL.splitlines()[3].strip() in facts["lines"] and source.name in facts["lines"]
    assert facts["shown"] == 1 and "fw_row" in facts["generated"] and facts["beside"]
    assert facts["boxes"] <= 8 and facts["counts"] in (["27×"], ["28×"]) and facts["colours"] == len(report.kernels)
    assert facts["dots"] > len(report.kernels) and facts["fits"] and facts["height"] < 2000
