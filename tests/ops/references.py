"""The ops in plain PyTorch and float64, written from their definitions. Each writes in place, as the op does."""

import torch

from fusewright import ops
from tests.support import clone_args, tensors

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
DTYPES = list(TOLERANCES)


def _normed(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def _rotated(x, cos, sin, is_neox):
    """As a product of complex numbers."""
    pairs = torch.stack(x.chunk(2, -1), -1) if is_neox else x.unflatten(-1, (-1, 2))
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin)[:, None])
    return (turned.mT if is_neox else turned).flatten(-2)


def fused_add_rmsnorm(x, residual, weight, eps):
    total = x.double() + residual.double()
    residual.copy_(total)
    x.copy_(_normed(total, weight, eps))


def fused_qk_norm_rope(qkv, hq, hk, hv, size, eps, q_weight, k_weight, base, is_neox, positions, *yarn):
    factor, low, high, attention_factor = yarn or (1, 0, 1, 1)
    pair = torch.arange(size // 2, dtype=torch.float64, device=qkv.device)
    frequency, ramp = base ** (-2 * pair / size), ((pair - low) / (high - low)).clamp(0, 1)
    angle = positions[:, None] * (ramp * frequency / factor + (1 - ramp) * frequency)
    cos, sin = angle.cos() * attention_factor, angle.sin() * attention_factor
    for heads, weight in zip(qkv.unflatten(1, (-1, size)).split([hq, hk, hv], 1), (q_weight, k_weight), strict=False):
        heads.copy_(_rotated(_normed(heads.double(), weight, eps), cos, sin, is_neox))


def apply_rope_with_cos_sin_cache_inplace(positions, query, key, size, cache, is_neox=True):
    cos, sin = cache[positions.clamp(0, len(cache) - 1)].double().chunk(2, -1)
    for x in query, key:
        part = x.unflatten(1, (-1, size))[..., : cache.shape[1]]
        part.copy_(_rotated(part.double(), cos, sin, is_neox))


def logits_bitmask(logits, bitmask, token_mask=None, d2t=None):
    bits = (bitmask[..., None] >> torch.arange(32, device=logits.device) & 1).flatten(1).bool()
    token = torch.arange(logits.shape[1], device=logits.device) + (0 if d2t is None else d2t)
    kept = bits[:, token % bits.shape[1]] & (token >= 0) & (token < bits.shape[1])
    logits.masked_fill_(~(kept if token_mask is None else kept | (token_mask == 0)[:, None]), -torch.inf)


def attention_inplace(q, k, v, k_cache, v_cache, table, lengths, starts, output, scale, *options):
    window, soft_cap, sinks = (*options, None, None, None)[:3]
    page_size, group = k_cache.shape[1], q.shape[1] // k.shape[1]
    for pages, length, start, end in zip(table, lengths.tolist(), starts.tolist(), starts[1:].tolist(), strict=False):
        position = torch.arange(length, device=q.device)
        page, slot, new = pages[position // page_size].long(), position % page_size, slice(length - end + start, None)
        k_cache[page[new], slot[new]], v_cache[page[new], slot[new]] = k[start:end], v[start:end]
        keys, values = (cache[page, slot].double().repeat_interleave(group, 1) for cache in (k_cache, v_cache))
        scores = torch.einsum("thd,shd->hts", q[start:end].double(), keys) * scale
        scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
        age = position[new, None] - position
        scores = scores.masked_fill((age < 0) | (age >= (window or length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        weights = (scores - (total if sinks is None else total.logaddexp(sinks.double()[:, None, None]))).exp()
        output[start:end] = torch.einsum("hts,shd->thd", weights, values)


def mla_inplace(q_nope, q_rope, latent, k_rope, cache, *rest):
    q, k, shared = torch.cat([q_nope, q_rope], -1), torch.cat([latent, k_rope], -1), cache[:, :, None]
    attention_inplace(q, k[:, None], latent[:, None], shared, shared[..., : latent.shape[1]], *rest)


def assert_agrees(name, *args, run=None):
    """The op, or `run` in its place, leaves all the memory under its arguments as the reference does."""
    expected = clone_args(args)
    globals()[name](*expected)
    (run or getattr(ops, name))(*args)
    for got, want in zip(tensors(args), tensors(expected), strict=True):
        got, want = (x.new_empty(0).set_(x.untyped_storage()) for x in (got, want))
        tolerance = TOLERANCES.get(got.dtype, 0)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
