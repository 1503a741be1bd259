"""What is exported and loaded does what the model does, over the whole declared range."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

import fusewright
from fusewright.aot import planning, weights
from tests.aot.models import Fn, Memo, padded_tokens, shift, tiny_bert


def test_bert_at_any_batch_and_length(saved, device):
    model, dims = tiny_bert().to(device), {0: Dim("batch", max=8), 1: Dim("length", max=96)}
    loaded, _ = saved(model, *padded_tokens(2, 80, device), dynamic_shapes=(dims, dims))
    for shape in (2, 80), (1, 1), (1, 7), (8, 96):
        tokens, mask = padded_tokens(*shape, device)
        got, want = loaded(tokens, attention_mask=mask), model(tokens, mask)
        torch.testing.assert_close(dict(got), dict(want), atol=1e-4, rtol=1e-4)
        assert got.pooler_output is got[1]


def test_every_variant_that_the_range_needs_is_saved(saved, gpu):
    _, check = saved(Fn(lambda x: x.softmax(-1)), torch.randn(3, 8, device=gpu), dynamic_shapes=[{1: Dim("n", max=9)}])
    for length in range(1, 10):
        check(torch.randn(3, length, device=gpu))


def test_a_cache_is_updated_in_place_and_can_be_reset(saved, device):
    model, x = Memo().to(device), torch.randn(1, 16, device=device)
    loaded, check = saved(model, x)
    first = loaded(x)
    loaded.state["position"].zero_()
    for _ in range(6):
        check(torch.randn(1, 16, device=device))
    assert loaded.state["position"] == 6 and model.position == 0
    for name in "cache", "position":
        loaded.state[name].zero_()
    assert torch.equal(loaded(x), first)
    with pytest.raises(ValueError, match="x is a buffer that the model writes to"):
        loaded(loaded.state["cache"][:1])


def test_exporting_leaves_captured_tensors_as_they_were(tmp_path):
    count = torch.zeros((), dtype=torch.int64)
    fusewright.export(lambda x: x + count.add_(1), (torch.zeros(2),), tmp_path / "f.fw")
    loaded = fusewright.load(tmp_path / "f.fw")
    assert count == 0 and [loaded(torch.zeros(2))[0] for _ in range(2)] == [1, 2]


def test_a_functionalised_program_still_writes_its_buffers(saved):
    program = torch.export.export(Memo(), (torch.randn(1, 16),)).run_decompositions({})
    loaded, check = saved(program)
    for _ in range(2):
        check(torch.randn(1, 16))
    assert loaded.state["position"] == 2


def test_odd_inputs_are_copied_in_and_back(saved):
    loaded, check = saved(Fn(lambda x, y: x.add_(y).sum()), x := torch.randn(4, 6), x)
    check(torch.randn(6, 4).t(), torch.randn(6).expand(4, 6))
    check(torch.randn(25)[1:].view(4, 6), torch.randn(4, 12)[:, ::2])
    with pytest.raises(ValueError, match="shares its memory"):
        loaded(x, x)


def test_tied_strided_and_complex_weights(saved, monkeypatch):
    monkeypatch.setattr(weights, "MEMBER_BYTES", 1)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Parameter(torch.randn(5, 3).t())
            self.b, self.unused = self.a, nn.Parameter(torch.randn(9))
            self.register_buffer("z", torch.randn(5, dtype=torch.complex128))

        def forward(self, x):
            return (x * self.a + self.b + torch.tensor([1.0, 2, 3, 4, 5])) * self.z.conj() * 2j

    loaded, check = saved(Model(), torch.randn(3, 5))
    check(torch.randn(3, 5))
    assert loaded.state["a"] is loaded.state["b"] and "unused" not in loaded.state


def test_sizes_that_depend_on_data_and_a_custom_op(saved, device):
    def forward(x, n):
        kept = x[x > 0]
        torch._check((count := n.item()) >= 0)
        return shift(kept * 2, 0.5, [1, 2], "it's").sum(), kept.exp(), x.new_ones(count) + 1, kept.shape[0]

    loaded, check = saved(Fn(forward), torch.randn(9, device=device), torch.tensor(3, device=device))
    for x, n in (torch.randn(9), 70), (-torch.ones(9), 0):
        check(x.to(device), torch.tensor(n, device=device))
    with pytest.raises(RuntimeError, match="is negative"):
        loaded(x.to(device), torch.tensor(-1, device=device))


def test_an_op_that_returns_an_input_size_needs_no_check(saved):
    """As attention does on CUDA."""
    with torch.library._scoped_library("aot_sizes", "DEF") as library:
        library.define("measure(Tensor x) -> (Tensor, SymInt)")
        library.impl("measure", lambda x: (x + 1, x.shape[0]), "CompositeExplicitAutograd")
        model = Fn(lambda x: torch.ops.aot_sizes.measure(x)[0] * 2)
        loaded, check = saved(model, torch.randn(3), dynamic_shapes=[{0: Dim("n", max=5)}])
        check(torch.randn(3))
        before = fusewright.stats().fallback_calls
        loaded(torch.randn(4))
        assert fusewright.stats().fallback_calls == before + 1


def test_squeezing_a_dynamic_dimension_gets_a_program_of_its_own(saved):
    _, check = saved(Fn(lambda x: (x + 1).squeeze(0)), torch.randn(3, 4), dynamic_shapes=[{0: Dim("n", max=5)}])
    for rows in 1, 2:
        check(torch.randn(rows, 4))


Pair = collections.namedtuple("Pair", "total size")


@dataclasses.dataclass
class Settings:
    gain: torch.Tensor


torch.export.register_dataclass(Settings, serialized_type_name="tests.aot.Settings")


def test_containers_keywords_and_constants(tmp_path):
    def function(batch, scale, *, settings):
        with torch.autocast("cpu", enabled=False), torch.enable_grad():
            total = batch["x"] * scale + batch["rest"][0] * settings.gain
        return {"pair": Pair(total, total.shape[0]), "nothing": None}

    batch, settings = {"x": torch.randn(3), "rest": [torch.randn(3)]}, Settings(torch.randn(3))
    fusewright.export(function, (batch, 1.5), str(tmp_path / "f.fw"), kwargs={"settings": settings}, mode="Default")
    loaded = fusewright.load(tmp_path / "f.fw")
    got = loaded(dict(reversed(batch.items())), scale=1.5, settings=settings)
    torch.testing.assert_close(got, function(batch, 1.5, settings=settings))
    assert got["pair"].size == 3
    with pytest.raises(ValueError, match="scale was fixed at 1.5"):
        loaded(batch, 2.0, settings=settings)
    with pytest.raises(TypeError, match=r"takes \(batch, scale, settings=\)"):
        loaded(batch, 1.5)
    with pytest.raises(TypeError, match="batch must be a dict with the keys"):
        loaded({"x": batch["x"]}, 1.5, settings=settings)


def test_an_input_outside_the_range_is_named(saved):
    n = Dim("n", min=2, max=10)
    model = Fn(lambda x, y, k: x.view(-1, 2).sum(1) + y + k)
    loaded, check = saved(model, torch.randn(8), torch.randn(4), 5, dynamic_shapes=[{0: 2 * n}, {0: n}, Dim.DYNAMIC])
    check(torch.randn(20), torch.randn(10), 7)
    for x, y, message in [
        (torch.randn(22), torch.randn(11), "Dimension 0 of x is 22, .* range, 4 to 20 in steps of 2"),
        (torch.randn(7), torch.randn(3), "Dimension 0 of x is 7"),
        (torch.randn(8), torch.randn(5), r"y has sizes \[5\], where the export needs \[4\]"),
        (torch.randn(8).double(), torch.randn(4), "x has dtype torch.float64"),
        (torch.randn(8, 1), torch.randn(4), "x has rank 2"),
        (torch.randn(8, device="meta"), torch.randn(4), "x has device meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(x, y, 5)


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim("n")], ids=["found", "declared"])
def test_a_branch_on_a_size_is_checked(saved, dim):
    model = Fn(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    with pytest.warns(UserWarning, match=r"refuses some, such as x.size\(0\) = 7"):
        loaded, check = saved(model, torch.randn(6), dynamic_shapes=[{0: dim}])
    check(torch.randn(3_000))
    with pytest.raises(ValueError, match="outside the exported range"):
        loaded(torch.randn(7))


IN_FLOATS = {
    "quarter": (lambda x: x[:, : int(x.shape[1] * 0.25)] * 2, range(12, 16)),
    "share": (lambda x: x[:, : int(x.shape[1] * 0.3)] * 2, range(14, 17)),
    "root": (lambda x: x + 1 if x.shape[1] ** 0.5 < 4 else x - 1, range(8, 16)),
    "product": (lambda x: x + 1 if x.shape[1] * 0.1 > 1.2 else x - 1, range(12, 25)),  # 12 * 0.1 is just above 1.2
}


@pytest.mark.parametrize("name", IN_FLOATS)
def test_a_condition_computed_in_floats_is_kept(saved, name):
    function, allowed = IN_FLOATS[name]
    with pytest.warns(UserWarning, match="refuses some"):
        loaded, check = saved(Fn(function), torch.randn(2, 14), dynamic_shapes=[{1: Dim("n", min=8, max=24)}])
    for size in range(8, 25):
        if size in allowed:
            check(torch.randn(2, size))
        else:
            with pytest.raises(fusewright.FusewrightError, match="traced for others"):
                loaded(torch.randn(2, size))


@pytest.mark.parametrize("is_small", [lambda m, n: n / 16 < 1, lambda m, n: (m * n) ** 0.5 < 9])
def test_a_condition_in_floats_that_cannot_be_kept_is_refused(saved, is_small):
    model, sizes = Fn(lambda x: x + 1 if is_small(*x.shape) else x - 1), [(Dim("m", max=9), Dim("n", max=64))]
    with pytest.raises(fusewright.FusewrightError, match="computes in floats.*Compute it in integers"):
        saved(model, torch.randn(3, 14), dynamic_shapes=sizes)


def test_too_many_variants_are_refused(saved, gpu, monkeypatch):
    monkeypatch.setattr(planning, "MAX_VARIANTS", 3)
    with pytest.raises(fusewright.FusewrightError, match="more than 3 variants. Give .* narrower ranges"):
        saved(Fn(lambda x: x.softmax(-1)), torch.randn(3, 8, device=gpu), dynamic_shapes=[{1: Dim("n")}])
