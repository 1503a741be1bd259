"""The registry of heuristics, and the autotuner that times their candidates."""

import importlib
import io
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright import heuristics
from fusewright.heuristics import GENERATED, LIBRARY, Problem, Tiling
from fusewright.runtime import autotune
from tests.support import assert_matches_eager, compiled_trace, schedulers_of

PROBLEM = Problem(batch=1, m=4096, n=4096, k=4096, dtype=torch.bfloat16, activation=False, dynamic=False, cores=132)
TILINGS = [Tiling(64, columns) for columns in (32, 64, 128, 192, 256)]


@pytest.fixture
def register():
    registered = []

    def register(template, answer, **key):
        registered.append(heuristics.register(template, **key)(answer if callable(answer) else lambda problem: answer))

    yield register
    for heuristic in registered:
        heuristics.unregister(heuristic)
    assert not heuristics.is_customised()


def test_the_narrowest_key_wins(register):
    register("tiled", TILINGS[3:4], device="sm_80", op="bmm")
    register("tiled", TILINGS[2:3], device="sm_80")
    register("tiled", TILINGS[1:2], device="cuda")
    register("tiled", TILINGS[0:1])
    keys = [("cpu", "mm"), ("sm_86", "bmm"), ("sm_80", "mm"), ("sm_80", "bmm")]
    assert [heuristics.candidates("tiled", *key, PROBLEM)[0] for key in keys] == TILINGS[:4]
    assert heuristics.is_customised()


def test_a_condition_leaves_other_problems_to_the_default(register):
    register("tiled", TILINGS, when=lambda problem: problem.n == 768)
    assert heuristics.candidates("tiled", "sm_80", "mm", replace(PROBLEM, n=768)) == TILINGS
    assert heuristics.candidates("tiled", "sm_80", "mm", PROBLEM) == [LIBRARY]


@pytest.mark.parametrize("key", [{"template": "tiles"}, {"op": "linear"}, {"device": "H100"}], ids=str)
def test_a_bad_key_is_named(key):
    with pytest.raises(ValueError, match=f"Unknown {next(iter(key))}"):
        heuristics.register(**{"template": "tiled"} | key)


@pytest.mark.parametrize("answer", [[], None, [GENERATED], LIBRARY, TILINGS[0]], ids=str)
def test_a_bad_answer_is_named(register, answer):
    register("tiled", answer)
    with pytest.raises(ValueError, match="must return a list of candidates"):
        heuristics.candidates("tiled", "cpu", "mm", PROBLEM)


@pytest.mark.parametrize("fields", [(96, 64), (64, 48), (128, 256), (128, 128, 2, 2), (64, 64, 1, 1, 4), (64.0, 64)])
def test_a_tiling_that_cannot_run_is_refused(fields):
    with pytest.raises(ValueError, match="is not a tiling"):
        Tiling(*fields)


def test_a_heuristic_sees_the_problem_and_decides(target, register):
    x, w = torch.randn(1, 256, device=target), torch.randn(512, 256, device=target)
    assert_matches_eager(lambda x, w: F.linear(x, w).relu(), x, w, kernels=1, atol=1e-3, rtol=1e-3)
    seen = []
    register("skinny", lambda problem: seen.append(problem) or [LIBRARY])
    assert_matches_eager(lambda x, w: F.linear(x, w).relu(), x, w, kernels=1, fallbacks=1)
    assert_matches_eager(lambda x, w: F.linear(x, w) + 1, x, w, kernels=1, fallbacks=1)
    assert [(p.m, p.n, p.k, p.activation) for p in seen] == [(1, 512, 256, True), (1, 512, 256, False)]


