"""Complex products, and the kernels that work on pairs."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.frontend.door import steps_of
from tests.support import assert_matches_eager


def by_complex_numbers(x, angles):
    turns = torch.polar(torch.ones_like(angles), angles) * 0.9
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).type_as(x)


def by_stacking(x, angles):
    a, b, cos, sin = x[..., ::2].float(), x[..., 1::2].float(), angles.cos(), angles.sin()
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2).type_as(x)


def operands(device, dtype=torch.float32, tokens=21, pairs=40):
    return torch.randn(tokens, 3, 2 * pairs, device=device).to(dtype), torch.randn(tokens, 1, pairs, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rope", [by_complex_numbers, by_stacking])
def test_interleaved_rope_reads_and_writes_whole_pairs(target, rope, dtype):
    args = operands(target, dtype)
    assert_matches_eager(rope, *args)
    assert "store_pairs" in fusewright.explain(rope, *args).kernels[-1].source


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.int64], ids=str)
def test_pairs_of_any_dtype_and_count(target, dtype):
    def swap(x):
        return torch.stack((x[:, 1::2], x[:, :-1:2]), -1)

    for pairs in (3, 8, 29, 64):
        x = torch.randint(-9, 9, (40, 2 * pairs + 1), device=target).to(dtype)
        assert_matches_eager(swap, x, kernels=1, exact=True)


PAIRED = {
    "twice the same": lambda x, rows: x.repeat_interleave(2, -1),
    "flipped": lambda x, rows: x.unflatten(-1, (-1, 2)).flip(-1) * x[0, :2],
    "padded": lambda x, rows: F.pad(x[..., None], (1, 0), value=3.0),
    "misaligned and in place": lambda x, rows: x[:, 1:-1].unflatten(-1, (-1, 2)).mul_(torch.arange(2, device=x.device)),
    "gathered": lambda x, rows: torch.stack((x[rows], torch.cat((x[:, 5:], x[:, :5]), 1)), -1),
    "scattered": lambda x, rows: x.unflatten(-1, (-1, 2)).index_copy_(0, rows, x[:, ::2, None] * x[0, :2]),
}


@pytest.mark.parametrize("name", PAIRED)
def test_other_work_on_pairs(target, name):
    x, rows = torch.randn(70, 72, device=target), torch.randperm(70, device=target)
    assert_matches_eager(PAIRED[name], x, rows, exact=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda z, w, x: z.T[1:, ::2] * w.T[1:, :1].conj(),
        lambda z, w, x: x * z * 3,
        lambda z, w, x: torch.complex(x, x[0]).clone() * z[2, 3],
        lambda z, w, x: z * torch.polar(x.double().abs(), x.double()),
    ],
    ids=["views", "real factors", "broadcast", "promotion"],
)
def test_complex_results(target, fn):
    z, w = torch.randn(2, 6, 37, dtype=torch.complex64, device=target)
    assert_matches_eager(fn, z.clone(), w.clone(), torch.randn(6, 37, device=target))


def test_infinities_give_eagers_nans(target):
    values = torch.tensor([0, -1.5, torch.inf, torch.nan], device=target)
    a, b, c, d = torch.cartesian_prod(*[values] * 4).T.contiguous()
    z, w = torch.complex(a, b), torch.complex(c, d)
    assert_matches_eager(lambda z, w, c: [torch.view_as_real(z * x) for x in (w, c)], z, w, c)


def test_other_complex_ops_read_and_write_a_generated_result(target):
    z = torch.randn(5, 9, dtype=torch.complex64, device=target)
    assert_matches_eager(lambda z: (z * z).add_(z).exp() * z, z, kernels=2, fallbacks=2)


def test_gradients_at_changing_lengths(device, fresh_dynamo):
    compiled = torch.compile(by_complex_numbers, backend="fusewright")

    def with_gradient(fn, x, angles):
        y = fn(x, angles)
        return y, torch.autograd.grad(y, x, torch.ones_like(y).cumsum(-1))

    for tokens in (5, 12, 7):
        x, angles = operands(device, tokens=tokens)
        got, launches, fallbacks = steps_of(lambda: with_gradient(compiled, x.requires_grad_(), angles))  # noqa: B023
        torch.testing.assert_close(got, with_gradient(by_complex_numbers, x, angles))
        assert launches and not fallbacks, fusewright.last_run(compiled).fallbacks
