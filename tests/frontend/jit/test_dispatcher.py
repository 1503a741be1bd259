"""The cache of signatures, background compiles, threads, forks and interrupts."""

import gc
import os
import random
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from fusewright import FusewrightWarning, ToolchainError, jit, stats
from fusewright.errors import Unsupported
from fusewright.frontend.jit import sized, versions
from fusewright.runtime import background


def fn(x):
    return x * 2 + 1


@pytest.fixture
def before_compile(monkeypatch):
    """Have a function called at the start of each compilation."""
    real = versions.Compiled

    def install(step):
        for module in (versions, sized):
            monkeypatch.setattr(module, "Compiled", lambda trace, options: (step(), real(trace, options))[1])

    return install


def test_eviction_frees_the_least_recently_used(settle, monkeypatch):
    traces, real = [], versions.Compiled
    monkeypatch.setattr(
        versions, "Compiled", lambda trace, options: traces.append(weakref.ref(trace)) or real(trace, options)
    )
    f, (a, b, c) = jit(fn, options={"signature_cache_size": 2}, dynamic=False), (torch.randn(n) for n in (2, 3, 4))
    for x in (a, b, a, c):
        settle(f, fn, x)
    assert [f.is_compiled(x) for x in (a, b, c)] == [True, False, True]
    gc.collect()
    assert [ref() is None for ref in traces] == [False, True, False]


@pytest.mark.parametrize("dynamic", [None, False])
def test_many_shapes_called_three_times(settle, dynamic):
    f = jit(fn, options={"signature_cache_size": 10}, strict=True, dynamic=dynamic)
    for length in range(2, 50):
        settle(f, fn, torch.randn(length))


@pytest.mark.parametrize("dynamic", [None, False])
def test_many_shapes_in_turn(compiled, dynamic):
    f, inputs = jit(fn, strict=True, dynamic=dynamic), [torch.randn(length) for length in range(2, 22)]
    for x in inputs * 2:
        f(x)
    for x in inputs:
        assert_close(compiled(f, x), fn(x))


def test_signatures_that_rarely_repeat_are_not_recorded(settle, recordings):
    f = jit(fn, dynamic=False)
    with pytest.warns(FusewrightWarning, match=r"rarely repeats .* in args\[0\].*dynamic=False") as warned:
        for length in torch.randint(2, 3000, (1500,), generator=torch.Generator().manual_seed(0)).tolist():
            f(torch.ones(length))
    assert len(warned) == 1 and len(recordings()) < 16
    settle(f, fn, torch.randn(4000))


def test_background_calls_never_wait(before_compile, compiled):
    release, f, x = threading.Event(), jit(fn, background=True), torch.randn(3)
    before_compile(lambda: release.wait(30))
    for _ in range(5):
        assert_close(f(x), fn(x))
    assert not f.is_compiled(x)
    release.set()
    f.wait()
    assert f.is_compiled(x)
    assert_close(compiled(f, x), fn(x))


def raising(error):
    errors = [error]

    def step():
        if errors:
            raise errors.pop()

    return step


def test_background_failure_surfaces_on_the_next_call(before_compile):
    f, x = jit(fn, background=True), torch.randn(3)
    before_compile(raising(ToolchainError("no compiler")))
    f(x), f(x)
    background.submit(int).result()
    with pytest.raises(ToolchainError, match="no compiler"):
        f(x)
    assert_close(f(x), fn(x))
    f.wait()


def test_graph_that_the_compiler_cannot_take(before_compile):
    f, x = jit(fn), torch.randn(3)
    before_compile(raising(Unsupported("it is too odd")))
    with pytest.warns(FusewrightWarning, match="too odd"):
        for _ in range(5):
            assert_close(f(x), fn(x))


def test_interrupt_during_a_compile(before_compile, compiled):
    f, x = jit(lambda x: x.add_(1), strict=True), torch.zeros(2)
    before_compile(raising(KeyboardInterrupt()))
    f(x), f(x)
    with pytest.raises(KeyboardInterrupt):
        f(x)
    assert_close(compiled(f, x), torch.full((2,), 3.0))


def test_interrupt_during_a_recording(settle):
    interrupt = raising(KeyboardInterrupt())
    f, x = jit(lambda x: interrupt() or fn(x), strict=True), torch.randn(3)
    with pytest.raises(KeyboardInterrupt):
        f(x)
    assert not torch.nn.modules.module._global_forward_pre_hooks
    settle(f, fn, x)


