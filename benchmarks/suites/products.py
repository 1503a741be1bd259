"""Matrix products, named M x N x K. Shrinking divides M of the two that are bound by arithmetic."""

import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernel_trial import kernel_suite, kernel_workload, shrink_factor
from benchmarks.spec import Settings, Suite


def mm_relu(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b).relu()


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def linear_bias_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def suite(settings: Settings) -> Suite:
    def m(size: int) -> int:
        return max(1, size // shrink_factor(settings))

    workloads = [
        kernel_workload("mm-relu-32x32x32768", mm_relu, (32, 32768), (32768, 32)),
        kernel_workload("mm-relu-32x32x32769", mm_relu, (32, 32769), (32769, 32)),
        kernel_workload("mm-relu-64x64x131072", mm_relu, (64, 131072), (131072, 64)),
        kernel_workload("linear-1x2048x2048", linear, (1, 2048), (2048, 2048)),
        kernel_workload("linear-1x2048x8192", linear, (1, 8192), (2048, 8192)),
        kernel_workload("linear-16x4096x4096", linear, (16, 4096), (4096, 4096)),
        kernel_workload("linear-4096x4096x4096", linear, (m(4096), 4096), (4096, 4096)),
        kernel_workload("linear-bias-gelu-32768x3072x768", linear_bias_gelu, (m(32768), 768), (3072, 768), (3072,)),
    ]
    return kernel_suite(settings, workloads, cuda_peers=("eager", "max-autotune", "jit"))
