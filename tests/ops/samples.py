"""Arguments for each op."""

from itertools import accumulate

import torch

# For each sequence: the tokens that it has in the cache, and its new ones.
MIXED = ((37, 1), (0, 45), (5, 0), (70, 9), (0, 1))
DECODE = ((37, 1), (0, 1), (150, 1))


def _randn(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def fused_add_rmsnorm(device, dtype, tokens=(5,), hidden=96):
    return *(_randn(device, dtype, *tokens, hidden) for _ in range(2)), _randn(device, dtype, hidden), 1e-6


def fused_qk_norm_rope(device, dtype, tokens=5, size=32, is_neox=True, yarn=()):
    qkv, weights = _randn(device, dtype, tokens, 8 * size), (_randn(device, dtype, size) for _ in range(2))
    return qkv, 4, 2, 2, size, 1e-6, *weights, 10000.0, is_neox, torch.randint(40, (tokens,), device=device), *yarn


def apply_rope_with_cos_sin_cache_inplace(device, dtype, tokens=5, rotary=32, is_neox=True):
    query, key, _ = _randn(device, dtype, tokens, 8 * 32).split([128, 64, 64], 1)
    positions = torch.randint(40, (tokens,), device=device, dtype=torch.int32)
    return positions, query, key, 32, _randn(device, torch.float32, 40, rotary), is_neox


def logits_bitmask(device, dtype, rows=3, vocabulary=200, masks_rows=False, target=None):
    bitmask = torch.randint(-(2**31), 2**31, (rows, -(-(target or vocabulary) // 32)), device=device).int()
    token_mask = (torch.arange(rows, device=device) % 2).int() if masks_rows else None
    d2t = torch.randint(target - vocabulary, (vocabulary,), device=device) if target else None
    return _randn(device, dtype, rows, vocabulary), bitmask, token_mask, d2t


def _batch(device, dtype, sequences, page_size, slot, caches):
    """Shuffled pages. What no sequence has written is NaN, and table entries that none needs are out of range."""
    needed = [-(-(old + new) // page_size) for old, new in sequences]
    owned = torch.randperm(sum(needed) + 1)[1:].split(needed)
    table = torch.nn.utils.rnn.pad_sequence(owned, batch_first=True, padding_value=1 << 20)
    memory = torch.full((sum(needed) + 1, caches, page_size, *slot), torch.nan)
    for pages, (old, _) in zip(owned, sequences, strict=True):
        memory[pages[torch.arange(old) // page_size], :, torch.arange(old) % page_size] = torch.randn(
            old, caches, *slot
        )
    lists = table, [old + new for old, new in sequences], [0, *accumulate(new for _, new in sequences)]
    caches = (x.to(device, dtype).contiguous() for x in memory.unbind(1))
    return *caches, *(torch.as_tensor(x, dtype=torch.int32, device=device) for x in lists)


def attention_inplace(device, dtype, sequences=MIXED, heads=(6, 2), size=32, page_size=8, padding=3):
    tokens = sum(new for _, new in sequences) + padding
    q, k, v = _randn(device, dtype, tokens, heads[0] + 2 * heads[1], size).split([*heads, heads[1]], 1)
    batch = _batch(device, dtype, sequences, page_size, (heads[1], size), 2)
    return q, k, v, *batch, _randn(device, dtype, *q.shape), size**-0.5


def mla_inplace(device, dtype, sequences=MIXED, heads=4, widths=(48, 16), page_size=8, padding=3):
    tokens = sum(new for _, new in sequences) + padding
    queries = _randn(device, dtype, tokens, heads, sum(widths)).split(widths, -1)
    new = _randn(device, dtype, tokens, sum(widths)).split(widths, -1)
    batch = _batch(device, dtype, sequences, page_size, (sum(widths),), 1)
    return *queries, *new, *batch, _randn(device, dtype, *queries[0].shape), sum(widths) ** -0.5
