"""One program for all sizes."""

import logging
import math
import os
import threading
import warnings
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fusewright import CheckError, FusewrightWarning, explain, jit, last_run, stats
from fusewright.frontend.jit import sized

SCALE = 2.0
Span = namedtuple("Span", "start stop")


@pytest.fixture
def serve(compiled):
    """Call a function with each of some argument lists. All calls from the `eager` first ones on must run compiled."""

    def call(jitted, calls, eager=2):
        for number, args in enumerate(calls):
            got = jitted(*args) if number < eager else compiled(jitted, *args)
            assert_close(got, jitted.__wrapped__(*args))

    return call


@pytest.fixture
def compilations(monkeypatch):
    """The symbols of each trace that was compiled for a function with a program for all sizes."""
    seen, real = [], sized.Compiled
    monkeypatch.setattr(sized, "Compiled", lambda trace, options: seen.append(trace.symbols) or real(trace, options))
    return seen


def rows(*counts, device="cpu"):
    return [(torch.randn(count, 8, device=device),) for count in counts]


GENERAL = {
    "mean by hand": lambda x: x.sum(0) / x.shape[0],
    "len": lambda x: x + torch.arange(len(x))[:, None],
    "float arithmetic": lambda x: x * x.size(0) ** -0.5 + 1 / x.numel(),
    "rounded up": lambda x: F.pad(x, (0, 0, 0, math.ceil(len(x) / 3) * 4)).sin(),
    "remainder": lambda x: x + abs(4 - 64 * len(x)) % 50 + (len(x) - 20) // 3,
    "isinstance": lambda x: x * (2 if isinstance(x.shape[0], int) else 3),
    "sizes returned": lambda x: (x + 1, x.shape, {"rows": x.shape[0] * 2, "share": x.shape[0] / 7}),
    "size in a tensor": lambda x: x / torch.tensor(x.shape[0]),
    "views": lambda x: x[1:].t().reshape(-1).cos()[::2],
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=len(x) > 1) + 1,
    "value read": lambda x: x * 2 if (x < 100).all() and x.new_ones(2).tolist() else x,
    "inference mode": torch.inference_mode()(lambda x: F.linear(x[None], x).tanh()),
}


@pytest.mark.parametrize("name", GENERAL)
def test_two_recordings_serve_all_sizes(name, serve, recordings):
    serve(jit(GENERAL[name], strict=True), rows(5, 6, 7, 30, 11))
    assert len(recordings()) == 2


def test_dynamic_asks_for_it_at_once_or_forbids_it(device, serve, recordings):
    serve(jit(torch.sin, dynamic=True), rows(3, 4, 5, device=device), eager=1)
    assert len(recordings()) == 1
    serve(f := jit(torch.sin, dynamic=False), rows(3, 4, 5), eager=3)
    assert not f.is_compiled(torch.randn(6, 8))
    with pytest.raises(TypeError, match="dynamic"):
        jit(torch.sin, dynamic="yes")


def test_two_fixed_shapes_are_not_rehearsed(settle, caplog, recordings):
    f = jit(torch.sin)
    for (x,) in rows(3, 4):
        settle(f, torch.sin, x)
    assert not any("all sizes" in message for message in caplog.messages)


def test_branches_become_conditions(serve, recordings):
    def fn(x):
        count = x.shape[0]
        return x + 1 if isinstance(count, int) and count > 10 else x * 2 if count % 2 else x - count

    f = jit(fn, strict=True)
    serve(f, rows(3, 4, 5, 20), eager=4)
    serve(f, rows(6, 7, 11, 10, 9, 400), eager=0)
    assert len(recordings()) == 4


def test_zero_and_one(serve):
    f = jit(lambda x, y: (x.squeeze(0) + y.sum(0)).sum(0), strict=True)
    pairs = [(3, 4), (5, 2), (1, 3), (0, 3), (4, 0), (1, 1), (0, 0)]
    serve(f, [(torch.randn(a, 8), torch.randn(b, 8)) for a, b in pairs * 3], eager=21)
    serve(f, [(torch.randn(a, 8), torch.randn(b, 8)) for a, b in [(1, 9), (9, 0), (9, 6)]], eager=0)


def test_sizes_that_were_equal_by_chance(serve):
    f = jit(lambda x, y: x.sum() + y, strict=True)
    serve(f, [(torch.randn(a), torch.randn(b)) for a, b in [(3, 3), (4, 4), (5, 6), (7, 9), (2, 2)]], eager=3)


