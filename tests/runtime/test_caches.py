"""The three cache levels, and what may happen to a process or its cache folder."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import fusewright
from fusewright.runtime.caches import disk_cache, program_cache
from tests.support import assert_matches_eager

# Importing PyTorch is slow, so one process forks the processes under test.
PROCESS = """
import os, sys, warnings, torch, fusewright
torch.set_num_threads(2)

def check(extra=0):
    def f(x):
        return (x * 2 + 1).softmax(-1).logcumsumexp(0).exp() if extra else (x * 2 + 1).softmax(-1)
    compiled, x = fusewright.jit(f, strict=True), torch.randn(300, 400)
    results = [compiled(x) for _ in range(4)]
    torch.testing.assert_close(results[-1], results[0])
    assert fusewright.stats().kernel_launches

def forked(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return child

def succeeds(*children):
    assert not any([os.waitpid(child, 0)[1] for child in children])

def counts(compiled, hits):
    check()
    assert (fusewright.stats().kernels_compiled, fusewright.stats().disk_hits) == (compiled, hits), fusewright.stats()
"""


def process(folder, code, **environment):
    environment = {**os.environ, "FUSEWRIGHT_CACHE_DIR": str(folder), **environment}
    return subprocess.Popen(
        [sys.executable, "-c", PROCESS + code],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def run(folder, code, **environment):
    child = process(folder, code, **environment)
    output = child.communicate(timeout=200)[0]
    assert child.returncode == 0, output
    return output


@pytest.mark.slow
def test_processes_share_a_folder_and_survive_damage_to_it(tmp_path):
    run(
        tmp_path / "a folder",
        """
from fusewright.runtime.caches import disk_cache
succeeds(*[forked(check) for _ in range(8)])
succeeds(forked(lambda: counts(0, 1)))
assert disk_cache.folder().stat().st_mode & 0o077 == 0
for damage in (lambda data: data[: len(data) // 2], lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]):
    for entry in disk_cache.folder().iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    succeeds(forked(lambda: counts(1, 0)))

def killed_while_writing():
    os.replace = lambda *paths: os.kill(os.getpid(), 9)
    check()

for entry in disk_cache.folder().iterdir():
    entry.unlink()
assert os.waitpid(forked(killed_while_writing), 0)[1] == 9
succeeds(forked(lambda: counts(1, 0)))
succeeds(forked(lambda: counts(0, 1)))
""",
    )


def test_a_fork_after_use(tmp_path):
    run(
        tmp_path,
        """
x = torch.randn(300, 400)
f = fusewright.jit(lambda x: (x * 2 + 1).softmax(-1), strict=True)
expected = [f(x) for _ in range(4)][-1].tolist()

def child():
    assert f(x).tolist() == expected
    torch.set_num_threads(1)  # PyTorch's own kernels hang otherwise
    check(extra=1)

succeeds(forked(child))
""",
    )


def test_ctrl_c_during_a_compile(tmp_path):
    compiler, started = tmp_path / "slow c++", tmp_path / "started"
    compiler.write_text(f'#!/bin/sh\n[ -e "{started}.done" ] || {{ touch "{started}"; sleep 100; }}\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    code = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
x, f = torch.randn(64), fusewright.jit(lambda x: x * 2 + 1, strict=True)
try:
    [f(x) for _ in range(3)]
except KeyboardInterrupt:
    open("{started}.done", "w").close()
    assert all(torch.equal(f(x), x * 2 + 1) for _ in range(3)) and fusewright.stats().kernel_launches
    print("recovered")
"""
    child = process(tmp_path, code, CXX=f"'{compiler}'")
    while not started.exists() and child.poll() is None:
        time.sleep(0.1)
    time.sleep(0.5)
    os.killpg(child.pid, signal.SIGINT)
    assert "recovered" in child.communicate(timeout=60)[0]


@pytest.mark.parametrize("failure", ["not a folder", "full", "read-only", "shared"])
def test_an_unusable_folder_is_only_a_warning(failure, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(*{"full": (28, "No space left on device"), "read-only": (30, "Read-only file system")}[failure])

    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    if failure == "not a folder":
        (tmp_path / "cache").touch()
    elif failure == "shared":
        disk_cache.folder().mkdir(parents=True)
        disk_cache.folder().chmod(0o777)
    else:
        monkeypatch.setattr(disk_cache.tempfile, "NamedTemporaryFile", refuse)
    with pytest.warns(fusewright.FusewrightWarning, match="FUSEWRIGHT_CACHE_DIR"):
        assert_matches_eager(lambda x: x * (0.12345 + len(failure)), torch.randn(64), kernels=1)


def test_the_folder_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    for name in "abcde":
        disk_cache.write({name: bytes(1000)})
        time.sleep(0.02)
        assert disk_cache.read("a")
        time.sleep(0.02)
    assert sorted(entry.name for entry in disk_cache.folder().iterdir()) == ["a", "d", "e"]


def test_a_large_program_is_read_back_only_for_the_same_trace(monkeypatch):
    def chain(scale, offsets):
        def fn(x):
            for _ in range(40):
                x = (x * scale + torch.tensor(offsets)).logcumsumexp(0).tanh()
            return x

        return fn

    assembled, plan_case = [], program_cache.plan_case
    monkeypatch.setattr(program_cache, "plan_case", lambda *args: assembled.append(1) or plan_case(*args))
    for scale, offsets, count in [(0.5, [1.0, 2.0], 1), (0.5, [-1.0, 0.5], 1), (0.25, [1.0, 2.0], 2)]:
        assert_matches_eager(chain(scale, offsets), torch.randn(2), fallbacks=40)
        assert len(assembled) == count


def test_new_sizes_compile_nothing(target, fresh_dynamo):
    graphs = []

    def backend(*args):
        graphs.append(args)
        return torch._dynamo.lookup_backend("fusewright")(*args)

    def fn(x, bias):
        return torch.nn.functional.gelu(x + bias).softmax(-1).t().reshape(-1) * x.size(0)

    compiled, counts = torch.compile(fn, backend=backend, dynamic=True), []
    for rows, columns in [(300, 400), (320, 448), (1000, 416), (404, 512), (2, 3), (37, 5001)]:
        x, bias = torch.randn(rows, columns, device=target), torch.randn(columns, device=target)
        torch.testing.assert_close(compiled(x, bias), fn(x, bias))
        counts.append(fusewright.stats().kernels_compiled + fusewright.stats().disk_hits)
    assert len(graphs) == 1
    assert counts[0] == counts[3]


def test_eight_threads_call_one_function(fresh_dynamo):
    def fn(x):
        return (x.softmax(-1).logcumsumexp(0) * x).sum(0).tanh()

    compiled, results = torch.compile(fn, backend="fusewright", dynamic=True), {}
    inputs = [torch.randn(40 + number, 500 + 7 * number) for number in range(8)]
    compiled(inputs[0])

    def work(number):
        results[number] = [compiled(inputs[number]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, {number: [fn(x)] * 50 for number, x in enumerate(inputs)})
