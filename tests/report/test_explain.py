import copy
import gc
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers

import fusewright
from fusewright.runtime.stage import StageRunner

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def through(door, function, **options):
    if door == "jit":
        return fusewright.jit(function, options=options)
    return function if door == "plain" else torch.compile(function, backend="fusewright", options=options)


def norm_then_fallback(x):
    normed = F.layer_norm(x * 2, x.shape[-1:])
    return normed.logcumsumexp(-1) + 1


@pytest.mark.parametrize("door", ["plain", "jit", "compile"])
def test_kernels_fallbacks_and_cuts(door, device):
    report = fusewright.explain(through(door, norm_then_fallback), torch.randn(6, 40, device=device))
    (norm, add), (call,) = report.kernels, report.fallbacks
    assert (norm.scheduler, norm.ops, norm.launches) == ("row", ["mul", "native_layer_norm"], 1)
    assert norm.lines == [line_of(norm_then_fallback, 1)] and norm.lines[0] in norm.source and norm.name in norm.source
    assert norm.bytes_moved == add.bytes_moved == 2 * 6 * 40 * 4 and norm.parameters["sizes"] == "6 × 40"
    assert [cut.reason for cut in norm.cuts] == ["logcumsumexp reads it from memory"]
    assert (call.op, call.reason) == ("aten.logcumsumexp.default", "no lowering rule")
    assert call.line == line_of(norm_then_fallback, 2)
    assert [visit.reads for visit in report.timeline] == [set(), {0}, {1}]


def test_cuts_say_what_stood_in_the_way():
    def reasons(function, *shapes):
        return " ".join(cut.reason for cut in fusewright.explain(function, *map(torch.randn, shapes)).cuts)

    assert "other axes" in reasons(lambda x: x.sum(0)[None] + x.sum(1)[:, None], (30, 30))
    assert "split in two" in reasons(lambda x: x.sum(), (1 << 19,))
    assert "product" in reasons(lambda x, w: (x @ w.T).relu() @ w, (1, 32), (64, 32))


def troubled(x, scale):
    marked = x.clone()
    marked[0] = 0
    return marked.logcumsumexp(-1) * scale + x


@pytest.mark.parametrize("door", ["jit", "compile"])
def test_the_report_and_the_log_name_a_fallback_a_recompile_and_a_copy(door, caplog):
    caplog.set_level(logging.INFO, "fusewright")
    compiled, x = through(door, troubled), torch.randn(5, 9)

    def serve(scale):
        return compiled(x, scale)

    for scale in (2, 2, 2, 3, 3, 3):
        serve(scale)
    report = fusewright.explain(compiled, x, 3)
    (fallback,), (kept,), (recompile,) = report.fallbacks, report.copies, report.recompiles
    assert (fallback.line, kept.line, recompile.line) == (line_of(troubled, 3), line_of(troubled, 1), line_of(serve, 1))
    assert line_of(troubled, 2) in kept.reason and ("args[1]" if door == "jit" else "scale == 2") in recompile.cause
    for what, line in [("logcumsumexp", fallback.line), ("clone", kept.line), (recompile.cause, recompile.line)]:
        assert any(what in message and line in message for message in caplog.messages)
        assert any(what in row and line.rpartition("/")[2] in row for row in str(report).splitlines())


def test_a_copy_into_another_layout_is_listed():
    (kept,) = fusewright.explain(lambda x: x.T.contiguous().logcumsumexp(-1), torch.randn(5, 9)).copies
    assert (kept.op, kept.reason) == ("clone", "logcumsumexp reads it from memory")


def test_layers_are_folded():
    def tower(x):
        for _ in range(28):
            x = x.softmax(-1).logcumsumexp(-1)
        return x

    report = fusewright.explain(tower, torch.randn(4, 20))
    assert [entry.launches for entry in report.entries] == [28, 28] and len(str(report).splitlines()) < 16


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.history = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), []

    def forward(self, x, log):
        self.history.append(len(log))
        log["seen"] = True
        return F.dropout(self.norm(self.linear(x.mul_(2))))


