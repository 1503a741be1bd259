"""Users' Triton kernels at both doors: on the GPU, or else under Triton's interpreter."""

import warnings

import pytest
import torch
import triton
import triton.language as tl
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

import fusewright
from fusewright import FusewrightWarning
from tests.frontend.door import assert_door_matches_eager, steps_of

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def add_product(x, y, total, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(total + at, tl.load(total + at, inside) + tl.load(x + at, inside) * tl.load(y + at, inside), inside)


def launch_directly(x, y, total):
    add_product[(triton.cdiv(x.numel(), 16),)](x, y, total, x.numel(), BLOCK=16)


@torch.compiler.allow_in_graph
def launch_as_dynamo_would(x, y, total):
    """Dynamo cannot trace a kernel that the interpreter runs, so this makes the call that it would make of one."""
    kernel, constants = kernel_side_table.add_kernel(add_product), kernel_side_table.add_constant_args({"BLOCK": 16})
    arguments = {"x": x, "y": y, "total": total, "count": x.numel()}
    triton_kernel_wrapper_mutation(kernel, constants, [((x.numel() + 15) // 16, 1, 1)], {}, arguments)


launch = launch_directly if DEVICE == "cuda" else launch_as_dynamo_would


def around(launch, x, total):
    before = total * 2
    zeros, twin = torch.zeros_like(x), torch.zeros_like(x)
    launch(x.sin(), x + 1, zeros)
    launch(zeros, x.cos(), total[3:])
    return before, twin - zeros, total + 1


def test_a_kernel_is_a_step_that_writes_in_order():
    compiled = torch.compile(around, backend="fusewright", dynamic=True, fullgraph=True)
    for size in (20, 37):
        x, total = torch.randn(size, device=DEVICE), torch.randn(size + 3, device=DEVICE)
        want = around(launch_directly, x, copy := total.clone())
        got, kernels, fallbacks = steps_of(compiled, launch, x, total)
        torch.testing.assert_close((got, total), (want, copy))
        assert kernels >= 2 and fallbacks == 2


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        launch(x * 1, x * 1, result := torch.zeros_like(x))
        return result

    @staticmethod
    def backward(context, gradient):
        launch(context.saved_tensors[0] * 2, gradient.contiguous() * 1, result := torch.zeros_like(gradient))
        return result


def test_kernels_in_the_forward_and_the_backward_pass():
    x = torch.randn(20, device=DEVICE, requires_grad=True)
    assert_door_matches_eager(lambda x: Square.apply(x.sin()) + 1, (x,))


def test_jit_runs_a_bare_kernel_eagerly_with_one_warning():
    jitted = fusewright.jit(lambda x, total: around(launch_directly, x, total))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            x, total = torch.randn(20, device=DEVICE), torch.randn(23, device=DEVICE)
            want = around(launch_directly, x, copy := total.clone())
            torch.testing.assert_close((jitted(x, total), total), (want, copy))
    (ours,) = [str(each.message) for each in caught if each.category is FusewrightWarning]
    assert "reaches a tensor's memory" in ours and "custom op" in ours


@torch.library.triton_op("users::add_product", mutates_args={"total"})
def registered(x: torch.Tensor, y: torch.Tensor, total: torch.Tensor) -> None:
    kernel = torch.library.wrap_triton(add_product) if DEVICE == "cuda" else add_product
    kernel[(triton.cdiv(x.numel(), 16),)](x, y, total, x.numel(), BLOCK=16)


def test_jit_compiles_around_a_kernel_that_is_an_op():
    jitted = fusewright.jit(lambda x, total: around(registered, x, total), strict=True)
    for _ in range(4):
        x, total = torch.randn(20, device=DEVICE), torch.randn(23, device=DEVICE)
        want = around(launch_directly, x, copy := total.clone())
        got, kernels, fallbacks = steps_of(jitted, x, total)
        torch.testing.assert_close((got, total), (want, copy))
    assert kernels >= 2 and fallbacks == 2


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_an_autotuned_kernel_leaves_the_version_of_what_it_only_reads():
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    tuned = triton.autotune(configs, key=[], restore_value=["total"])(add_product)

    def function(x):
        total = x.cos()
        tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x, total, x.numel())
        return total * 2

    assert_door_matches_eager(function, (torch.randn(999, device=DEVICE),))
