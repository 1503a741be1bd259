"""What a model's layers meet in a step: our attention and masks, through `transformers`' interfaces, and our cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from fusewright import ops

IMPLEMENTATION = "fusewright"
_current: ContextVar["StepCache"] = ContextVar("step")


class MaskRule(NamedTuple):
    """Stands in for a mask. The survey has checked that `allows` is causal, within the window if there is one."""

    allows: Callable[..., Tensor]
    window: int | None


class StepCache(DynamicCache):
    """The cache of one step. Keys and values pass through it to `attend`, which appends them to the pages.

    Recurrent layers keep `transformers`' own cache layers, which the step fills before the model runs.
    """

    def __init__(self, config: Any, pages: Sequence[Sequence[Tensor]], batch: Sequence[Tensor], caps: bool) -> None:
        """`batch` is the table, the lengths and the starts. Without `caps`, a soft-cap on the scores is ignored."""
        super().__init__(config=config)
        self._pages, self._batch, self._caps = iter(pages), batch, caps
        self._latest: tuple[Any, Any, Any] = None, None, None
        self.is_padding: Tensor | None = None  # for each token, if the padding must leave no trace in a recurrence

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Not every model hands its keyword arguments down to its attention, so the cache is found this way."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._latest = layer_idx, key_states, value_states
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The requests of a step have no common length. The survey checks that the result does not depend on it."""
        return 0

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def pages_for(self, layer: int | None, contents: Sequence[Tensor], is_latent: bool) -> Sequence[Tensor]:
        """The pages of the next attention. `layer` is the cache layer that was given these contents, if one was."""
        return next(self._pages)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: MaskRule, **named: Any) -> Tensor:
        """The operands are `[rows, heads, tokens, size]`, and the result is `[rows, tokens, heads, size]`."""
        (layer, first, second), self._latest = self._latest, (None, None, None)
        scale = query.shape[-1] ** -0.5 if named.get("scaling") is None else float(named["scaling"])
        extras = mask.window, named.get("softcap") if self._caps else None, named.get("s_aux")
        q = _flat(query)
        if all(extra is None for extra in extras) and first is not key and _expands_latents(module, first):
            output = self._attend_to_latents(layer, module.kv_b_proj.weight, q, _flat(first), _flat(second), scale)
        else:
            k, v = _flat(key).to(q.dtype), _flat(value).to(q.dtype)
            is_cached = first is key and second is value and k.shape == v.shape
            if narrower := k.shape[-1] - v.shape[-1]:  # the op takes keys and values of one size
                v = F.pad(v, (0, narrower))
            pages = self.pages_for(layer if is_cached else None, (k, v), is_latent=False)
            output = q.new_zeros(q.shape)
            ops.attention_inplace(q, k, v, *pages, *self._batch, output, scale, *extras)
            output = output[..., : value.shape[-1]]
        return output.unflatten(0, (query.shape[0], -1))

    def _attend_to_latents(
        self, layer: int, expansion: Tensor, q: Tensor, latent: Tensor, k_rope: Tensor, scale: float
    ) -> Tensor:
        """The expansion into heads is linear, so it moves from the keys to the queries and from values to results."""
        (pages,) = self.pages_for(layer, (latent, k_rope), is_latent=True)
        plain = q.shape[-1] - k_rope.shape[-1]
        by_head = expansion.unflatten(0, (q.shape[1], -1))
        absorbed = (q[..., :plain].transpose(0, 1) @ by_head[:, :plain]).transpose(0, 1)
        output = absorbed.new_zeros(absorbed.shape)
        ops.mla_inplace(absorbed, q[..., plain:], latent[:, 0], k_rope[:, 0], pages, *self._batch, output, scale)
        return (output.transpose(0, 1) @ by_head[:, plain:].mT).transpose(0, 1)


def _flat(heads: Tensor) -> Tensor:
    flat = heads.transpose(1, 2).flatten(0, 1)
    return flat if flat.stride(-1) == 1 else flat.contiguous()


def _expands_latents(module: Any, latent: Tensor | None) -> bool:
    """Whether this is latent attention: the cache was given one head, which a plain linear layer made into many."""
    linear = getattr(module, "kv_b_proj", None)
    if latent is None or type(linear) is not torch.nn.Linear or linear.bias is not None:
        return False
    return latent.shape[1] == 1 and linear.in_features == latent.shape[-1] and linear.weight.dtype == latent.dtype


def blank_padding(module: Any, args: Any, embeddings: Tensor) -> Tensor:
    """A forward hook for the view's embedding."""
    is_padding = _current.get().is_padding
    return embeddings if is_padding is None else embeddings.masked_fill(is_padding[:, None], 0)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: MaskRule, **named: Any
) -> tuple[Tensor, None]:
    return _current.get().attend(module, query, key, value, attention_mask, **named), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **named: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
