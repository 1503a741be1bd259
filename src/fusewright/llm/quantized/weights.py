"""A quantized weight. Every checkpoint format is converted to this one, so the kernels meet few forms."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.errors import FusewrightError

# int4 and table: codes of 4 bits in int32 words, from the lowest bits on. int8: int8. fp8: the bytes of float8_e4m3fn,
# as uint8, since `model.to(dtype)` would widen a buffer of floats.
Kind = Literal["int4", "table", "int8", "fp8"]
# Without zeros, an int4 code is stored plus this.
INT4_OFFSET = 8


class QuantizedWeight(torch.nn.Module):
    """A matrix of `[outputs, width]`, or one for each expert. An element is `(value - zero) * scale`.

    Scales and zeros have a column for each group of neighbouring inputs. `order` lists the inputs in the order in which
    they are stored, if that is not their own.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    table: Tensor | None
    order: Tensor | None
    like: Tensor  # empty; it has the dtype of the dense weight, and follows `model.to(dtype)`

    def __init__(
        self,
        kind: Kind,
        width: int,
        dtype: torch.dtype,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        table: Tensor | None = None,
        order: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.kind, self.width = kind, width
        for name, tensor in {"codes": codes, "scales": scales, "zeros": zeros, "table": table, "order": order}.items():
            self.register_buffer(name, None if tensor is None else tensor.contiguous())
        self.register_buffer("like", codes.new_empty(0, dtype=dtype), persistent=False)

    @property
    def group_size(self) -> int:
        return self.width // self.scales.shape[-1]

    def as_stored(self, experts: Any = None) -> Tensor:
        """The dense weight, or that of the chosen experts, with its inputs in the stored order."""
        codes, scales, zeros = (
            x if x is None or experts is None else x[experts] for x in (self.codes, self.scales, self.zeros)
        )
        assert codes is not None and scales is not None
        if self.kind in ("int4", "table"):
            values = nibbles(codes)[..., : self.width]
        else:
            values = codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else codes
        if self.table is not None:
            values = self.table[values]
        elif self.kind == "int4" and zeros is None:
            values = values - INT4_OFFSET
        wide = torch.promote_types(scales.dtype, self.like.dtype)
        groups = values.to(wide).unflatten(-1, (-1, self.group_size))
        if zeros is not None:
            zeros = zeros & 15 if self.kind == "int4" else zeros  # which tells the compiler how small they are
            groups = groups - zeros[..., None].to(wide)
        return (groups * scales[..., None].to(wide)).flatten(-2).to(self.like.dtype)

    def dense(self, experts: Any = None) -> Tensor:
        stored = self.as_stored(experts)
        return stored if self.order is None else stored[..., self.order.argsort()]

    def extra_repr(self) -> str:
        return f"{self.kind}, {[*self.codes.shape[:-1], self.width]}, group_size={self.group_size}"


def nibbles(words: Tensor) -> Tensor:
    """The codes in int32 words, along the last dimension."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & 15).flatten(-2)


def packed(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`. A last word that is not full is padded."""
    pairs = F.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 2))
    return (pairs[..., 0] | pairs[..., 1] << 4).flatten().view(torch.int32).unflatten(0, (*codes.shape[:-1], -1))


def joined(name: str, parts: Sequence[QuantizedWeight], stack: bool) -> QuantizedWeight:
    """One weight with the outputs of all the parts, or with `stack` one that has the parts as its experts."""
    first = parts[0]
    if any(part.order is not None for part in parts):
        raise FusewrightError(f"The experts of {name} have an activation order, which only linear layers may have.")
    if len({(part.kind, part.group_size, part.zeros is None) for part in parts}) > 1:
        raise FusewrightError(f"The experts of {name}, or their gate and up layers, are quantized in different ways.")
    codes, scales, zeros = (
        None if tensors[0] is None else (torch.stack if stack else torch.cat)(tensors)
        for tensors in ([getattr(part, own) for part in parts] for own in ("codes", "scales", "zeros"))
    )
    assert codes is not None and scales is not None
    return QuantizedWeight(first.kind, first.width, first.like.dtype, codes, scales, zeros, first.table)
