"""Sizes and numbers that change from call to call, or depend on data, at the `torch.compile` door."""

import pytest
import torch

from tests.frontend.door import assert_door_matches_eager

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture
def captures_data():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def checked_length(x, n):
    length = n.item()
    torch._check(length >= 1)
    torch._check(length <= x.shape[0])
    return x[:length].softmax(0), torch.arange(length) * length


COUNTED = {
    "checked_length": checked_length,
    "as_a_number": lambda x, n: (x * n.item() + 1, n.item() // 2),
    "as_a_position": lambda x, n: x.narrow(0, 0, 8)[n.item() - 3] * 2,
    "as_a_size": lambda x, n: torch.cat([x.new_ones(n.item(), 5), x]).sum(0),
    "as_a_start": lambda x, n: x[n.item() - 3 :] + 1,
    "as_a_float": lambda x, n: x * (n * 0.5).item(),
    "as_a_truth": lambda x, n: (x + 1, (n > 2).item()),
    "as_padding": lambda x, n: F.pad(x, (0, n.item())).amax(0),
    "in_a_write": lambda x, n: x[: n.item()].mul_(2).sum(),
}


@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("name", COUNTED)
def test_a_number_read_from_a_tensor(name, computed, captures_data):
    """Dynamo guards on the number in an argument, and knows nothing of a computed one."""
    function = (lambda x, n: COUNTED[name](x, n.abs())) if computed else COUNTED[name]
    assert_door_matches_eager(function, *[(torch.randn(8, 5), torch.tensor(n)) for n in (4, 1, 8, 2)])


def test_a_guarded_number_may_decide_a_shape(captures_data):
    def folded(x, n):
        return (x.view(n.item(), -1) + x[: n.item(), None]).squeeze(), n.item() > 2

    assert_door_matches_eager(folded, *[(torch.randn(24), torch.tensor(n)) for n in (4, 1, 8, 2)])


def test_a_failed_check_raises(captures_data):
    compiled = torch.compile(checked_length, backend="fusewright", fullgraph=True)
    compiled(torch.randn(8, 5), torch.tensor(3))
    for length in (0, 9):
        with pytest.raises(RuntimeError):
            compiled(torch.randn(8, 5), torch.tensor(length))


SELECTING = {
    "nonzero": lambda x: ((x > 0).nonzero() * 2).sum(0),
    "nonzero_as_indices": lambda x: x[(x > 0).nonzero(as_tuple=True)].exp(),
    "masked_select": lambda x: (lambda y: y - y.mean())(x.masked_select(x > 0)),
    "unique": lambda x: [y + 1 for y in x.relu().ceil().unique(return_inverse=True, return_counts=True)],
    "two_selections": lambda x: torch.cat([x[x > 0] * 2, x[x < -1], x[0]]).flip(0),
    "outer": lambda x: (x[x > 0][:, None] * x[x < 0]).sum(1),
    "rows": lambda x: F.layer_norm(x[x[:, 0] > 0], (5,)).t() * 2,
    "written_back": lambda x: x.index_put((x > 0,), x[x > 0] * 3),
    "repeated": lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, 0) + 1,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SELECTING)
def test_kernels_follow_a_selection(name, dynamic, captures_data):
    one = -torch.ones(6, 5)
    one[2, 0] = 1
    calls = [(x,) for x in (torch.randn(6, 5), -torch.rand(6, 5), one, torch.rand(6, 5))]
    assert_door_matches_eager(SELECTING[name], *calls, dynamic=dynamic)


NUMBERS = {
    "arithmetic": lambda x, a, n: x * a + n / 3 - (a * 2 + 1) * a,
    "keywords": lambda x, a, n: (x.add(x, alpha=a), F.leaky_relu(x, a), x.clamp(max=a), torch.full((2,), a)),
    "narrow": lambda x, a, n: (x.bfloat16() * a, x.half() + a, x.long() * a, x > a),
    "integers": lambda x, a, n: (x.long() // (n * n + 1), x + n // 2, x + n % 3, x.roll(n, 1), x.tril(n)),
    "returned": lambda x, a, n: (x + 1, a * 2, n + 1, n > 2),
    "rounded": lambda x, a, n: (x * int(a), x * (n // 2.0), x * round(a), x * max(a, n)),
    "fallback": lambda x, a, n: torch.quantile(x, min(abs(a) / 10, 1.0)) + torch.histc(x, 4, -abs(a) - 1, 20),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", NUMBERS)
def test_python_numbers_change(name, dynamic):
    calls = [(torch.randn(4, 6) * 9, a, n) for a, n in ((0.1, 2), (1.7, 5), (-2.3, 3), (0.0, -3), (7.5, -4))]
    assert_door_matches_eager(NUMBERS[name], *calls, dynamic=dynamic)


def test_a_guard_may_equate_the_sizes_of_a_written_input():
    def write_windows(x):
        windows = x[:-1].unfold(1, 2, 2)
        return windows.copy_(x[:-1].reshape(windows.shape) * 2).sum()

    assert_door_matches_eager(write_windows, (torch.randn(5, 12),), (torch.randn(3, 8),), dynamic=True)


@pytest.mark.filterwarnings("error::fusewright.FusewrightWarning")
@pytest.mark.parametrize(("factor", "graphs"), [(1.5, 1), (0.7, 2)])
def test_a_size_scaled_by_a_float(factor, graphs):
    """A factor whose product may round is evaluated by PyTorch, which guards on the result."""

    def fn(x):
        return F.interpolate(x + 1, scale_factor=factor, mode="bilinear") * 2

    seen, backend = [], torch._dynamo.lookup_backend("fusewright")
    compiled = torch.compile(fn, backend=lambda *args: seen.append(args) or backend(*args), dynamic=True)
    for x in (torch.randn(2, 3, 7, 9), torch.randn(2, 3, 10, 13)):
        torch.testing.assert_close(compiled(x), fn(x))
    assert len(seen) == graphs


def test_a_product_over_rows_that_a_mask_keeps(captures_data):
    def fn(x, keep, weight):
        return F.linear(x[keep], weight).softmax(-1)

    x, weight = torch.randn(9, 4), torch.randn(12, 4)
    assert_door_matches_eager(fn, *((x, torch.arange(9) < count, weight) for count in (5, 1, 0)))


def test_a_negative_number_fails_the_check_that_it_is_not(fresh_dynamo):
    def scaled(x):
        count = x.sum().item()
        torch._check(count >= 0)
        return x * count

    compiled = torch.compile(scaled, backend="fusewright", fullgraph=True)
    assert compiled(torch.tensor([1, 2])).tolist() == [3, 6]
    with pytest.raises(RuntimeError, match="is -3, but may not be negative"):
        compiled(torch.tensor([-1, -2]))
