"""What a recording reads or changes is followed, or known to be harmless, or the call runs eagerly with a warning."""

import collections
import contextlib
import contextvars
import datetime
import enum
import functools
import gc
import importlib
import io
import itertools
import logging
import os
import queue
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

from fusewright import CheckError, FusewrightWarning, jit

TABLE = {"scale": 2.0}
FACTOR = 2.0
CALLS = 0
FOLLOWED = {}


def followed(make):
    """`make` returns a function, its arguments after the first, and a change that alters its result."""
    FOLLOWED[make.__name__] = make
    return make


class Holder:
    scale = 2.0

    def from_table(self):
        return TABLE["scale"]

    def count(self):
        global CALLS
        CALLS += 1


def fresh_class():
    return type("Settings", (), {"scale": 2.0, "get": lambda self: 2.0})


@followed
def class_attribute_of_an_argument(patch):
    kind = fresh_class()
    return lambda x, s: x * s.scale, [kind()], lambda: setattr(kind, "scale", 3.0)


@followed
def class_as_an_argument(patch):
    kind = fresh_class()
    return lambda x, s: x * s.scale, [kind], lambda: setattr(kind, "scale", 3.0)


@followed
def attribute_that_a_class_gains(patch):
    settings = fresh_class()()
    return lambda x: x * getattr(settings, "gain", 1), [], lambda: setattr(type(settings), "gain", 3.0)


@followed
def attribute_of_a_metaclass(patch):
    meta = type("Meta", (type,), {"scale": 2.0})
    kind = meta("Settings", (), {})
    return lambda x: x * kind.scale, [], lambda: setattr(meta, "scale", 3.0)


@followed
def replaced_class(patch):
    settings = fresh_class()()
    return lambda x: x * settings.scale, [], lambda: setattr(settings, "__class__", type("Other", (), {"scale": 3.0}))


@followed
def attribute_of_an_enum_member(patch):
    member = enum.Enum("Kind", "plain").plain
    return lambda x, kind: x * getattr(kind, "scale", 2.0), [member], lambda: setattr(member, "scale", 3.0)


@followed
def absent_global(patch):
    return lambda x: x * globals().get("GAIN", 2.0), [], lambda: patch.setitem(globals(), "GAIN", 3.0)


@followed
def replaced_method(patch):
    kind = fresh_class()
    return lambda x, s: x * s.get(), [kind()], lambda: setattr(kind, "get", lambda self: 3.0)


@followed
def replaced_method_of_a_library(patch):
    layer = nn.Softsign()
    return lambda x: layer(x), [], lambda: patch.setattr(nn.Softsign, "forward", lambda self, x: x + 1)


@followed
def global_of_an_arguments_method(patch):
    return lambda x, s: x * s.from_table(), [Holder()], lambda: patch.setitem(TABLE, "scale", 3.0)


@followed
def absent_attribute_of_a_tensor(patch):
    weight = torch.ones(1)
    return lambda x: x * getattr(weight, "_scale", 2.0), [], lambda: setattr(weight, "_scale", 3.0)


@followed
def absent_attribute_of_an_argument(patch):
    weight = torch.ones(1)
    return lambda x, w: x * (3 if hasattr(w, "scale") else 2), [weight], lambda: setattr(weight, "scale", 3.0)


@followed
def absent_attribute_of_a_function(patch):
    def fn(x):
        return x * getattr(fn, "scale", 2.0)

    return fn, [], lambda: setattr(fn, "scale", 3.0)


@followed
def absent_attribute_of_a_python_module(patch):
    module = types.ModuleType("made_up")
    return lambda x: x * getattr(module, "SCALE", 2.0), [], lambda: setattr(module, "SCALE", 3.0)


@followed
def unbounded_cache(patch):
    settings = functools.cache(lambda: {"scale": 2.0})
    return lambda x: x * settings()["scale"], [], lambda: settings().update(scale=3.0)


@followed
def bounded_cache(patch):
    settings = functools.lru_cache(4)(lambda n: types.SimpleNamespace(scale=2.0))
    return lambda x: x * settings(1).scale, [], lambda: setattr(settings(1), "scale", 3.0)


@followed
def cleared_cache(patch):
    scale = functools.lru_cache(lambda: TABLE["scale"])
    return lambda x: x * scale(), [], lambda: (patch.setitem(TABLE, "scale", 3.0), scale.cache_clear())


@followed
def thread_local(patch):
    local = threading.local()
    return lambda x: x * getattr(local, "scale", 2.0), [], lambda: setattr(local, "scale", 3.0)


@followed
def context_variable(patch):
    variable = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * variable.get(), [], lambda: variable.set(3.0)


@followed
def weak_proxy(patch):
    holder = Holder()
    proxy = weakref.proxy(holder)
    return lambda x: x * proxy.scale, [], lambda: setattr(holder, "scale", 3.0)


