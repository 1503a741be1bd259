import json
import shutil

import pytest

from benchmarks.publish import markdown
from benchmarks.publish.__main__ import files
from benchmarks.publish.results import FILE, Results
from benchmarks.publish.tables import Column, Table
from benchmarks.runner import Runner
from benchmarks.spec import Settings


def test_the_manual_shows_the_committed_results():
    for path, text in files(Results()).items():
        assert text == path.read_text(encoding="utf-8"), "Run `python -m benchmarks.publish`."


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    saved = tmp_path_factory.mktemp("run") / "run.json"
    Runner(Settings("tests.benchmarks.planted_suite", only=["right"], json=str(saved))).run()
    return json.loads(saved.read_text())


def test_a_later_run_replaces_the_whole_row(report, tmp_path):
    results = Results(shutil.copy(FILE, tmp_path / "results.json"))
    results.add(report | {"rows": {"right": {"eager": {"time": 9}, "dynamo": {"time": 4}}}})
    results.add(report | {"started": "2999-01-01 00:00:00", "rows": {"right": {"dynamo": {"time": 3}}}})
    results.save()
    columns = [Column("theirs", "eager"), Column("ours", "dynamo"), Column("ratio", "dynamo", rivals=["eager"])]
    text = markdown.table(Table("cpu/planted_suite/", "", columns), Results(results.path))
    assert text.endswith("| `right` |  | 3 |  |\n\nMeasured on 2999-01-01.")


def test_the_mean_of_ratios_is_geometric(report):
    results = Results()
    rows = {name: {"eager": {"time": time}, "dynamo": {"time": 1}} for name, time in {"a": 2, "b": 8}.items()}
    results.add(report | {"rows": rows})
    columns = [Column("theirs", "eager"), Column("ratio", "dynamo", rivals=["eager"])]
    shown = Table("cpu/planted_suite/", "", columns, has_mean=True)
    assert "| geometric mean |  | 4.00× |" in markdown.table(shown, results)


def test_only_a_sound_run_of_the_whole_workload_is_published(report):
    Results().add(report)
    with pytest.raises(ValueError, match="--layers"):
        Results().add(report | {"settings": report["settings"] | {"layers": 2}})
    with pytest.raises(ValueError, match=r"right \(eager\)"):
        Results().add(report | {"rows": {"right": {"eager": {"wrong": "by far"}}}})
