import json

import pytest
import torch

from benchmarks.accuracy import in_float32, judge
from benchmarks.report import advantage
from benchmarks.runner import Runner, plan_waves
from benchmarks.spec import RIVALS, Metric, Settings, Workload

PLANTED = "tests.benchmarks.planted_suite"


def test_a_run_reports_wrong_and_failed_cells_and_goes_on(tmp_path):
    report = Runner(Settings(PLANTED, json=str(tmp_path / "results.json"))).run()
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]

    for cell in (*rows["right"].values(), rows["wrong"]["eager"]):
        assert cell["time"] > 0 and cell["error"] == 0 and "wrong" not in cell
    assert "over the limit" in rows["wrong"]["dynamo"]["wrong"]
    assert "ValueError: planted" in rows["raises"]["dynamo"]["failed"]
    assert "died with status 3" in rows["dies"]["eager"]["failed"]
    assert not report.passed
    assert "WRONG" in str(report)


def test_a_worker_past_its_timeout_is_ended():
    report = Runner(Settings(PLANTED, peers=["eager"], only=["right"], timeout=0)).run()
    assert "ran past the timeout" in report.rows["right"]["eager"]["failed"]


@pytest.mark.parametrize("planted", [5.0, torch.nan])
def test_one_bad_element_in_a_large_bf16_result_is_wrong(planted):
    x = torch.linspace(-3, 3, 2**22).bfloat16()
    eager = x.sin() * x
    with in_float32():
        reference = x.sin() * x
    assert reference.dtype == torch.float32

    result = reference.bfloat16()
    assert judge(result, eager, reference).keys() == {"error", "error_ratio"}
    result[-1] = planted
    assert "wrong" in judge(result, eager, reference)


def test_the_ratio_is_to_the_best_rival_and_only_for_a_right_result():
    row = {"eager": {"time": 9}, "inductor": {"time": 6}, "jit": {"time": 3}, "fusewright": {"time": 1, "wrong": ""}}
    assert advantage(row, "jit", Metric("time", "", RIVALS)) == 2
    assert advantage(row, "fusewright", Metric("time", "", RIVALS)) is None


def test_waves_fit_the_machine():
    groups = [[Workload(str(gigabytes), None, gigabytes)] for gigabytes in (30, 9, 9, 1, 1, 1)]
    assert [len(wave) for wave in plan_waves(groups, peers=3, gpu_gigabytes=70, most_workers=9)] == [1, 3, 2]
