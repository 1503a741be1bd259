"""The getters of the `torch.backends` flags that can change a result. The public properties are ten times slower."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_C: Any = torch._C


def _getters(*names: str) -> tuple[Callable[[], Any], ...]:
    """A flag that this version of PyTorch lacks cannot change either."""
    return tuple(getattr(_C, f"_get_{name}") for name in names if hasattr(_C, f"_get_{name}"))


def _precision(backend: str, op: str) -> Callable[[], str]:
    """`allow_tf32` sets this too, and unlike the getter of that flag it never raises."""
    return partial(_C._get_fp32_precision_getter, backend, op)


def _einsum_settings() -> tuple[Any, ...]:
    return torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy


# For products, and for any other op that is neither elementwise nor a reduction, by the type of its device.
GENERAL_FLAGS = {
    "cpu": (
        *_getters("mkldnn_enabled", "mkldnn_deterministic", "cpu_allow_fp16_reduced_precision_reduction"),
        _precision("mkldnn", "matmul"),
    ),
    "cuda": (
        *_getters("cublas_allow_fp16_accumulation", "blas_preferred_backend"),
        *_getters("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
        _precision("cuda", "matmul"),
    ),
}
# For the ops and functions that have one of these words in their names.
FLAGS_BY_WORD = {
    ("attention", "safe_softmax", "transformer"): (
        *_getters("flash_sdp_enabled", "mem_efficient_sdp_enabled", "math_sdp_enabled", "cudnn_sdp_enabled"),
        *_getters("fa3_sdp_enabled", "overrideable_sdp_enabled", "math_sdp_allow_fp16_bf16_reduction"),
        *_getters("sdp_priority_order"),
        torch.backends.mha.get_fastpath_enabled,
    ),
    ("conv", "rnn", "lstm", "gru", "batch_norm", "instance_norm", "ctc", "grid"): (
        *_getters("cudnn_enabled", "cudnn_deterministic", "cudnn_benchmark", "cudnn_depthwise_kernel"),
        *_getters("nnpack_enabled", "miopen_immediate", "onednn_allow_tf32"),
        *(_precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("conv", "rnn")),
    ),
    ("linalg", "cholesky", "solve", "lu_", "geqrf"): _getters("linalg_preferred_backend"),
    ("einsum",): (_einsum_settings,),
    ("quantized",): _getters("qengine"),
}
