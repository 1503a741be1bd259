"""Memory-bound fusions. A name gives the full size; shrinking divides the first dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernel_trial import kernel_suite, kernel_workload, shrink_factor
from benchmarks.spec import Settings, Suite


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    wide = total.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * normed.to(x.dtype), total


def layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return x + y.t()


def groupnorm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


def suite(settings: Settings) -> Suite:
    def n(size: int) -> int:
        return max(1, size // shrink_factor(settings))

    workloads = [
        kernel_workload("bias-gelu-16384x4096", bias_gelu, (n(16384), 4096), (4096,)),
        kernel_workload("swiglu-8192x16384", swiglu, (n(8192), 16384)),
        kernel_workload("rope-8x32x2048x128", rope, (n(8), 32, 2048, 128), (2048, 128), (2048, 128)),
        kernel_workload("add-rmsnorm-16384x4096", add_rmsnorm, (n(16384), 4096), (n(16384), 4096), (4096,)),
        kernel_workload("layernorm-65536x768", layernorm, (n(65536), 768), (768,), (768,)),
        kernel_workload("softmax-16384x4096", softmax, (n(16384), 4096)),
        kernel_workload("softmax-1024x131072", softmax, (n(1024), 131072)),
        kernel_workload("softmax-2048x50257", softmax, (n(2048), 50257)),
        kernel_workload("softmax-435712x77", softmax, (n(435712), 77)),
        kernel_workload("softmax-8x128256", softmax, (n(8), 128256)),
        kernel_workload("column-sum-32768x4096", column_sum, (n(32768), 4096)),
        kernel_workload("transpose-add-8192x8192", transpose_add, (n(8192), 8192), (8192, n(8192))),
        kernel_workload("groupnorm-silu-16x320x64x64", groupnorm_silu, (n(16), 320, 64, 64), (320,), (320,)),
    ]
    return kernel_suite(settings, workloads, cuda_peers=("eager", "inductor", "max-autotune", "fusewright"))
