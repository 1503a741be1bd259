"""What each op requires of its arguments. These are the ops' fake kernels, and run before every new eager signature.

`int(size)` fixes a size that a model fixes anyway, so that it is no symbol in a graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)


class _Checker:
    def __init__(self, op: str, name: str, first: Tensor) -> None:
        self.op, self.first_name, self.device = op, name, first.device
        self.same = (first.dtype,) if first.dtype in FLOATS else FLOATS

    def require(self, holds: Any, message: str) -> None:
        if not holds:
            raise ValueError(f"fusewright::{self.op}: {message}.")

    def tensor(self, name: str, x: Tensor, shape: Sequence[Any], dtypes: Sequence[torch.dtype] = ()) -> Any:
        """A string in `shape` names a size that is free. By default the dtype is the first argument's."""
        if x.device != self.device:
            self.require(False, f"{name} must be on {self.device}, as {self.first_name} is, not on {x.device}")
        if x.dtype not in (dtypes := dtypes or self.same):
            raise TypeError(f"fusewright::{self.op}: {name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}.")
        pairs = zip(x.shape, shape, strict=True)
        if x.ndim != len(shape) or not all(isinstance(wanted, str) or size == wanted for size, wanted in pairs):
            self.require(False, f"{name} must have shape [{', '.join(map(str, shape))}], not {list(x.shape)}")
        return x.shape

    def written(self, **tensors: Tensor) -> None:
        for name, x in tensors.items():
            repeats = any(step == 0 and size > 1 for size, step in zip(x.shape, x.stride(), strict=True))
            self.require(not repeats or x.numel() == 0, f"{name} is written, so it cannot be an expanded tensor")
            tracked = x.requires_grad and torch.is_grad_enabled()
            self.require(not tracked, f"{name} needs a gradient, which this op lacks. Call it under torch.no_grad()")

    def rows(self, **tensors: Tensor) -> None:
        for name, x in tensors.items():
            self.require(x.shape[-1] > 0, f"the last dimension of {name} must not be empty")
            whole = x.stride(-1) == 1 or x.shape[-1] == 1 or x.numel() == 0
            self.require(whole, f"the last dimension of {name} must be contiguous")

    def batch(self, block_table: Tensor, seq_lens: Tensor, query_start: Tensor, scale: float) -> None:
        sequences, _ = self.tensor("block_table", block_table, ("B", "max_pages"), INDICES)
        self.tensor("seq_lens", seq_lens, (sequences,), INDICES)
        self.tensor("query_start", query_start, (sequences + 1,), INDICES)
        self.require(scale > 0, f"scale must be positive, not {scale}")


def fused_add_rmsnorm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    check = _Checker("fused_add_rmsnorm", "input", input)
    shape = check.tensor("input", input, ["hidden"] * max(input.ndim, 1))
    check.tensor("residual", residual, shape)
    check.tensor("weight", weight, (int(shape[-1]),), FLOATS)
    check.written(input=input, residual=residual)


def fused_qk_norm_rope(
    qkv: Tensor,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    base: float,
    is_neox: bool,
    position_ids: Tensor,
    *yarn: float,
) -> None:
    check = _Checker("fused_qk_norm_rope", "qkv", qkv)
    heads = (num_heads_q, num_heads_k, num_heads_v)
    check.require(min(heads) >= 0, f"num_heads_q, num_heads_k and num_heads_v cannot be negative, as in {heads}")
    check.require(head_dim > 0 and head_dim % 2 == 0, f"head_dim must be positive and even, not {head_dim}")
    check.require(base > 0, f"base must be positive, not {base}")
    check.require(not yarn or yarn[0] > 0, "factor must be positive")
    tokens, _ = check.tensor("qkv", qkv, ("T", sum(heads) * head_dim))
    check.tensor("q_weight", q_weight, (head_dim,), FLOATS)
    check.tensor("k_weight", k_weight, (head_dim,), FLOATS)
    check.tensor("position_ids", position_ids, (tokens,), INDICES)
    check.written(qkv=qkv)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    check = _Checker("apply_rope_with_cos_sin_cache_inplace", "query", query)
    check.require(head_size > 0, f"head_size must be positive, not {head_size}")
    tokens, _ = check.tensor("query", query, ("T", "Hq * head_size"))
    check.tensor("key", key, (tokens, "Hk * head_size"))
    for name, x in ("query", query), ("key", key):
        width, _ = int(x.shape[1]), int(x.stride(0))  # fusion must see that slices of one tensor do not overlap
        check.require(width % head_size == 0, f"{name} has {width} columns, which is no multiple of head_size")
    check.tensor("positions", positions, (tokens,), INDICES)
    rows, width = map(int, check.tensor("cos_sin_cache", cos_sin_cache, ("max_position", "rotary_dim"), FLOATS))
    fits = rows > 0 and width % 2 == 0 and width <= head_size
    check.require(fits, f"cos_sin_cache must have rows of an even width up to head_size, not shape {[rows, width]}")
    check.written(query=query, key=key)


