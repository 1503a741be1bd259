"""What a recording sees of `flex_attention` and of its backward pass, in place of PyTorch's own definitions.

The functions run on whole tensors of scores, as they do in PyTorch's. `lower/flex_ops.py` says why none of those is
ever stored.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright import compat
from fusewright.compat import higher_order
from fusewright.frontend.eager_strides import memory_order
from fusewright.lower import flex_ops

Function = Callable[..., Any]
LOG2_E = 1 / math.log(2)
# The block size of the mask that PyTorch makes up when none is given.
NO_BLOCKS = 1 << 30
# The gradient of a captured tensor is added up over this many queries at a time.
QUERIES_AT_A_TIME = 512


def _mapped(function: Function, before: int, after: int, buffers: Sequence[Any], outputs: Any = 0) -> Function:
    """A function of one score, for all. It takes scores, then four vectors of positions, then more scores."""
    for dim in reversed(range(4)):
        positions = [0 if other == dim else None for other in range(4)]
        function = torch.vmap(function, (*[0] * before, *positions, *[0] * after, *[None] * len(buffers)), outputs)

    def call(*operands: Any) -> Any:
        with higher_order.indexing_under_vmap():
            return function(*operands, *buffers)

    return call


def _blocks(block_mask: tuple[Any, ...], keys: int) -> Tensor | None:
    """The table of `flex_ops`, from a `BlockMask`'s lists of partial blocks and of full ones."""
    if block_mask[-3] == block_mask[-2] == NO_BLOCKS:
        return None
    counts, listed, full_counts, full_listed = block_mask[2:6]
    number = torch.arange((keys + block_mask[-2] - 1) // block_mask[-2], device=listed.device, dtype=torch.int32)

    def has(counts: Tensor, listed: Tensor) -> Tensor:
        place = torch.arange(listed.shape[-1], device=listed.device, dtype=torch.int32)
        return ((listed[..., None, :] == number[:, None]) & (place < counts[..., None, None])).int().amax(-1)

    table = has(counts, listed)
    return table if full_counts is None else torch.maximum(table, 2 * has(full_counts, full_listed))


class _Scores:
    """The scores of some queries, [B, H, Sq, Sk], before and after the score function."""

    def __init__(self, q: Tensor, k: Tensor, scale: float, rescore: Function, mask: Function, first: int = 0) -> None:
        self.heads = k.shape[1], q.shape[1] // k.shape[1]
        self.wide = torch.float64 if q.dtype == torch.float64 else torch.float32
        self.plain = self.product(q, k) * scale
        self.positions = [torch.arange(size, device=q.device) for size in self.plain.shape]
        self.positions[2] = self.positions[2] + first if first else self.positions[2]
        self.mask = mask(*self.positions)
        self.scores = rescore(self.plain.clone(), *self.positions).to(self.wide)  # it may write to its argument

    def product(self, rows: Tensor, keys: Tensor) -> Tensor:
        return (self.grouped(rows).to(self.wide) @ keys.unsqueeze(2).to(self.wide).mT).flatten(1, 2)

    def grouped(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.heads) if x.shape[1] != 1 else x.unsqueeze(1)

    def shared(self, keys: Tensor) -> Tensor:
        """Keys or values for each sequence of the batch, and for each head of a group."""
        return keys.unsqueeze(2).expand(self.plain.shape[0], -1, self.heads[1], -1, -1)

    def visibility(self, block_mask: tuple[Any, ...]) -> tuple[Any, ...]:
        blocks = _blocks(block_mask, self.plain.shape[3])
        return self.grouped(self.mask), None if blocks is None else self.grouped(blocks), [*map(int, block_mask[-3:-1])]


def _like(x: Tensor, other: Tensor) -> Tensor:
    """With the dtype of `other` and its order in memory, but with contiguous heads. PyTorch promises that layout."""
    order = [*(dim for dim in memory_order(other) if dim != 3), 3]
    return torch.empty_permuted(x.shape, order, dtype=other.dtype, device=x.device).copy_(x)


def forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the log-sum-exp and the highest score in powers of two."""
    if torch.is_autocast_enabled(kind := q.device.type):  # it narrows these three, and leaves the rest alone
        q, k, v = (x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))
    with compat.without_autocast():
        return _forward(q, k, v, *rest)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Function,
    block_mask: tuple[Any, ...],
    scale: float,
    options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    scale = float(scale)
    own = _Scores(q, k, scale, _mapped(score_mod, 1, 0, score_buffers), _mapped(block_mask[-1], 0, 0, mask_buffers))
    operands = own.grouped(q), own.shared(k), own.shared(v), scale, own.grouped(own.plain), own.grouped(own.scores)
    result, log_total = flex_ops.attend(*operands, *own.visibility(block_mask))
    highest = own.scores.masked_fill(~own.mask, -math.inf).amax(-1)
    return _like(result.flatten(1, 2), q), log_total.flatten(1, 2) * LOG2_E, highest * LOG2_E


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    log_total: Tensor,
    grad: Tensor | None,
    grad_log_total: Tensor | None,
    score_mod: Function,
    joint: Function,
    block_mask: tuple[Any, ...],
    scale: float,
    options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
    """`joint` gives the gradients of the score function's arguments, from those and the gradient of its result."""
    scale, grad = float(scale), torch.zeros_like(result) if grad is None else grad.to(q.dtype)
    grad = grad if grad.stride(-1) == 1 else grad.contiguous()
    rescore, mask = _mapped(score_mod, 1, 0, score_buffers), _mapped(block_mask[-1], 0, 0, mask_buffers)
    # A query that sees no key has weights of 0.
    shift = -log_total.masked_fill(log_total == -math.inf, math.inf).unsqueeze(-1)
    mean = (result.to(shift.dtype) * grad.to(shift.dtype)).sum(-1, keepdim=True)
    mean = mean if grad_log_total is None else mean - grad_log_total.unsqueeze(-1) * LOG2_E

    def of_queries(rows: slice) -> tuple[_Scores, Tensor, Tensor, Tensor]:
        """With the product of the gradient and the values, the weights, and the gradient of the scores."""
        own = _Scores(q[:, :, rows], k, scale, rescore, mask, rows.start or 0)
        cross, weights = own.product(grad[:, :, rows], v), shift[:, :, rows].add(own.scores, alpha=LOG2_E).exp2()
        return own, cross, weights, weights * (cross - mean[:, :, rows])

    own, cross, weights, slopes = of_queries(slice(None))
    slopes = _mapped(lambda *args: joint(*args)[0], 1, 1, score_buffers)(own.plain, *own.positions, slopes)
    plain, cross, weights, slopes = map(own.grouped, (own.plain, cross, weights, slopes.to(own.wide)))
    seen, blocks, block = own.visibility(block_mask)
    rows, keys, values, grads = own.grouped(q), own.shared(k), own.shared(v), own.grouped(grad)
    grad_q = flex_ops.weigh(rows, keys, values, grads, scale, plain, cross, slopes, seen, blocks, block)
    # For the other two, keys and queries change places.
    flipped = seen.mT, None if blocks is None else blocks.mT, block[::-1]
    grad_k = flex_ops.weigh(keys, rows, grads, values, scale, plain.mT, cross.mT, slopes.mT, *flipped)
    grad_v = flex_ops.weigh(keys, rows, grads, None, scale, plain.mT, None, weights.mT, *flipped)

    def of_buffers(rows: slice) -> list[Tensor | None]:
        own, _, _, slopes = of_queries(rows)
        positions = own.positions[2][:, None] // block[0], own.positions[3] // block[1]
        visible = (
            own.mask if blocks is None else own.mask & (blocks.flatten(1, 2)[..., positions[0], positions[1]] != 0)
        )
        return _captured_gradients(joint, own, slopes.masked_fill(~visible, 0), score_buffers)

    length = q.shape[2]
    starts = range(0, length, QUERIES_AT_A_TIME) if isinstance(length, int) else ()
    totals = of_buffers(slice(0, QUERIES_AT_A_TIME if starts else None))
    for start in starts[1:] if any(total is not None for total in totals) else ():
        pairs = zip(totals, of_buffers(slice(start, start + QUERIES_AT_A_TIME)), strict=True)
        totals = [None if total is None or more is None else total + more for total, more in pairs]
    captured = (_captured(x, total) for x, total in zip(score_buffers, totals, strict=True))
    return _like(grad_q.flatten(1, 2) * scale, q), _summed(grad_k * scale, k), _summed(grad_v, v), tuple(captured)


def _captured(buffer: Any, gradient: Tensor | None) -> Tensor | None:
    """PyTorch promises a contiguous gradient for every captured tensor, even for one that has none."""
    if not isinstance(buffer, Tensor):
        return None
    return buffer.new_zeros(buffer.shape) if gradient is None else buffer.new_empty(buffer.shape).copy_(gradient)


def _summed(gradient: Tensor, shared: Tensor) -> Tensor:
    """The gradient of keys or values, over the heads and the sequences that share them."""
    return _like(gradient.sum(2).sum_to_size(shared.shape), shared)


def _captured_gradients(joint: Function, own: _Scores, slopes: Tensor, buffers: Sequence[Any]) -> list[Tensor | None]:
    wanted: list[int] = []

    def gradients(*args: Any) -> list[Tensor]:
        found = joint(*args)[5:]
        wanted[:] = [at for at, x in enumerate(found) if x is not None]
        return [found[at] for at in wanted] or [torch.zeros((), device=slopes.device)]

    totals = _mapped(gradients, 1, 1, buffers, None)(own.plain, *own.positions, slopes)
    return [totals[wanted.index(at)] if at in wanted else None for at in range(len(buffers))]


DEFINITIONS: dict[str, Function] = {"flex_attention": forward, "flex_attention_backward": backward}


def scatter_into_zeros(sizes: list[int], indices: list[Tensor], values: Tensor) -> Tensor:
    """`higher_order.ZEROS_AND_SCATTER` in ops that have rules. It adds in float32, which has atomic additions."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return wide.new_zeros(sizes).index_put_(tuple(indices), wide, accumulate=True).to(values.dtype)
