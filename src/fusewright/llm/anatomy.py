"""What a model keeps between steps, as plain data."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class PagedLayer(NamedTuple):
    """One attention's share of a page."""

    layer: int | None  # the layer of a `transformers` cache that would hold the same, if there is one
    sizes: tuple[tuple[int, ...], ...]  # for one token: of the keys and the values, or of the latents and RoPE's keys
    is_latent: bool
    dtype: torch.dtype

    @property
    def stored_sizes(self) -> tuple[tuple[int, ...], ...]:
        """For each of its tensors. Latent attention keeps both parts in one."""
        return ((sum(size[-1] for size in self.sizes),),) if self.is_latent else self.sizes


class CarriedState(NamedTuple):
    """A convolution's or a recurrence's state, of which each request has one."""

    layer: int
    kind: str  # "conv" or "recurrent", as in the names of the cache's methods
    number: int
    sizes: tuple[int, ...]
    dtype: torch.dtype

    def read(self, cache: Any) -> Tensor:
        return getattr(cache.layers[self.layer], f"{self.kind}_states")[self.number]

    def write(self, cache: Any, value: Tensor) -> None:
        getattr(cache, f"update_{self.kind}_state")(value, self.layer, state_idx=self.number)


@dataclass(frozen=True)
class Anatomy:
    device: torch.device
    paged: tuple[PagedLayer, ...]
    states: tuple[CarriedState, ...]
    fills_caches: bool  # whether the pages and states hold all that a `transformers` cache would
    pads_states: bool  # whether states of zero stay so through tokens whose embeddings are zero
    input_vocabulary: int
    vocabulary: int
    logits_dtype: torch.dtype
    max_positions: float  # a model with a table of positions cannot go past its end
    fixed_rope_length: float

    @property
    def bytes_per_token(self) -> int:
        return sum(math.prod(size) * each.dtype.itemsize for each in self.paged for size in each.sizes)