@pytest.mark.parametrize(
    ("sizes", "changes", "tiled"),
    [
        ((16384, 4096, 1024), {"activation": True}, True),
        ((16384, 4096, 1024), {}, False),
        ((16384, 4096, 8192), {"activation": True}, True),
        ((512, 16384, 2048), {"activation": True, "paired": True}, True),
        ((384, 6144, 1024), {"activation": True, "paired": True}, False),  # a second wave of a few tiles
        ((100352, 256, 64), {"activation": True, "convolution": True}, True),
        ((802816, 96, 16), {"activation": True, "convolution": True}, False),
        ((512, 3072, 2048), {"siblings": True}, True),
        ((128, 2304, 768), {"siblings": True}, False),  # each is then asked about alone
        ((1 << 18, 72, 1024), {"activation": True}, False),  # half of each tile would be idle
        ((128, 1024, 1024), {}, True),
        ((128, 1024, 1024), {"dynamic": True}, True),
        ((128, 8192, 1024), {"dynamic": True}, False),
        ((128, 128, 8192), {}, False),
        ((8192, 96, 2048), {}, False),
        ((128, 128, 64), {"batch": 12}, False),
    ],
)
def test_hopper_tiles_only_where_that_beats_the_library(sizes, changes, tiled):
    importlib.import_module("fusewright.devices.cuda.products.tilings")
    found = heuristics.candidates(
        "tiled", "sm_90", "mm", replace(PROBLEM, **dict(zip("mnk", sizes, strict=True)), **changes)
    )
    assert (found[0] != LIBRARY) == tiled and LIBRARY in found and len(set(found)) == len(found) >= 2


def layers(x, first, second):
    return F.gelu(F.linear(F.gelu(F.linear(x, first)), second))


@pytest.fixture
def tuning(gpu, register, monkeypatch, tmp_path):
    """Arguments for `layers`, and the schedulers of each program that is timed. The 64 x 64 tiling is the fastest."""
    if gpu == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "ROUNDS", 1)
    monkeypatch.setattr(autotune, "FLUSHED_BYTES", 1024)
    register("tiled", [LIBRARY, *TILINGS[:2]], device="sm_90")
    timed, measure = [], autotune._seconds

    def seconds(program, *args):
        assert measure(program, *args) > 0
        timed.append(schedulers_of(program))
        return 1 if is_fastest(program) else 2

    monkeypatch.setattr(autotune, "_seconds", seconds)
    return [(torch.randn(72, 72, device=gpu) / 4).bfloat16() for _ in range(3)], timed


def is_fastest(program):
    return all("tiled<64, 64," in source.text for source in program.sources())


def test_the_default_mode_times_nothing(tuning):
    args, timed = tuning
    assert_matches_eager(layers, *args, kernels=2, fallbacks=2)
    assert not timed


def test_the_fastest_wins_once_for_equal_layers_and_is_remembered(tuning):
    args, timed = tuning
    state = torch.get_rng_state()
    got = fusewright.jit(layers, mode="max-autotune")
    for _ in range(3):
        torch.testing.assert_close(got(*args), layers(*args), atol=2e-2, rtol=2e-2)
    assert timed == [["pointwise"], ["tiled"], ["tiled"]]
    assert is_fastest(compiled_trace(layers, *args, options={"autotune": True})[0])
    assert len(timed) == 3 and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("taps", [1, 3])
def test_a_convolution_is_timed_as_a_product(tuning, taps):
    def unit(x, weight, bias):
        return F.conv2d(x, weight, bias[0], padding=taps // 2).relu()

    (_, weight, bias), timed = tuning
    weight = (weight[:, :, None, None].repeat(1, 1, taps, taps) / taps**2).to(memory_format=torch.channels_last)
    x = torch.randn(2, 72, 6, 6, device=weight.device).bfloat16().contiguous(memory_format=torch.channels_last)
    assert_matches_eager(unit, x, weight, bias, kernels=1, fallbacks=1, atol=2e-2, rtol=2e-2)
    compiled, run = compiled_trace(unit, x, weight, bias, options={"autotune": True})
    torch.testing.assert_close(run(), unit(x, weight, bias), atol=2e-2, rtol=2e-2)
    assert timed == [["pointwise"], ["tiled"], ["tiled"]] and is_fastest(compiled)


def test_a_wrong_candidate_loses(tuning, monkeypatch):
    args, timed = tuning

    def build_with_a_fault(piece, candidate, build=autotune._build):
        program = build(piece, candidate)
        if candidate == TILINGS[1]:
            program.run = lambda *inputs, run=program.run: [x.roll(1, 0) for x in run(*inputs)]
        return program

    monkeypatch.setattr(autotune, "_build", build_with_a_fault)
    compiled, _ = compiled_trace(layers, *args, options={"autotune": True})
    assert len(timed) == 2 and schedulers_of(compiled) == ["pointwise", "pointwise"]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(tuning, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    compiled_trace(layers, *tuning[0], options={"autotune": True})
    assert ("tuning product 1, [72, 72] [72, 72]" in screen.getvalue()) == terminal