def test_eight_threads(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).to(device)
    f = jit(model, strict=True)

    @torch.no_grad()
    def work(number):
        for _ in range(40):
            x = torch.randn(2 + number % 2, 4, device=device)
            assert_close(f(x), model(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    work(0)
    assert f.is_compiled(torch.randn(2, 4, device=device))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_during_a_background_compile(before_compile):
    """The fork waits for the job in hand. The child has to start again on the one that was queued behind it."""
    started, x = threading.Event(), torch.randn(3)
    functions = [jit(fn, background=True), jit(fn, background=True)]
    before_compile(lambda: started.set() or time.sleep(0.2))
    for f in functions * 2:
        f(x)
    assert started.wait(30)
    if not (child := os.fork()):
        try:
            for f in functions:
                f(x), f.wait()
            os._exit(0 if all(f.is_compiled(x) and torch.allclose(f(x), fn(x)) for f in functions) else 1)
        finally:
            os._exit(2)
    for f in functions:
        f.wait()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_fork_during_the_first_background_compile():
    """That one imports much of the compiler, and a child must not inherit a module that is half imported."""
    script = """
import os, time, torch, fusewright
f, x = fusewright.jit(lambda x: (x * 2).softmax(0), background=True), torch.randn(3)
f(x), f(x), time.sleep(0.02)
if not (child := os.fork()):
    g = fusewright.jit(lambda x: x.cos().sum(), strict=True)
    g(x), g(x), g(x), f(x), f.wait()
    os._exit(0 if g.is_compiled(x) and f.is_compiled(x) and torch.allclose(f(x), (x * 2).softmax(0)) else 1)
assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_dynamo_is_not_imported_and_does_not_look_inside():
    script = """
import sys, torch, fusewright
f, x, graphs = fusewright.jit(lambda x: x.sin(), strict=True), torch.randn(3), []
f(x), f(x), f(x)
assert f.is_compiled(x) and "torch._dynamo" not in sys.modules
layer = fusewright.jit(torch.nn.Tanh(), strict=True)
outer = torch.compile(lambda x: layer(f(x + 1)) * 2, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
for _ in range(3):
    torch.testing.assert_close(outer(torch.ones(4)), torch.full((4,), 2.0).sin().tanh() * 2)
assert f.is_compiled(torch.ones(4)) and layer.is_compiled(torch.ones(4))
assert graphs and not any("sin" in code or "tanh" in code for code in graphs)
inner = torch.compile(lambda x: x.cos(), backend="eager")
around = fusewright.jit(lambda x: inner(x) + 1, strict=True)
for _ in range(3):
    torch.testing.assert_close(around(x), x.cos() + 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_random_numbers_of_another_thread_do_not_count(compiled):
    def step(x):
        other = threading.Thread(target=random.random)
        other.start()
        other.join()
        return fn(x)

    f, x = jit(step, strict=True), torch.randn(3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        for _ in range(3):
            f(x)
        assert_close(compiled(f, x), fn(x))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, False])
def test_ever_new_shapes_stop_making_kernels(gpu, dynamic):
    weight = torch.randn(64, 64, device=gpu).bfloat16() / 8
    f = jit(lambda x: ((x @ weight).tanh() @ weight.t()).float().logcumsumexp(0), strict=True, dynamic=dynamic)
    counts = []
    for sizes in ((70, 80, 90, 1, 8, 16, 24, 48, 64), (72, 88, 7, 15, 23, 40, 56)):
        for rows in sizes:
            x = torch.randn(rows, 64, device=gpu).bfloat16()
            results = [f(x) for _ in range(3)]
            assert f.is_compiled(x)
            torch.testing.assert_close(results[2], f.__wrapped__(x), rtol=0.05, atol=0.1)
        counts.append(stats().kernels_compiled + stats().disk_hits)
    assert counts[1] == counts[0]


def test_a_compiled_function_is_recorded_through_and_still_compiles_alone(fresh_dynamo):
    inner, x = torch.compile(lambda x: x.sin() + 1, backend="fusewright", fullgraph=True), torch.randn(5)
    outer, before = jit(lambda x: inner(x) * 2, strict=True), stats().kernel_launches
    for _ in range(3):
        torch.testing.assert_close(outer(x), (x.sin() + 1) * 2)
    torch.testing.assert_close(inner(x), x.sin() + 1)
    assert stats().kernel_launches == before + 2