def test_strides_that_vary(serve):
    f = jit(lambda x: x * 2, strict=True)
    serve(f, [(torch.randn(n, width)[:, :4],) for n, width in [(3, 9), (4, 11), (6, 20), (2, 5)]])
    serve(f, [(torch.randn(4, n).t(),) for n in (3, 5, 7)], eager=1)


def test_error_for_a_size_is_eagers(serve):
    table = torch.randn(10, 8)
    serve(f := jit(lambda x: x + table[: len(x)], strict=True), rows(3, 4, 10))
    with pytest.raises(RuntimeError, match="must match the size"):
        f(torch.randn(11, 8))


def test_ints_in_arguments(serve, recordings):
    @dataclass(frozen=True)
    class Request:
        span: Span
        scale: int

    f, x = jit(lambda x, request: x[slice(*request.span)] * request.scale, strict=True), torch.randn(50)
    requests = [Request(Span(n, 3 * n), n + 7) for n in (2, 3, 4, 9)]
    serve(f, [(x, request) for request in requests])
    assert len(recordings()) == 2
    assert all(type(number) is int for each in requests for number in (*each.span, each.scale))


def test_read_value_is_still_checked(serve):
    f = jit(lambda x: x + 1 if x.sum() > 0 else x - 1, strict=True)
    signs = [1, 1, -1, 1, -1, -1, 1]
    serve(f, [(sign * torch.rand(n + 2),) for n, sign in enumerate(signs)], eager=3)


def test_write_to_an_argument_happens_once(device, compiled):
    f, pool = jit(lambda out, x: out.add_(x), strict=True), torch.zeros(40, device=device)
    for number, length in enumerate((3, 4, 5, 9), 1):
        f(pool[:length], torch.ones(length, device=device))
        assert pool[0] == number
    compiled(f, pool[:6], pool[6:12])
    assert not f.is_compiled(pool[:7], pool[6:13])


def test_output_appears_once(capsys, caplog, serve):
    def fn(x):
        print("rows", x.shape[0], x.sum())
        logging.getLogger("jit_test").warning("rows %d", x.shape[0])
        warnings.warn("careful", stacklevel=1)
        return x + 1

    f = jit(fn, strict=True)
    with pytest.warns(UserWarning, match="careful") as warned:
        for (x,) in rows(3, 4, 5):
            f(x)
    assert capsys.readouterr().out.count("rows") == len(warned) == 2
    assert [message for message in caplog.messages if message.startswith("rows")] == ["rows 3", "rows 4"]
    assert f.is_compiled(torch.randn(6, 8))


def test_size_stored_in_a_module(serve):
    class Remembering(nn.Module):
        def forward(self, x):
            self.shape, self.rows = x.shape, x.shape[0]
            return x + 1

    f = jit(module := Remembering(), dynamic=True, strict=True)
    for (x,) in rows(3, 3, 3, 4, 5, 6, 7, 8):
        assert_close(f(x), x + 1)
        assert [(type(n), n) for n in (module.rows, module.shape[0])] == [(int, len(x))] * 2
    assert f.is_compiled(torch.randn(9, 8))


@pytest.mark.parametrize(
    "fn, why",
    [
        (lambda x: sum(x[row] for row in range(len(x))), "a size as a plain number.*test_sizes.py"),
        (lambda x: x * (2 if type(x.shape[0]) is int else 3), "call to .*mul.* is not the real run's"),
        (lambda x: x[x.abs() >= 0] + 1, "depends on data"),
    ],
)
def test_function_that_cannot_be_rehearsed(fn, why, settle, serve, caplog, recordings):
    f = jit(fn)
    serve(f, rows(3, 4, 5), eager=3)
    settle(f, fn, torch.randn(6, 8))
    with pytest.warns(FusewrightWarning, match=f"no one program can serve all sizes: .*{why}"):
        serve(f, rows(*range(7, 50)), eager=50)
    assert 1 <= sum("cannot make one program" in message for message in caplog.messages) <= 4


def test_sizes_that_repeat_get_a_program_of_their_own(device, serve, compilations):
    f = jit(lambda x: x.softmax(0) * x.shape[0], strict=True)
    serve(f, rows(3, 4, 5, 6, 6, 6, device=device))
    assert [len(symbols) for symbols in compilations] == [1]
    serve(f, rows(*[6] * 4, 7, 6, device=device), eager=0)
    assert [len(symbols) for symbols in compilations] == [1, 0]
    assert not f.latest_taps[0].program.stages[0].symbols


def test_counter_that_only_python_uses(serve, compilations):
    def fn(x, step):
        return x.sin(), step + 1

    serve(jit(fn, strict=True), [(torch.randn(3), step) for step in range(5, 20)])
    assert compilations == [[]]


