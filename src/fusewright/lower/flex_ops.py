"""The ops in which a recording of `flex_attention` and of its gradients ends.

The recording holds the score and mask functions as ordinary ops on whole tensors of scores. These ops get the results
of those, and also the products from which they started, so a rule can move all that lies between into an attention. If
no rule applies, the recording still computes the right thing as it stands.

Heads are grouped: q is [B, Hk, G, Sq, D], and the scores and the mask are [B, Hk, G, Sq, Sk]. `blocks` has an entry for
each `block` of queries and keys: 0 if it is hidden, 2 if the mask is true throughout, and else 1.
"""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("fusewright", "FRAGMENT")
_VISIBILITY = "Tensor mask, Tensor? blocks, int[] block"


def _seen(mask: Tensor, blocks: Tensor | None, block: list[int]) -> Tensor:
    if blocks is None:
        return mask
    row, column = (torch.arange(n, device=mask.device) // size for n, size in zip(mask.shape[3:], block, strict=True))
    return mask & (blocks[..., row[:, None], column] != 0)


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, plain: Tensor, scores: Tensor, *visibility: Any) -> Any:
    """The result and the log-sum-exp. `plain` is `scale * q @ k.mT`, and `scores` is made from it."""
    scores = scores.masked_fill(~_seen(*visibility), -torch.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return (weights.to(q.dtype) @ v.to(q.dtype)).contiguous(), scores.logsumexp(-1).contiguous()


def _attend_fake(q: Tensor, k: Tensor, v: Tensor, scale: float, plain: Tensor, *rest: Any) -> Any:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), plain.new_empty(q.shape[:-1])


def _weigh(q: Tensor, k: Tensor, v: Tensor, u: Tensor | None, *rest: Any) -> Tensor:
    """The weighted sums of v, or of k if there is a u. The weights are made from `plain` and `cross`, `u @ v.mT`."""
    _, plain, _, weights, *visibility = rest
    weights = weights.masked_fill(~_seen(*visibility), 0).to(q.dtype)
    return (weights.to(plain.dtype) @ (v if u is None else k).to(plain.dtype)).contiguous()


def _weigh_fake(q: Tensor, k: Tensor, v: Tensor, u: Tensor | None, scale: float, plain: Tensor, *rest: Any) -> Tensor:
    return plain.new_empty((*q.shape[:-1], (v if u is None else k).shape[-1]))


def _define(schema: str, run: Any, fake: Any) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op := getattr(torch.ops.fusewright, name).default, fake, lib=_library)
    return op


_OPERANDS = "Tensor q, Tensor k, Tensor v"
attend = _define(
    f"_flex_attention({_OPERANDS}, float scale, Tensor plain, Tensor scores, {_VISIBILITY}) -> (Tensor, Tensor)",
    _attend,
    _attend_fake,
)
weigh = _define(
    f"_flex_gradient({_OPERANDS}, Tensor? u, float scale, Tensor plain, Tensor? cross, Tensor weights, {_VISIBILITY})"
    " -> Tensor",
    _weigh,
    _weigh_fake,
)
