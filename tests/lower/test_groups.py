"""Products in groups, counts of bins and short convolutions, of which experts and hybrid models are made."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusewright
from tests.devices import quantized
from tests.frontend.door import assert_door_matches_eager, steps_of
from tests.support import assert_matches_eager, assert_same, compiled_trace, interpret, schedulers_of

BF16, F32 = torch.bfloat16, torch.float32
CLOSE = {BF16: {"rtol": 3e-2, "atol": 3e-2}, F32: {"rtol": 1e-4, "atol": 1e-4}}
slow = partial(pytest.param, marks=pytest.mark.slow)


def matrices(device, *sizes, dtype=BF16):
    """[..., N, K], scaled so that a product's elements are about 1."""
    return (torch.randn(sizes, device=device) / sizes[-1] ** 0.5).to(dtype)


def templates(fn, *args):
    return [name for name in schedulers_of(compiled_trace(fn, *args)[0]) if name in ("grouped", "matvec", "product")]


def ends_of(counts, device):
    return torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)


@pytest.mark.parametrize(("dtype", "along_depth"), [(BF16, True), slow(BF16, False), slow(F32, True)])
def test_groups_of_any_size(target, dtype, along_depth):
    weights = matrices(target, 7, 72, 136, dtype=dtype).mT
    weights = weights if along_depth else weights.contiguous()
    rows = torch.randn(90, 136, device=target).to(dtype)
    for counts in [0, 1, 33, 0, 16, 40, 0], [0, 0, 0, 90, 0, 0, 0], [12, 13, 13, 13, 13, 13, 13]:
        args = rows, weights, ends_of(counts, target)
        assert_matches_eager(torch._grouped_mm, *args, **CLOSE[dtype])
    assert "grouped" in templates(torch._grouped_mm, *args)