def test_number_that_is_read_and_keeps_changing(serve, caplog, recordings):
    f = jit(lambda x: x * int(x[0]))
    with pytest.warns(FusewrightWarning, match="reads from a tensor keeps changing"):
        serve(f, [(torch.full((n,), float(n)),) for n in range(2, 50)], eager=50)
    assert sum("has traced" in message for message in caplog.messages) <= 5


def test_threads_at_ever_new_sizes(compiled, caplog, recordings):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    f = jit(model, strict=True)

    @torch.no_grad()
    def work(first):
        for (x,) in rows(*range(first, 200, 4)):
            assert_close(f(x), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2, 6)))
    work(2)
    compiled(f, torch.randn(300, 8))
    assert sum("has traced" in message for message in caplog.messages) <= 3


def test_captured_views_under_autocast(serve):
    packed = torch.randn(3, 8, 8)
    q, k, _ = packed.transpose(0, 1).unbind(1)

    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return sum(F.linear(x.round(), w.round()).float() for w in (q, k, q, packed[2]))

    serve(jit(fn, strict=True), rows(3, 4, 5, 9))


def test_random_numbers_are_drawn_once():
    f = jit(lambda x: F.dropout(x, 0.5) + torch.rand(len(x), 1), strict=True)
    outcomes = []
    for run in (f, f.__wrapped__):
        torch.manual_seed(0)
        outcomes.append([run(torch.ones(count, 4)) for count in (3, 4, 5, 6)])
    assert f.is_compiled(torch.ones(7, 4))
    assert_close(*outcomes)


def test_reports_show_the_sizes_of_the_call(serve):
    serve(f := jit(lambda x: x * 2 if x.isfinite().all() else x), rows(3, 4, 5, 1000))
    assert "64 kB" in str(last_run(f))
    assert "128 kB" in str(explain(f, torch.randn(2000, 8)))


def test_bursts_of_ever_new_sizes_stop_compiling(compilations):
    f = jit(torch.sin, dynamic=True)
    for length in range(2, 80):
        for _ in range(12):
            f(torch.ones(length))
    assert len(compilations) <= 4


def test_repeated_sizes_get_a_graph(gpu):
    f = jit(lambda x: sum(x.logcumsumexp(0).sin().logcumsumexp(1) * n for n in range(4)), dynamic=True)
    for (x,) in rows(3, 4, device=gpu):
        f(x)
    before = stats().graph_captures
    for _ in range(12):
        assert_close(f(x), f.__wrapped__(x))
    assert stats().graph_captures > before or not torch.cuda.is_available()


@pytest.mark.parametrize("dynamic", [None, True])
def test_split_at(gpu, dynamic, serve):
    f = jit(lambda x: x.sin().logcumsumexp(1).cos(), options={"split_at": "aten::logcumsumexp"}, dynamic=dynamic)
    serve(f, rows(3, 4, 5, *[6] * 8, device=gpu), eager=1 if dynamic else 5)


def test_background(monkeypatch, compiled, recordings):
    release, real = threading.Event(), sized.Compiled
    monkeypatch.setattr(sized, "Compiled", lambda *args: release.wait(30) and real(*args))
    f = jit(torch.cos, background=True)
    for (x,) in rows(3, 4, 5, 6, 7):
        assert_close(f(x), x.cos())
    assert not f.is_compiled(x) and len(recordings()) == 2
    release.set()
    f.wait()
    assert_close(compiled(f, x := torch.randn(9, 8)), x.cos())


def test_audit(monkeypatch):
    f = jit(lambda x: x[1:] * SCALE / len(x), options={"audit": True})
    for (x,) in rows(3, 4, 5, 6):
        assert_close(f(x), x[1:] * 2 / len(x))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.raises(CheckError, match=r"part at .*mul.*test_sizes.py"):
        f(torch.randn(9, 8))


def resident_megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@pytest.mark.slow
def test_memory_stays_flat_over_large_shapes_with_a_program_each():
    f, held = jit(lambda x: x * 2, dynamic=False), []
    for rows in range(7900, 7920):  # just below the size at which glibc maps each tensor by itself
        x = torch.ones(rows, 1024)
        results = [f(x) for _ in range(3)]
        assert f.is_compiled(x)
        del x, results
        held.append(resident_megabytes())
    assert held[-1] - held[2] < 200, held


@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_shapes():
    weight, pool, held = torch.randn(16, 16), torch.ones(20_000, 16), []
    f = jit(lambda x: ((x.sin() @ weight).cos() @ weight).sum(0))
    for length in range(19_000, 20_000):
        f(pool[:length])
        held.append(resident_megabytes())
    assert f.is_compiled(pool) and held[-1] - held[100] < 20, held[::100]
