"""Every Core ATen op has a rule, or a reason to have none."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright import compat
from fusewright.lower import driver, schema
from tests.support import assert_matches_eager

aten = torch.ops.aten
LEFT_TO_PYTORCH = {
    "a product, for the vendor's library": "convolution convolution_backward _fft_c2r _fft_r2c",
    "random, and must draw what eager draws": "rand randn randperm native_dropout",
    "a size, or the length of a loop, depends on data": "nonzero _embedding_bag",
    "a Python number": "_local_scalar_dense sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous",
    "it updates running statistics": "_native_batch_norm_legit",
    "it runs over a triangle, and a kernel over a box": "_pdist_forward",
}
EXCUSED = {name for names in LEFT_TO_PYTORCH.values() for name in names.split()}


def core_ops():
    names = (name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    ops = [
        getattr(getattr(aten, packet), overload or "default")
        for packet, _, overload in (n.partition(".") for n in names)
    ]
    return [op for op in ops if torch.Tag.core in op.tags]


def is_generated(op):
    """A composite op reaches the compiler as its parts, and a view as a layout."""
    has_rule = op in driver.RULES or op.overloadpacket in driver.RULES
    return has_rule or schema.changes_layout_only(op) or compat.is_composite(op)


def test_every_core_op_is_generated_or_has_a_reason():
    ops = core_ops()
    assert len(ops) > 150
    assert {op.overloadpacket.__name__ for op in ops if not is_generated(op)} <= EXCUSED
    assert not [op for op in ops if op.overloadpacket in driver.RULES and op.overloadpacket.__name__ in EXCUSED]


def pooled_gradient(x):
    window = [3 if x.is_cuda else 2] * 2, [2, 2], [1, 1], [1, 1], False
    pooled, chosen = aten.max_pool2d_with_indices(x, *window)
    return aten.max_pool2d_with_indices_backward(pooled, x, *window, chosen)


def group_norm_gradients(x):
    weight, sizes = x[0, :, 0, 0].contiguous(), (2, 4, 70, 2)
    _, mean, scale = aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
    return aten.native_group_norm_backward(x * x, x, mean, scale, weight, *sizes, [True] * 3)


IMAGE_OPS = {
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :3, :, :2], align_corners=False),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "adaptive_avg_pool_backward": lambda x: aten._adaptive_avg_pool2d_backward(x[..., :3, :4], x),
    "avg_pool_backward": lambda x: aten.avg_pool2d_backward(
        x[..., :4, :5], x, [3, 3], [2, 2], [1, 1], False, False, None
    ),
    "max_pool_backward": pooled_gradient,
    "nearest_backward": lambda x: aten.upsample_nearest2d_backward(x, [7, 10], [2, 4, 7, 5]),
    "fold": lambda x: F.fold(F.unfold(x, 2, padding=1), x.shape[2:], 2, padding=1),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "group_norm_backward": group_norm_gradients,
}


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_image_ops_are_generated(name, target):
    assert_matches_eager(IMAGE_OPS[name], torch.randn(2, 4, 7, 10, device=target), rtol=1e-5, atol=2e-5)


def at_door(door, function):
    return fusewright.jit(function, strict=True) if door == "jit" else torch.compile(function, backend="fusewright")


@pytest.mark.parametrize("door", ["jit", "compile"])
def test_random_ops_follow_the_seed(door, device, fresh_dynamo):
    def noisy(x):
        unused = torch.rand(3, device=x.device)  # noqa: F841
        return F.dropout(x * 2, 0.25) + torch.randn_like(x), torch.randint(9, (5,), device=x.device), x.bernoulli(0.5)

    x, compiled = torch.randn(33, 20, device=device), at_door(door, noisy)
    for seed in (1, 2, 3, 1, 4, 5, 4):
        before, outcomes = fusewright.stats().kernel_launches, []
        for function in (noisy, compiled):
            torch.manual_seed(seed)
            outcomes.append((function(x), function(x), torch.rand(1, device=device)))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert fusewright.stats().kernel_launches > before


@pytest.mark.parametrize("bad", [-1, 5])
@pytest.mark.parametrize(("door", "trains"), [("jit", False), ("compile", False), ("compile", True)])
def test_one_hot_raises_for_a_class_out_of_range(door, trains, bad, fresh_dynamo):
    def weighted(ids, weights):
        return F.one_hot(ids, 5) * weights

    ids, weights = torch.tensor([[0, 4], [2, 3]]).t(), torch.randn(5, requires_grad=trains)
    compiled, before = at_door(door, weighted), fusewright.stats().kernel_launches
    for _ in range(3):
        assert torch.equal(compiled(ids, weights), weighted(ids, weights))
    assert fusewright.stats().kernel_launches > before
    ids[1, 0] = bad
    with pytest.raises(RuntimeError):
        compiled(ids, weights)