@pytest.mark.parametrize("report", [fusewright.explain, fusewright.profile])
def test_all_is_left_as_it_was_and_gradients_are_covered(report):
    model, x, log = Stateful(), torch.randn(4, 8), {}
    pending = (x * model.linear.bias).sum()  # autograd has saved x, and checks its version
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    made = report(model, x, log)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert not model.history and not log and all(p.grad is None for p in model.parameters())
    assert "backward pass" in str(made) and sum(visit.begins_graph for visit in made.timeline) == 2
    pending.backward()


def test_a_function_that_raises_leaves_its_arguments_too():
    x = torch.zeros(3)
    with pytest.raises(ZeroDivisionError):
        fusewright.explain(lambda x: (x.add_(1), 1 / 0), x)
    assert not x.any()
    with pytest.raises(TypeError, match="not a Tensor"):
        fusewright.explain(x)


@torch.no_grad()
def test_a_decode_step_does_not_advance_its_cache(device):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=3, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device).eval()
    cache, token = transformers.StaticCache(config=config, max_cache_len=4), torch.tensor([[5]], device=device)
    model(token.repeat(1, 3), past_key_values=cache)
    report = fusewright.profile(model, token, past_key_values=cache)
    assert cache.get_seq_length() == 3 and not cache.layers[0].keys[:, :, 3].any()
    assert [kernel.launches for kernel in report.kernels if kernel.scheduler == "attention"] == [3]


def broken(x):
    x = x.sin()
    if x.sum() > 0:
        return x.exp().sum(-1)
    return x.cos()


def test_graph_breaks_and_the_latest_run():
    compiled = torch.compile(broken, backend="fusewright", dynamic=True)
    assert "No compiled code" in str(fusewright.last_run(compiled))
    for x, last_ops in [
        (torch.ones(3, 7), ["exp", "sum"]),
        (-torch.ones(5, 7), ["cos"]),
        (torch.ones(9, 8), ["exp", "sum"]),
    ]:
        compiled(x)
        before, latest = fusewright.stats(), fusewright.last_run(compiled)
        assert fusewright.stats() == before
        explained = fusewright.explain(compiled, x)
        assert explained.eager_ops == {"is_nonzero": 1} and not latest.eager_ops
        explained.eager_ops.clear()
        assert latest.kernels[-1].ops == last_ops and str(latest) == str(explained)


@torch.no_grad()
def test_the_latest_run_is_that_of_the_module_asked_about():
    for door in ("jit", "compile"):
        models = [through(door, torch.nn.Sequential(layer)) for layer in (torch.nn.Tanh(), torch.nn.Sigmoid())]
        for size in (10, 20):
            for model in models * 3:
                model(torch.randn(size))
        latest = [fusewright.last_run(model).kernels for model in models]
        assert [(k.ops, k.parameters["sizes"]) for (k,) in latest] == [(["tanh"], "20"), (["sigmoid"], "20")]


def test_a_training_step_leaves_weights_gradients_and_the_optimizer():
    model = torch.nn.Linear(8, 8)
    optimizer, compiled = torch.optim.AdamW(model.parameters()), through("compile", lambda x: model(x).square().mean())

    def step(x):
        optimizer.zero_grad()
        compiled(x).backward()
        optimizer.step()

    def state():
        return model.state_dict(), model.weight.grad, optimizer.state_dict()["state"]

    step(x := torch.randn(4, 8))
    before, latest = copy.deepcopy(state()), fusewright.last_run(compiled)
    assert len(fusewright.explain(step, x).timeline) == len(latest.timeline) > 3
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_an_eager_call_of_our_ops_does_not_pass_for_a_compiled_function():
    def layer(x, residual, weight):
        fusewright.ops.fused_add_rmsnorm(x, residual, weight, 1e-5)
        return x.sin()

    assert "sin" in fusewright.explain(layer, *torch.randn(2, 4, 32), torch.ones(32)).kernels[-1].ops


def test_a_report_holds_no_tensor():
    model = torch.nn.Linear(8, 8).requires_grad_(False)
    report, weight = fusewright.explain(model, torch.randn(1, 8)), weakref.ref(model.weight)
    del model
    gc.collect()
    assert report.entries and weight() is None