def sorted_experts(x, chosen, shares, gate_up, bias, down):
    experts, order = chosen.flatten().sort()
    ends = torch.histc(experts.float(), len(down), 0, len(down) - 1).cumsum(0, dtype=torch.int32)
    gate, up = (torch._grouped_mm(x[order // chosen.shape[1]], gate_up.mT, ends) + bias[experts]).chunk(2, -1)
    y = torch._grouped_mm(F.silu(gate) * up, down.mT, ends) * shares.flatten()[order, None]
    return torch.empty_like(y).index_copy_(0, order, y).view(*chosen.shape, -1).sum(1)


def gathered_experts(x, chosen, shares, gate_up, bias, down):
    experts, rows = chosen.flatten(), x.repeat_interleave(chosen.shape[1], 0)
    gate, up = (torch.bmm(gate_up[experts], rows[..., None])[..., 0] + bias[experts]).chunk(2, -1)
    y = torch.bmm(down[experts], (F.silu(gate) * up)[..., None])[..., 0] * shares.view(-1, 1)
    return y.view(*chosen.shape, -1).sum(1)


def layer(device, tokens, dtype=BF16):
    shares, chosen = torch.randn(tokens, 8, device=device).softmax(-1).topk(2)
    weights = [matrices(device, 8, *sizes, dtype=dtype) for sizes in [(80, 64), (80,), (64, 40)]]
    return torch.randn(tokens, 64, device=device).to(dtype), chosen, shares.to(dtype), *weights


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("experts", [sorted_experts, gathered_experts])
@pytest.mark.slow
def test_a_layer_of_experts_is_two_products_that_store_no_matrix(target, experts, tokens):
    args = layer(target, tokens)
    assert_matches_eager(experts, *args, **CLOSE[BF16])
    assert set(templates(experts, *args)) in ([{"grouped"}] if tokens > 1 else [{"matvec"}, {"product"}])
    program = compiled_trace(experts, *args)[0].program
    assert sum(len(kernel.find("matmul")) > 0 for step in program.stages[0].steps for kernel in step.kernels) == 2
    assert sorted(memory.nbytes for memory in program.memories)[-3] < 80 * 64 * 2


@pytest.mark.slow
def test_packed_matrices_are_unpacked_as_they_are_read(target):
    def fn(rows, packed, scales, ends):
        nibbles = packed[..., None] >> torch.arange(0, 8, 4, dtype=torch.uint8, device=rows.device) & 15
        weights = ((nibbles.to(BF16) - 8) * scales[..., None, None]).flatten(2)
        return torch._grouped_mm(rows, weights.mT, ends)

    packed = torch.randint(256, (5, 48, 3, 16), dtype=torch.uint8, device=target)
    args = matrices(target, 20, 96), packed, matrices(target, 5, 48, 3) / 4, ends_of([3, 0, 9, 1, 7], target)
    assert_matches_eager(fn, *args, **CLOSE[BF16])
    assert "grouped" in templates(fn, *args)
    assert max(memory.nbytes for memory in compiled_trace(fn, *args)[0].program.memories) == packed.nbytes


@pytest.mark.parametrize(
    ("form", "counts"),
    [("table", [3, 0, 9, 1, 7]), ("fp4", [9, 0, 30, 1, 7]), ("int4", [0, 70, 20, 1, 40]), ("int8", [9] * 5)],
)
@pytest.mark.slow
def test_quantized_experts_are_decoded_in_registers(gpu, form, counts):
    unpack, tensors = getattr(quantized, form)(gpu, BF16, 5 * 80, 384)

    def fn(rows, ends, *tensors):
        stacked = (own.view(5, 80, -1) if len(own) == 400 else own for own in tensors)
        both = torch._grouped_mm(rows, unpack(*stacked).mT, ends)
        return both[:, ::2].sigmoid() * both[:, 1::2]

    args = torch.randn(sum(counts), 384, device=gpu).to(BF16), ends_of(counts, gpu), *tensors
    assert assert_matches_eager(fn, *args, rtol=5e-2, atol=5e-2).std() > 0.2
    (source,) = (each for each in compiled_trace(fn, *args)[0].sources() if each.name.startswith("fw_grouped"))
    assert "fw::Decoder" in source.text


def test_each_row_of_one_token_reads_its_own_matrix(gpu):
    def fn(x, weights, bias, chosen):
        return (torch.bmm(weights[chosen], x.expand(2, -1)[..., None])[..., 0] + bias[chosen]).relu()

    args = matrices(gpu, 1, 1024) * 32, matrices(gpu, 8, 171, 1024), matrices(gpu, 8, 171)
    args += (torch.tensor([7, 2], device=gpu),)
    assert_matches_eager(fn, *args, schedulers=["matvec"], **CLOSE[BF16])


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("experts", [sorted_experts, gathered_experts])
@pytest.mark.slow
def test_a_report_counts_only_the_experts_that_are_read(target, experts, tokens):
    x, chosen, shares, gate_up, bias, down = layer(target, tokens)
    chosen[:] = torch.tensor([6, 1])
    report = fusewright.explain(experts, x, chosen, shares, gate_up, bias, down)
    weights, rows = 2 * (gate_up[0].nbytes + down[0].nbytes), 16 * x.nbytes + 2 * bias.nbytes
    assert weights <= sum(kernel.bytes_moved for kernel in report.kernels if kernel.flops > 4000) <= weights + rows


@pytest.mark.parametrize(("along_depth", "products"), [(True, 2), (False, 1)])
def test_interleaved_gates_are_fused_only_if_their_matrix_is_still_read_in_whole_vectors(along_depth, products):
    def fn(rows, weights, ends):
        both = torch._grouped_mm(rows, weights, ends)
        return both[:, ::2].sigmoid() * both[:, 1::2]

    weights = matrices("cpu", 3, 64, 32).mT
    args = matrices("cpu", 9, 32), weights if along_depth else weights.contiguous(), ends_of([4, 2, 3], "cpu")
    kernels = [kernel for step in compiled_trace(fn, *args)[0].program.stages[0].steps for kernel in step.kernels]
    assert max(len(kernel.find("matmul")) for kernel in kernels) == products


def test_an_expert_that_does_not_exist_is_an_error():
    x, chosen, *rest = layer("cpu", 9)
    run = compiled_trace(gathered_experts, x, chosen, *rest)[1]
    chosen[4, 1] = 8
    with pytest.raises(IndexError):
        run()


def test_the_count_of_rows_may_vary(fresh_dynamo):
    compiled, weights = torch.compile(torch._grouped_mm, backend="fusewright"), matrices("cpu", 8, 32, 64)
    for each in (3, 1, 5):
        args = matrices("cpu", 8 * each, 64), weights.mT, ends_of([each] * 8, "cpu")
        got, _, fallbacks = steps_of(compiled, *args)
        assert_same(got, torch._grouped_mm(*args), **CLOSE[BF16])
        assert not fallbacks


@pytest.mark.slow
def test_jit_serves_any_count_of_rows_in_float32():
    jitted, weights = fusewright.jit(torch._grouped_mm), matrices("cpu", 8, 32, 64, dtype=F32).mT
    for each in (3, 3, 3, 4, 4, 4, 6, 6, 6, 5):
        args = torch.randn(8 * each, 64), weights, ends_of([each] * 8, "cpu")
        got, launches, fallbacks = steps_of(jitted, *args)
        assert_same(got, torch._grouped_mm(*args), **CLOSE[F32])
    assert launches and not fallbacks


@pytest.mark.slow
def test_experts_train(fresh_dynamo):
    x, chosen, shares, *weights = layer("cpu", 12)
    args = x.requires_grad_(), chosen, shares.requires_grad_(), *(each.requires_grad_() for each in weights)
    assert_door_matches_eager(sorted_experts, args, rtol=5e-2, atol=0.15)


@pytest.mark.parametrize(("count", "bins", "low", "high"), [(64, 128, 0, 127), (500, 7, -1.1, 2.3), (3000, 1000, 0, 9)])
def test_histogram(target, count, bins, low, high):
    x = torch.cat([torch.linspace(low, high, bins + 1), torch.randn(count) * high, torch.tensor([torch.nan])])
    assert_matches_eager(lambda x: torch.histc(x, bins, low, high), x.to(target), exact=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("door", ["jit", "dynamo"])
@pytest.mark.slow
def test_bincount_reads_only_its_length_back(door, weighted, device, fresh_dynamo):
    def fn(x, weights):
        return torch.bincount(x, weights if weighted else None, minlength=8).cumsum(0)

    compiled = fusewright.jit(fn) if door == "jit" else torch.compile(fn, backend="fusewright", fullgraph=True)
    weights = torch.arange(20.0, device=device)
    for high in (8, 3, 5, 8, 30, 4):
        x = torch.randint(high, (20,), device=device)
        assert_same(compiled(x, weights), fn(x, weights))
    assert not any("bincount" in call.name for call in fusewright.explain(compiled, x, weights).fallbacks)
    assert steps_of(compiled, x, weights)[1]
    with pytest.raises(RuntimeError):
        compiled(x - 4, weights)


@pytest.mark.parametrize(
    "options", [{}, {"padding": 3}, {"padding": 6, "dilation": 2}, {"stride": 2, "padding": 1}], ids=str
)
def test_a_short_depthwise_convolution_is_elementwise(target, options):
    def fn(x, weight, bias):
        return F.silu(F.conv1d(x.mT, weight, bias, groups=24, **options)[..., :5]).mT.contiguous()

    args = [torch.randn(sizes, device=target) for sizes in [(2, 11, 24), (24, 1, 4), (24,)]]
    assert_same(interpret(fn, *args), fn(*args))
    assert_matches_eager(fn, *args, kernels=1)


@pytest.mark.slow
def test_a_long_convolution_keeps_the_channels_of_a_projection_side_by_side(target):
    def fn(state, x, weight):
        y = F.silu(F.conv1d(torch.cat([state, x.mT], -1), weight, padding=3, groups=32)[..., 4:-3]).mT
        return (y[..., :16] * y[..., 16:]).softmax(-1), y[..., :16].contiguous()

    args = [torch.randn(sizes, device=target) for sizes in [(1, 32, 4), (1, 40, 32), (32, 1, 4)]]
    assert_matches_eager(fn, *args)
    assert compiled_trace(fn, *args)[0].program.stages[0].steps[0].kernels[0].outer == (40, 32)


@pytest.mark.parametrize("form", ["table", "fp4"])
def test_one_token_decodes_the_matrices_that_an_earlier_kernel_chose(gpu, form):
    unpack, (codes, scales, values) = getattr(quantized, form)(gpu, BF16, 8 * 48, 384)

    def fn(x, scores, codes, scales, values):
        chosen = scores.topk(2).indices
        weights = unpack(codes.view(8, 48, -1)[chosen], scales.view(8, 48, -1)[chosen], values)
        return torch.bmm(weights, x.expand(2, -1)[..., None])

    args = torch.randn(1, 384, device=gpu).to(BF16), torch.randn(8, device=gpu), codes, scales, values
    assert_matches_eager(fn, *args, schedulers=["row", "quantized_matvec"], rtol=5e-2, atol=5e-2)
