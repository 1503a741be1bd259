"""Declares the ops to PyTorch. An eager call looks up its signature, and only a new one is checked and bound."""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import torch

from fusewright.devices import device_for
from fusewright.errors import Unsupported
from fusewright.ops import checks, eager
from fusewright.runtime.fallbacks import DIRECT_CALLS

# For each op. A server brings a few for every number of tokens.
MAX_SIGNATURES = 4096

_BATCH = "Tensor block_table, Tensor seq_lens, Tensor query_start, Tensor(c!) output, float scale"
_library = torch.library.Library("fusewright", "DEF")

# Gives the function that takes the tensors among these arguments, and any others with their signature.
Binder = Callable[..., Callable[..., Any]]


def _define(name: str, parameters: str, bind: Binder) -> None:
    check = getattr(checks, name)

    @lru_cache(MAX_SIGNATURES)
    def slot(*signature: Any) -> list[Callable[..., Any]]:
        return []

    def bound_for(args: tuple[Any, ...]) -> Callable[..., Any]:
        described = [
            (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, torch.Tensor) else x
            for x in args
        ]
        device = device_for(args[0].device)
        if not (bound := slot(device, torch.is_grad_enabled(), *described)):
            check(*args)
            if device is None:
                raise Unsupported(f"fusewright::{name} runs on the CPU and on CUDA, not on {args[0].device}.")
            bound.append(bind(op, device, *args))
        return bound[0]

    def kernel(*args: Any) -> None:
        bound_for(args)(*[x for x in args if isinstance(x, torch.Tensor)])

    def for_one_signature() -> Callable[..., None]:
        """A program's step always has the same sizes and strides, so only its first call looks them up."""
        found: list[tuple[Callable[..., Any], Callable[..., Any]]] = []

        def call(*args: Any) -> None:
            if not found:
                tensors = itemgetter(*(at for at, x in enumerate(args) if isinstance(x, torch.Tensor)))
                found.append((bound_for(args), tensors))
            run, pick = found[0]
            run(*pick(args))

        return call

    _library.define(f"{name}({parameters}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.fusewright, name).default
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, check, lib=_library)
    DIRECT_CALLS[op] = for_one_signature


_define(
    "fused_add_rmsnorm",
    "Tensor(a!) input, Tensor(b!) residual, Tensor weight, float eps",
    partial(eager.bind, (0, 1)),
)
_define(
    "fused_qk_norm_rope",
    "Tensor(a!) qkv, int num_heads_q, int num_heads_k, int num_heads_v, int head_dim, float eps, Tensor q_weight, "
    "Tensor k_weight, float base, bool is_neox, Tensor position_ids, float factor=1.0, float low=0.0, float high=0.0, "
    "float attention_factor=1.0",
    partial(eager.bind, (0, 10)),
)
_define(
    "apply_rope_with_cos_sin_cache_inplace",
    "Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor cos_sin_cache, bool is_neox=True",
    partial(eager.bind, (0, 1, 2)),
)
_define(
    "logits_bitmask",
    "Tensor(a!) logits, Tensor bitmask, Tensor? token_mask=None, Tensor? d2t=None",
    partial(eager.bind, (0, 1, 2)),
)
_define(
    "attention_inplace",
    f"Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, {_BATCH}, "
    "int? window=None, float? soft_cap=None, Tensor? sinks=None",
    partial(eager.bind_paged, (0, 1, 2, 8)),
)
_define(
    "mla_inplace",
    f"Tensor q_nope, Tensor q_rope, Tensor latent, Tensor k_rope, Tensor(a!) cache, {_BATCH}",
    partial(eager.bind_paged, (0, 1, 2, 3, 8)),
)