def test_profile_finds_where_the_time_goes(device):
    def lopsided(small, a, b):
        return small.sin(), a @ b, (a + b).logcumsumexp(0)

    a, b = torch.randn(2, 512, 512, device=device)
    report = fusewright.profile(lopsided, torch.randn(8, device=device), a, b)
    product = next(entry for entry in report.entries if "mm" in entry.ops)
    assert product.flops == 2 * 512**3 and product.flop_share > product.bandwidth_share > 0
    assert "logcumsumexp" in max(report.entries, key=lambda entry: entry.seconds).ops
    assert 0 < report.host_seconds <= report.seconds and "of FLOP rate" in str(report)


def test_kernels_have_names_in_the_profiler(device):
    compiled, x = fusewright.jit(norm_then_fallback), torch.randn(6, 40, device=device)
    names = [kernel.name for kernel in fusewright.explain(compiled, x).kernels]
    with torch.profiler.profile(acc_events=True) as profiler:
        torch.testing.assert_close(compiled(x), norm_then_fallback(x))
    assert [event.name for event in profiler.events() if event.name.startswith("fw_")] == names
    assert names[0].startswith("fw_row_") and names[1] == "fw_pointwise_add"


@pytest.mark.parametrize("door", ["jit", "compile"])
def test_the_options_for_studying_overhead(door, monkeypatch):
    skipping, x = through(door, lambda x: x.add_(1), skip_launches=True), torch.zeros(9)
    with pytest.warns(fusewright.FusewrightWarning, match="skip_launches"):
        for _ in range(3):
            skipping(torch.zeros(9))
    before = fusewright.stats()
    assert not skipping(x).any() and fusewright.stats() == before

    binds, bind = [], StageRunner.bind
    monkeypatch.setattr(StageRunner, "bind", lambda *args: binds.append(1) or bind(*args))
    for bypass in (False, True):
        compiled = through(door, lambda x: x + 2, bypass_launch_cache=bypass)
        for _ in range(4):
            binds.clear()
            assert compiled(x).eq(2).all()
        assert len(binds) == bypass


def test_the_dump_has_each_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DUMP", str(folder := tmp_path / "with space"))
    fusewright.explain(norm_then_fallback, torch.randn(6, 40))
    stages = [path.read_text() for path in sorted(folder.glob("*norm_then_fallback/*.txt"))]
    assert len(stages) == 5 and all("logcumsumexp" in text for text in stages) and "rsqrt" in stages[1]
    assert sorted(path.name.split("_")[1] for path in folder.glob("kernels/*.cpp")) == ["pointwise", "row"]

    monkeypatch.setenv("FUSEWRIGHT_DUMP", __file__)
    with pytest.warns(fusewright.FusewrightWarning, match="FUSEWRIGHT_DUMP"):
        assert fusewright.explain(norm_then_fallback, torch.randn(6, 40)).kernels


def test_a_product_that_misses_its_template_says_why():
    x, counts = torch.randn(2, 64), torch.randint(1, 9, (2, 64, 64))
    report = fusewright.explain(lambda x, a, b: F.linear(x, (a // b).float()), x, *counts)
    assert "small_product: computing the matrix may fail" in report.kernels[-1].refusals
    assert "computing the matrix may fail" in str(report).partition("Refused templates")[2]

    (call,) = fusewright.explain(F.linear, x.double(), counts[0].double()).fallbacks
    assert "float64" in call.reason


def test_graph_breaks_and_eager_work_are_reported(fresh_dynamo, tmp_path):
    @torch.compiler.disable
    def aside(x):
        return x.cos().cos().view(-1)

    def broken(x):
        return aside(x.sin() * 2).logcumsumexp(0) + 1

    report = fusewright.explain(torch.compile(broken, backend="fusewright"), torch.randn(3, 4))
    ((cause, line),) = report.graph_breaks
    assert "disable" in cause and line == line_of(broken, 1)
    assert report.eager_ops == {"cos": 2} and "2× cos" in str(report) and "2 eager ops" in str(report)
    assert "graph break" in report.html(tmp_path / "report.html").read_text()
    assert not fusewright.explain(norm_then_fallback, torch.randn(6, 40)).eager_ops
