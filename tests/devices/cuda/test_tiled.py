"""The tiled product: on a Hopper card, or else under emulation."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright import heuristics
from fusewright.devices.cuda.driver.nvrtc import Compiler
from fusewright.heuristics import Tiling
from tests.emulation.offline import OfflineCard
from tests.support import assert_matches_eager, compiled_trace, schedulers_of

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)

CLOSE = {"rtol": 2e-2, "atol": 2e-2}
SMALL, ALTERNATING = Tiling(64, 32, stages=2), Tiling(64, 128, teams=2, cluster=2, stages=3)


@contextmanager
def tiles_of(tiling):
    heuristic = heuristics.register("tiled", device="sm_90", op="mm")(lambda problem: [tiling])
    heuristics.register("tiled", device="sm_90", op="bmm")(heuristic)
    try:
        yield
    finally:
        heuristics.unregister(heuristic)


def normal(device, *sizes, dtype=torch.bfloat16):
    return (torch.randn(sizes, device=device) / 3).to(dtype)


def images(device, *sizes):
    return normal(device, *sizes).contiguous(memory_format=torch.channels_last)


def check(fn, *args, tiling=SMALL, schedulers=("tiled",)):
    with tiles_of(tiling):
        assert_matches_eager(fn, *args, schedulers=list(schedulers), **CLOSE)


@pytest.mark.parametrize(
    "tiling",
    [Tiling(128, 128, teams=2), Tiling(128, 32, teams=2), Tiling(128, 192, team=2, cluster=2, stages=2)],
    ids=str,
)
def test_ragged_tiles_with_an_epilogue(gpu, tiling):
    # Every block takes several tiles.
    m, n = (2900, 2056) if gpu == "cuda" else (270, 328)
    args = normal(gpu, m, 136), normal(gpu, n, 136), normal(gpu, n), normal(gpu, m, n)
    check(lambda x, w, bias, residual: F.gelu(F.linear(x, w, bias)) + residual, *args, tiling=tiling)


@pytest.mark.parametrize("tiling", [SMALL, ALTERNATING, Tiling(128, 64, team=2)], ids=str)
def test_the_last_tile_moves_up_over_its_neighbour(gpu, tiling):
    def fn(x, w, residual, statistics):
        return F.batch_norm(F.linear(x, w), *statistics) + residual

    for rows in (129, 165):
        args = normal(gpu, rows, 72), normal(gpu, 72, 72), normal(gpu, rows, 72), normal(gpu, 4, 72).abs() + 0.5
        check(fn, *args, tiling=tiling)
    with tiles_of(tiling):
        (source,) = compiled_trace(fn, *args)[0].sources()
    assert "overlaps = true" in source.text


@pytest.mark.parametrize("turned", ["a", "b"])
def test_operands_that_run_across_k(gpu, turned):
    a = normal(gpu, 72, 136).t() if "a" in turned else normal(gpu, 136, 72)
    b = normal(gpu, 72, 136) if "b" in turned else normal(gpu, 136, 72).t()
    check(torch.mm, a, b, tiling=ALTERNATING)


def test_batches_of_float16(gpu):
    a, b = normal(gpu, 3, 70, 72, dtype=torch.float16), normal(gpu, 3, 72, 80, dtype=torch.float16)
    check(lambda a, b: torch.bmm(a, b).relu(), a, b)
    check(lambda a, b: torch.bmm(a[:1].expand(3, -1, -1), b), a, b)


def test_several_stores_and_a_row_scale(gpu):
    def fn(x, w, scale):
        y = F.linear(x, w)
        return y, y.float() * scale, y > 100

    check(fn, normal(gpu, 70, 64), normal(gpu, 72, 64), normal(gpu, 70, 1))


@pytest.mark.parametrize("columns", [67, 68])
def test_results_that_are_not_whole_vectors(gpu, columns):
    check(F.linear, normal(gpu, 70, 64), normal(gpu, columns, 64), normal(gpu, columns))


def test_results_in_another_order(gpu):
    x, w = normal(gpu, 2, 40, 64), normal(gpu, 96, 64)
    check(lambda x, w: F.linear(x, w).view(2, 40, 4, 24).transpose(1, 2).contiguous(), x, w)
    check(lambda x, w: F.linear(x, w).view(80, 96).t().contiguous(), x, w)


def test_a_scatter(gpu):
    x, w = normal(gpu, 70, 64), normal(gpu, 72, 64)
    rows = torch.randperm(90, device=gpu)[:70]
    check(lambda x, w, cache, rows: cache.index_copy_(0, rows, F.linear(x, w)), x, w, normal(gpu, 90, 72), rows)


@pytest.mark.parametrize("misaligned", ["x", "xw"])
def test_misaligned_operands(gpu, misaligned):
    x, w = (normal(gpu, 136 * 72 + 1)[name in misaligned :][: 136 * 72].view(136, 72) for name in "xw")
    check(F.linear, x, w, tiling=ALTERNATING)


def test_siblings_share_a_launch(gpu):
    weights = [normal(gpu, columns, 64) for columns in (72, 96, 72)]
    check(lambda x, *weights: [F.linear(x, w) for w in weights], normal(gpu, 70, 64), *weights)


def test_siblings_that_fill_one_wave_together_get_the_same_tiles():
    x, *weights = (torch.zeros(rows, 64, dtype=torch.bfloat16) for rows in (512, 2048, 512, 512))
    (launch,) = OfflineCard((9, 0)).compile(lambda x, *weights: [F.linear(x, w) for w in weights], x, *weights)
    assert launch.geometry.blocks == 96


@pytest.mark.parametrize("norms", [1, 2])
def test_what_depends_on_the_column_alone_is_computed_once_for_a_patch(gpu, norms):
    def fn(x, w, residual, statistics):
        y, other = F.linear(x, w), residual if norms == 1 else F.batch_norm(residual, *statistics.flip(0))
        return (F.batch_norm(y, *statistics) + other).relu()

    args = normal(gpu, 150, 72), normal(gpu, 200, 72), normal(gpu, 150, 200), normal(gpu, 4, 200).abs() + 0.5
    check(fn, *args, tiling=Tiling(128, 128, teams=2))
    with tiles_of(SMALL):
        (source,) = compiled_trace(fn, *args)[0].sources()
    derived, _, stored = source.text.partition("void store(")
    assert derived.count("fw::rsqrt") == norms and "fw::rsqrt" not in stored


def test_a_kernel_has_no_prologue(gpu):
    check(lambda x, w: F.linear(x * 2, w), normal(gpu, 70, 64), normal(gpu, 144, 64), schedulers=["pointwise", "tiled"])


def gated(x, gate, up, *biases):
    return F.silu(F.linear(x, gate, *biases[:1])) * F.linear(x, up, *biases[1:])


@pytest.mark.parametrize("tiling", [SMALL, ALTERNATING, Tiling(128, 192, team=2, cluster=2, stages=2)], ids=str)
def test_partners_share_a_kernel(gpu, tiling):
    m, n = (2900, 2056) if gpu == "cuda" else (150, 168)
    weights, biases = ([normal(gpu, *sizes) for _ in range(2)] for sizes in ((n, 136), (n,)))
    check(gated, normal(gpu, m, 136), *weights, *biases, tiling=tiling)


def test_partners_of_any_layout(gpu):
    x, gate, up = normal(gpu, 72, 72), normal(gpu, 80, 72), normal(gpu, 80 * 72 + 1)[1:].view(80, 72)
    check(gated, x, gate, up, tiling=ALTERNATING)  # only one is misaligned
    check(gated, x, normal(gpu, 72, 80).t(), normal(gpu, 72, 80).t())
    check(lambda *args: gated(*args).t().contiguous(), x, gate, up.clone())
    check(gated, normal(gpu, 200, 72), gate, up.clone())  # more rows than columns


def test_partners_store_what_a_backward_pass_needs(gpu):
    def fn(x, gate, up):
        up, gate = F.linear(x, up), F.linear(x, gate)
        return F.silu(gate) * up, gate, up

    check(fn, normal(gpu, 70, 64), normal(gpu, 144, 64), normal(gpu, 144, 64))


@pytest.mark.parametrize("halves", [lambda y: y.chunk(2, -1), lambda y: (y[:, ::2], y[:, 1::2])])
def test_the_halves_of_one_product_are_partners(gpu, halves):
    def fn(*args):
        gate, up = halves(F.linear(*args))
        return F.gelu(gate) * up

    check(fn, normal(gpu, 70, 64), normal(gpu, 144, 64), normal(gpu, 144))


def test_products_of_other_rows_are_no_partners(gpu):
    x, y, gate, up = (normal(gpu, 72, 64) for _ in range(4))
    check(lambda x, y, g, u: F.silu(x @ g.t()) * (y @ u.t()), x, y, gate, up, schedulers=["tiled", "tiled"])
    check(lambda x, g, u: F.silu(x @ g.t()) * (x @ u.t()).t(), x, gate, up, schedulers=["tiled", "tiled"])

    def upper_and_lower(x, w):
        upper, lower = F.linear(x, w).chunk(2)
        return F.silu(upper) * lower

    check(upper_and_lower, x, gate, schedulers=["tiled", "pointwise"])


def test_a_pointwise_convolution_is_a_product(gpu):
    def bottleneck(x, narrow, wide, mean, variance):
        y = F.conv2d(F.conv2d(x, narrow, mean[:72]).relu(), wide)
        return (F.batch_norm(y, mean, variance) + x).relu()

    x = images(gpu, 2, 80, 9, 7)
    weights = normal(gpu, 72, 80, 1, 1), normal(gpu, 80, 72, 1, 1) / 4
    check(bottleneck, x, *weights, normal(gpu, 80), normal(gpu, 80).abs() + 1, schedulers=["tiled", "tiled"])


@pytest.mark.parametrize(
    ("taps", "geometry", "tiling"),
    [
        ((3, 3), (1, 1), ALTERNATING),
        ((3, 3), (2, 0), SMALL),
        ((1, 1), (2, 0), SMALL),
        ((2, 5), ((3, 1), (0, 4), (1, 2)), Tiling(128, 64, team=2, stages=2)),
    ],
    ids=str,
)
def test_the_windows_of_a_convolution_are_read_from_its_image(gpu, taps, geometry, tiling):
    def fn(x, w, bias):
        return F.conv2d(x, w, bias, *geometry).relu()

    check(fn, images(gpu, 3, 24, 11, 10), images(gpu, 72, 24, *taps) / 4, normal(gpu, 72), tiling=tiling)


def test_windows_may_be_the_columns_and_a_nan_reaches_only_its_own(gpu):
    def fn(x, w):
        return F.conv2d(x, w, padding=1).relu().contiguous()

    args = images(gpu, 2, 8, 9, 8), images(gpu, 40, 8, 3, 3)
    args[0][0, 3, 8, 7] = args[0][1, 0, 4, 0] = torch.nan
    with tiles_of(SMALL):
        compiled, run = compiled_trace(fn, *args)
        torch.testing.assert_close(run().cpu().float(), fn(*(x.cpu().float() for x in args)), equal_nan=True, **CLOSE)
    assert schedulers_of(compiled) == ["tiled"]


def test_windows_serve_any_batch_and_leave_varying_images_to_the_library(gpu, fresh_dynamo):
    def fn(x):
        return F.conv2d(x, w, padding=1).relu()

    def fallbacks(*sizes):
        x, before = images(gpu, *sizes), fusewright.stats()
        torch.testing.assert_close(compiled(x), fn(x), **CLOSE)
        return fusewright.stats().fallback_calls - before.fallback_calls

    w, compiled = images(gpu, 16, 8, 3, 3), torch.compile(fn, backend="fusewright")
    with tiles_of(SMALL):
        assert [fallbacks(batch, 8, 6, 5) for batch in (2, 3, 7)] == [0, 0, 0]
        assert fallbacks(2, 8, 9, 7) == 1


def test_what_is_convolved_is_stored_and_its_padding_is_not(gpu):
    def fn(x, w):
        y = F.conv2d(F.pad(F.silu(x) * x.tanh(), [0, 1, 2, 0]), w).relu()
        return F.max_pool2d(F.conv2d(y, w, padding=1).relu(), 3, 2, 1)

    args = images(gpu, 2, 16, 9, 8), images(gpu, 16, 16, 3, 3) / 2
    check(fn, *args, schedulers=["pointwise", "tiled", "tiled", "pointwise"])


def test_long_windows_in_groups_are_a_product(gpu):
    def fn(x, w, bias):
        return F.gelu(F.conv1d(x.mT, w, bias, padding=16, groups=16)[..., :-1]).mT + x

    args = normal(gpu, 3, 345, 128), normal(gpu, 128, 8, 32) / 4, normal(gpu, 128)
    args[0][1, 0, 9] = torch.nan
    # cuDNN joins narrow groups, so in eager on a GPU the NaN reaches the next group too.
    compiled, run = compiled_trace(fn, *args)
    torch.testing.assert_close(run().cpu().float(), fn(*(x.cpu().float() for x in args)), equal_nan=True, **CLOSE)
    assert schedulers_of(compiled) == ["pointwise", "skinny"]


def test_padding_and_ragged_turns_are_one_pass_after_a_product(gpu):
    x, w = images(gpu, 2, 72, 7, 7), normal(gpu, 80, 72, 1, 1)
    check(lambda x, w: F.pad(F.conv2d(x, w).relu(), [0, 1, 0, 1]), x, w, schedulers=["tiled", "pointwise"])
    check(lambda x, w: F.conv2d(x, w).relu().contiguous(), x, w, schedulers=["tiled", "transpose"])


def test_any_size_at_run_time(gpu, fresh_dynamo):
    fn = torch.compile(lambda x, w: F.linear(x, w).relu(), backend="fusewright", dynamic=True)
    with tiles_of(SMALL), torch.no_grad():
        for m, n, k in [(70, 80, 72), (3, 8, 8), (130, 33, 75)]:
            x, w = normal(gpu, m, k), normal(gpu, n, k)
            torch.testing.assert_close(fn(x, w), F.linear(x, w).relu(), **CLOSE)


def test_partners_and_convolutions_at_any_size(gpu, fresh_dynamo):
    def fn(x, gate, up):
        y = gated(x, gate, up).permute(0, 3, 1, 2)
        return F.conv2d(y, gate[:, :, None, None]).relu()

    compiled, weights = torch.compile(fn, backend="fusewright", dynamic=True), [normal(gpu, 72, 72) for _ in range(2)]
    with tiles_of(SMALL), torch.no_grad():
        for sizes in [(2, 7, 6), (3, 5, 9)]:
            x = normal(gpu, *sizes, 72)
            torch.testing.assert_close(compiled(x, *weights), fn(x, *weights), **CLOSE)
            assert [kernel.scheduler for kernel in fusewright.last_run(compiled).kernels] == ["tiled", "tiled"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests show it")
def test_it_compiles_for_the_card(gpu):
    with tiles_of(ALTERNATING):
        compiled, _ = compiled_trace(gated, normal(gpu, 70, 64), normal(gpu, 72, 64), normal(gpu, 72, 64))
    (source,) = compiled.sources()
    assert Compiler((9, 0)).compile(source.text, source.name)