def logits_bitmask(
    logits: Tensor, bitmask: Tensor, token_mask: Tensor | None = None, d2t: Tensor | None = None
) -> None:
    check = _Checker("logits_bitmask", "logits", logits)
    rows, vocabulary = check.tensor("logits", logits, ("B", "V"))
    words = -(-int(vocabulary) // 32)
    check.tensor("bitmask", bitmask, (rows, words if d2t is None else "words"), (torch.int32,))
    check.require(bitmask.shape[1] > 0 or words == 0, "bitmask must have at least one word for each row")
    if token_mask is not None:
        check.tensor("token_mask", token_mask, (rows,), (*INDICES, torch.bool))
    if d2t is not None:
        check.tensor("d2t", d2t, (vocabulary,), INDICES)
    check.written(logits=logits)


def attention_inplace(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    output: Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    check = _Checker("attention_inplace", "q", q)
    tokens, query_heads, size = check.tensor("q", q, ("T", "Hq", "D"))
    query_heads, size = int(query_heads), int(size)
    heads = int(check.tensor("k", k, (tokens, "Hk", size))[1])
    check.require(heads > 0 and query_heads % heads == 0, "the number of heads of k must divide that of q")
    check.tensor("v", v, k.shape)
    check.tensor("k_cache", k_cache, ("pages", "page_size", heads, size))
    check.require(int(k_cache.shape[1]) > 0, "the pages of k_cache must not be empty")
    check.tensor("v_cache", v_cache, k_cache.shape)
    check.batch(block_table, seq_lens, query_start, scale)
    check.tensor("output", output, q.shape)
    check.require(window is None or window > 0, f"window must be positive, not {window}")
    check.require(soft_cap is None or 0 < soft_cap < math.inf, f"soft_cap must be positive and finite, not {soft_cap}")
    if sinks is not None:
        check.tensor("sinks", sinks, (query_heads,), FLOATS)
    check.rows(q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, output=output)
    check.written(k_cache=k_cache, v_cache=v_cache, output=output)


def mla_inplace(
    q_nope: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    output: Tensor,
    scale: float,
) -> None:
    check = _Checker("mla_inplace", "q_nope", q_nope)
    tokens, heads, width = check.tensor("q_nope", q_nope, ("T", "H", "C"))
    heads, width = int(heads), int(width)
    rotary = int(check.tensor("q_rope", q_rope, (tokens, heads, "R"))[2])
    check.tensor("latent", latent, (tokens, width))
    check.tensor("k_rope", k_rope, (tokens, rotary))
    check.tensor("cache", cache, ("pages", "page_size", width + rotary))
    check.require(int(cache.shape[1]) > 0, "the pages of cache must not be empty")
    check.batch(block_table, seq_lens, query_start, scale)
    check.tensor("output", output, q_nope.shape)
    check.rows(q_nope=q_nope, q_rope=q_rope, latent=latent, k_rope=k_rope, cache=cache, output=output)
    check.written(cache=cache, output=output)