@followed
def read_only_view(patch):
    values = (table := {"scale": 2.0}).values()
    return lambda x: x * sum(values), [], lambda: table.update(scale=3.0)


@followed
def bound_method_of_a_container(patch):
    get = (table := {"scale": 2.0}).get
    return lambda x: x * get("scale"), [], lambda: table.update(scale=3.0)


@followed
def bound_method_as_an_argument(patch):
    table = [2.0]
    return lambda x, get: x * get(0), [table.__getitem__], lambda: table.insert(0, 3.0)


@followed
def large_dict(patch):
    table = dict.fromkeys(range(20_000), 2.0)
    return lambda x: x * table[5], [], lambda: table.update({5: 3.0})


@followed
def environment(patch):
    return lambda x: x * float(os.getenv("JIT_TEST_SCALE", "2")), [], lambda: patch.setenv("JIT_TEST_SCALE", "3")


@followed
def closure_that_only_a_library_holds(patch):
    table = {"scale": 2.0}
    patch.setattr(F, "jit_test_hook", lambda x: x * table["scale"], raising=False)
    return lambda x: F.jit_test_hook(x), [], lambda: table.update(scale=3.0)


@followed
def flag_read_by_the_function(patch):
    def fn(x):
        return x * (2 + torch.backends.cudnn.deterministic)

    return fn, [], lambda: patch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize("name", FOLLOWED)
def test_followed(name, settle, monkeypatch):
    fn, args, change = FOLLOWED[name](monkeypatch)
    f, x = jit(fn, strict=True), torch.randn(3)
    before = f(x, *args)
    settle(f, fn, x, *args)
    change()
    assert not torch.equal(fn(x, *args), before)
    settle(f, fn, x, *args)


@pytest.mark.parametrize("how", ["statement", "from", "import_module", "top"])
def test_folder_without_init_imported_inside(how, tmp_path, monkeypatch, settle):
    (tmp_path / "loose folder" / "loose").mkdir(parents=True)
    (tmp_path / "loose folder" / "loose" / "settings.py").write_text("TABLE = {'scale': 2.0}")
    monkeypatch.syspath_prepend(tmp_path / "loose folder")
    settings, package = importlib.import_module("loose.settings"), sys.modules["loose"]

    def fn(x):
        if how == "statement":
            import loose.settings

            return x * loose.settings.TABLE["scale"]
        if how == "from":
            from loose.settings import TABLE

            return x * TABLE["scale"]
        return x * (package.settings if how == "top" else importlib.import_module("loose.settings")).TABLE["scale"]

    try:
        settle(f := jit(fn, strict=True), fn, x := torch.randn(3))
        settings.TABLE["scale"] = 3.0
        settle(f, fn, x)
    finally:
        del sys.modules["loose"], sys.modules["loose.settings"]


@pytest.mark.parametrize(
    "flag, value", [("allow_tf32", False), ("deterministic", True), ("benchmark", True), ("enabled", False)]
)
def test_flags_of_convolutions(flag, value, settle):
    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 3)
    settle(f := jit(F.conv1d, strict=True), F.conv1d, x, w)
    with torch.backends.cudnn.flags(**{"enabled": True, flag: value}):
        assert not f.is_compiled(x, w)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.Tensor([x.min(), x.max()]),
        lambda x: torch.LongTensor([[x.long().max()]]) + 0,
        lambda x: torch.tensor(collections.deque([x.min(), x.max()])),
    ],
)
def test_tensors_converted_inside_cpp(fn, settle):
    f = jit(fn, strict=True)
    for values in ([1.0, 9.0], [70.0, 5.0]):
        settle(f, fn, torch.tensor(values))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {})) * 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda q: F.scaled_dot_product_attention(q[:, :, :3], q, q, causal_lower_right(3, 7)),
        lambda q: torch.sin(Doubling(q + 1)),
        lambda q: q + torch.sin(Doubling([1.0])),
        lambda q: torch.sin((q + 1).as_subclass(Doubling)),
    ],
)
def test_subclass_made_inside(fn, settle):
    settle(jit(fn, strict=True), fn, torch.randn(1, 2, 7, 8))


def drawing(source):
    return lambda x: x * next(source)


def calling(draw):
    return lambda x: x * (draw() < 1.5)


def on_a_pool():
    pool = ThreadPoolExecutor(1)
    return lambda x: (out := torch.zeros(3), pool.submit(lambda: out.copy_(x)).result())[0]


def on_a_new_thread(x):
    out = torch.zeros(3)
    thread = threading.Thread(target=out.copy_, args=(x,))
    thread.start()
    thread.join()
    return out


def filling(put):
    layer = nn.ReLU()
    layer.register_forward_hook(lambda module, args, y: put(y))
    return layer


