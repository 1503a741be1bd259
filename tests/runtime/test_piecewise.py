"""Piecewise graphs: real ones on a GPU, and elsewhere their stand-in."""

import pytest
import torch
import torch.nn.functional as F

import fusewright

SIZES = [4, 16, 40]


@torch.library.custom_op("pieces::mix", mutates_args=["cache", "output"])
def mix(x: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor, output: torch.Tensor) -> None:
    """Like attention, it mixes tokens and writes a cache, so it would show any padding."""
    cache.index_add_(0, slots, x)
    output.copy_(x - x.mean(0))


@pytest.fixture
def place(fresh_dynamo, replaying):
    return replaying


def model(table, weight, cache, between=lambda x: x):
    def step(tokens, slots):
        x = F.embedding(tokens - 1, table)
        for _ in range(2):
            y = F.rms_norm(between(x), (32,)) @ weight
            y = torch.cat([-y[:, 16:], y[:, :16]], 1) + y
            mix(y, slots, cache, mixed := torch.empty_like(y))
            x = x + mixed.tanh()
        return x

    return step


def serve(place, between=lambda x: x, counts=(7, 2, 4, 40, 17, 55, 3)):
    """Compares a stream of steps with eager, and gives the number of graphs that warm-up captured."""
    table, weight = torch.randn(50, 32, device=place), torch.randn(32, 32, device=place) / 6
    caches = [torch.zeros(99, 32, device=place) for _ in range(2)]
    eager, step = (model(table, weight, cache, between) for cache in caches)
    step = torch.compile(step, backend="fusewright", options={"split_at": [mix], "capture_sizes": SIZES})
    start, results = fusewright.stats().graph_captures, []
    for number, count in enumerate(counts):
        args = torch.randint(1, 51, (count,), device=place), torch.randperm(99, device=place)[:count].clone()
        for arg in args:
            torch._dynamo.mark_dynamic(arg, 0)
        with fusewright.capture_piecewise(number == 0):
            results.append((step(*args), eager(*args)))
        if number == 0:
            captured = fusewright.stats().graph_captures - start
    assert fusewright.stats().graph_captures - start == captured
    torch.testing.assert_close(*zip(*results, caches, strict=True), rtol=1e-3, atol=1e-3)
    return captured


def test_padding_reaches_neither_results_nor_caches(place):
    assert serve(place) == 3 * len(SIZES)


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x - x.amax(0),
        lambda x: x + x.flip(0),
        lambda x: x + x.size(0),
        lambda x: x + x[:1],
        lambda x: x.cumsum(0),
    ],
    ids=["reduce", "flip", "count", "first", "scan"],
)
def test_a_stage_that_mixes_tokens_is_never_padded(place, between):
    assert serve(place, between) == len(SIZES)  # only the stage after the last split


def test_nothing_is_captured_unless_allowed(place):
    cache, table = torch.zeros(9, 32, device=place), torch.randn(50, 32, device=place)
    step = fusewright.jit(model(table, table[:32].clone(), cache), options={"split_at": [mix]}, strict=True)
    args, before = (torch.arange(1, 6, device=place),) * 2, fusewright.stats().graph_captures
    expected = [step(*args) for _ in range(8)][0]
    assert fusewright.stats().graph_captures == before
    with fusewright.capture_piecewise(True):
        step(*args)
    assert fusewright.stats().graph_captures == before + 3
    torch.testing.assert_close(step(*args), expected, rtol=1e-3, atol=1e-3)


def test_the_flag_nests_and_is_restored_on_an_exception():
    with pytest.raises(KeyError), fusewright.capture_piecewise(True):
        with fusewright.capture_piecewise(False):
            assert not fusewright.get_capture_piecewise()
        assert fusewright.get_capture_piecewise()
        raise KeyError
    assert not fusewright.get_capture_piecewise()
