"""A graph with symbolic sizes gets, for each range of them, what a static compile would choose."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright import heuristics
from fusewright.frontend import dynamo
from fusewright.ir.sizes import evaluate, substitute, symbol
from fusewright.program import cases
from fusewright.runtime.compiled import Compiled
from tests.support import compiled_trace

ROWS = (1, 2, 16, 512)


class Mlp(torch.nn.Module):
    def __init__(self, hidden=256, inner=320):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(hidden, inner, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(inner, hidden, bias=False)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def steps(call):
    """How many kernels and library calls a call runs."""
    before = fusewright.stats()
    call()
    after = fusewright.stats()
    return after.kernel_launches - before.kernel_launches, after.fallback_calls - before.fallback_calls


def schedulers(function):
    report = fusewright.last_run(function)
    return [getattr(visit.entry, "scheduler", "library") for visit in report.timeline]


@pytest.fixture
def mlp(target, monkeypatch):
    """Llama's on a card. Elsewhere it is smaller, and is planned as if its weights were as large."""
    monkeypatch.setattr("fusewright.devices.cuda.products.tilings.MAX_DYNAMIC_WEIGHT", 0)
    return (Mlp(2048, 8192) if target == "cuda" else Mlp()).to(target, torch.bfloat16).requires_grad_(False)


def rows(count, mlp):
    return torch.randn(count, mlp.up.in_features, device=mlp.up.weight.device).bfloat16()


@pytest.mark.parametrize("first", [512, 16])
def test_the_door_plans_each_range_whatever_came_first(mlp, first, fresh_dynamo):
    static = torch.compile(lambda x: mlp(x), backend="fusewright", dynamic=False)
    dynamic = torch.compile(lambda x: mlp(x), backend="fusewright")
    for count in (first, *ROWS):
        x = rows(count, mlp)
        static(x)
        if count > 1:
            torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(dynamic(x), mlp(x), atol=3e-2, rtol=3e-2)
        assert schedulers(dynamic) == schedulers(static), count


@pytest.mark.parametrize("example", [512, 16])
def test_a_file_has_a_case_for_each_range(example, tmp_path):
    mlp = Mlp().requires_grad_(False)
    shapes = ({0: torch.export.Dim("rows", min=1, max=512)},)
    fusewright.export(mlp, (torch.randn(example, 256),), tmp_path / "mlp.fw", dynamic_shapes=shapes)
    loaded = fusewright.load(tmp_path / "mlp.fw")
    for count in ROWS:
        x = torch.randn(count, 256)
        torch.testing.assert_close(loaded(x), mlp(x), atol=1e-4, rtol=1e-4)
        static = compiled_trace(
            lambda x, *weights: x + F.silu(x @ weights[0].T).mul(x @ weights[1].T) @ weights[2].T,
            x,
            *(weight.detach() for weight in mlp.parameters()),
        )[1]
        assert steps(lambda x=x: loaded(x)) == steps(static), count


@pytest.fixture
def compiled(monkeypatch, fresh_dynamo):
    """What the door compiles."""
    made = []
    monkeypatch.setattr(dynamo, "Compiled", lambda *args: made.append(Compiled(*args)) or made[-1])
    return made


def programs_for(counts, compiled):
    weight, seen = torch.randn(512, 64), set()
    function = torch.compile(lambda x: x @ weight.T, backend="fusewright", dynamic=True)
    for count in counts:
        x = torch.randn(count, 64)
        torch.testing.assert_close(function(x), x @ weight.T, atol=1e-4, rtol=1e-4)
        seen.add(id(compiled[0].program))
    assert len(compiled) == 1
    return len(seen)


def test_a_heuristic_is_asked_at_one_size_of_each_range(compiled):
    asked = set()
    answer = heuristics.register("blocked")(lambda problem: asked.add(problem.m) or [heuristics.LIBRARY])
    try:
        programs_for([700, 100, 33, 2000, 5000, 20], compiled)
    finally:
        heuristics.unregister(answer)
    assert asked and asked <= {1, 8, 16, 32, 64, 512, 4096}


def test_past_the_limit_one_case_takes_all_sizes(compiled, monkeypatch):
    monkeypatch.setattr(cases, "MAX_RANGES", 1)
    assert programs_for([3, 7, 40, 300, 3000, 2], compiled) == 2


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"), [((70, 70), torch.float64, "float64"), ((131, 131), torch.float32, "many rows")]
)
def test_explain_says_why_a_product_has_no_template(gpu, shape, dtype, reason):
    (fallback,) = fusewright.explain(lambda x: x @ x, torch.randn(shape, dtype=dtype, device=gpu)).fallbacks
    assert reason in fallback.reason


def test_substitution_simplifies():
    a, b = symbol("a", 1, 5), symbol("b", 1, 7)
    assert substitute((a * b + 3) // a, {a: 1}) == b + 3
    assert evaluate(substitute(a % 4 + b, {a: b + 1}), {b: 9}) == 11