def counting_in_a_cache():
    counts = functools.cache(lambda: [0])

    def fn(x):
        counts()[0] += 1
        return x * (counts()[0] // 5)

    return fn


def catching(x):
    try:
        return x[x.long().clamp(0, 0)]
    except IndexError:
        return x


def suppressing(x):
    with contextlib.suppress(RuntimeError):
        return torch.linalg.inv(torch.eye(3)) @ x
    return x


@contextlib.contextmanager
def tolerant():
    try:
        yield
    except Exception:
        logging.exception("failed")


def tolerating(x):
    with tolerant():
        return torch.linalg.inv(torch.eye(3)) @ x
    return x


EAGER = {
    "cycle": (lambda: drawing(itertools.cycle([1.0, 1.0, 1.0, 0.0])), "iterator"),
    "generator": (lambda: drawing(n // 4 for n in range(99)), "iterator"),
    "bound next": (lambda: calling(iter([1] * 4 + [2] * 9).__next__), "iterator"),
    "legacy generator": (lambda: calling(np.random.RandomState(0).rand), "random generator"),
    "pool": (on_a_pool, "ThreadPoolExecutor"),
    "thread": (lambda: on_a_new_thread, "another thread"),
    "queue": (lambda: filling(queue.Queue().put), "Queue"),
    "simple queue": (lambda: filling(queue.SimpleQueue().put), "SimpleQueue"),
    "bound append": (lambda: filling([].append), "changes Python state"),
    "counter in a cache": (counting_in_a_cache, "changes Python state"),
    "date": (lambda: lambda x: x * (datetime.datetime.now().year > 2000), "clock"),
    "version": (lambda: lambda x: x * (x._version >= 0), "version counter"),
    "file": (lambda: lambda x: x * os.path.exists(__file__), "cannot follow"),
    "large list": (lambda: lambda x, table=[2] * 20_000: x * table[0], "20000 items"),
    "except": (lambda: catching, "catches an error"),
    "suppress": (lambda: suppressing, "catches an error"),
    "context manager": (lambda: tolerating, "catches an error"),
}


@pytest.mark.parametrize("name", EAGER)
def test_runs_eagerly(name):
    make, cause = EAGER[name]
    f, eager = jit(make()), make()
    with pytest.warns(FusewrightWarning, match=cause) as warned:
        for _ in range(7):
            assert_close(f(x := torch.randn(3)), eager(x))
    assert len(warned) == 1 and not f.is_compiled(x)


def test_global_that_an_arguments_method_counts():
    f, before = jit(lambda x, holder: holder.count() or x + 1), CALLS
    with pytest.warns(FusewrightWarning, match="CALLS"):
        for _ in range(6):
            f(torch.ones(1), Holder())
    assert before + 6 == CALLS


def test_printing_logging_and_warnings_are_harmless(compiled, caplog):
    logger, text = logging.getLogger("jit_test"), io.StringIO()
    caplog.set_level("INFO", "jit_test")

    def fn(x):
        print(x, f"{x.sum():.2f}", file=text)
        logger.info("got %s", x)
        warnings.warn("careful", stacklevel=1)
        return x + 1

    f = jit(fn, strict=True)
    with pytest.warns(UserWarning, match="careful"):
        f(torch.randn(3)), f(torch.randn(3))
    assert_close(compiled(f, x := torch.randn(3)), x + 1)


def test_what_the_run_does_not_use_is_no_obstacle(settle):
    class Model(nn.Linear):
        def forward(self, x):
            if self.training:
                self.pool.submit(next, self.batches)
            try:
                with self.lock:
                    return super().forward(x)[x.argsort()]
            except (KeyError, torch.OutOfMemoryError):
                return x
            except RuntimeError:
                logging.exception("failed")
                raise
            finally:
                del x

    model = Model(3, 3).eval()
    model.pool, model.batches, model.lock = ThreadPoolExecutor(1), iter([]), threading.Lock()
    settle(jit(model, strict=True), model, torch.randn(3))


def test_callback_of_the_collector_is_not_the_functions_doing(settle):
    def callback(phase, info):
        seen.append(time.perf_counter())

    def fn(x):
        return x + len([[] for _ in range(5000)])

    seen = []
    gc.callbacks.append(callback)
    try:
        settle(jit(fn, strict=True), fn, torch.ones(2))
    finally:
        gc.callbacks.remove(callback)
    assert seen


def test_trace_function_is_put_back(settle):
    def trace(frame, event, arg):
        return None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        jit(torch.sin)(torch.ones(1))
        assert sys.gettrace() is trace
    finally:
        sys.settrace(previous)


def test_audit(monkeypatch):
    def fn(total):
        return total.add_(1) * FACTOR

    f, total = jit(fn, options={"audit": True}), torch.zeros(2)
    for number in range(1, 6):
        assert_close(f(total), torch.full((2,), number * 2.0))
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    with pytest.raises(CheckError, match=r"differs from this eager call.*aten.mul.*test_surroundings.py"):
        f(total)
    f.reset()
    assert_close(f(total), torch.full((2,), 21.0))
