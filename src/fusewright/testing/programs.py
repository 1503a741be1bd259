"""The programs of the conformance suite. Each names its results, so that a failure says which op is wrong."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Results = dict[str, Tensor]
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -1e-6, 90.0, -90.0, torch.inf, -torch.inf, torch.nan)
_UNARY = "exp exp2 expm1 sigmoid tanh erf erfc sin cos atan asinh sqrt rsqrt log log2 log10 log1p"
_BOUNDED = "tan asin acos atanh sinh cosh"


class DeviceCheck(NamedTuple):
    function: Callable[..., Results]
    inputs: Callable[..., list[Tensor]]  # from a function like `torch.randn` and one call's sizes
    dtype: torch.dtype = torch.float32  # which the device must have
    calls: Sequence[tuple[int, ...]] = ((),)  # with several, the sizes are symbolic
    exact: bool = False
    shift: int = 0  # the elements by which every input is off alignment
    is_basic: bool = False  # whether any code generator must make a kernel of it


def _of(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Callable[..., list[Tensor]]:
    scale = 1 if dtype.is_floating_point else 40
    return lambda randn: [(randn(*shape) * scale).to(dtype) for shape in shapes]


def _special_pairs(dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    """Every pair of special values, then ordinary ones up to a length that is no multiple of any vector's."""

    def inputs(randn: Any) -> list[Tensor]:
        values = torch.tensor(_SPECIAL, device="cpu")
        return [torch.cat([side, randn(1111) * 3]).to(dtype) for side in torch.cartesian_prod(values, values).t()]

    return inputs


def arithmetic(x: Tensor, y: Tensor) -> Results:
    return {
        "a chain": (x + y) * x - y / x,
        "1 / -x": torch.ones_like(x) / -x,
        "maximum": torch.maximum(x, y),
        "minimum": torch.minimum(x, y.abs()),
        "where": torch.where((x < y) | (x == y * y), x.floor(), y.ceil()),
        "comparisons": (x != y) & ~(x >= y),
    }


def functions(x: Tensor, y: Tensor) -> Results:
    small = x.clamp(-0.9, 0.9)
    results = {name: getattr(torch, name)(x) for name in _UNARY.split()}
    results |= {name: getattr(torch, name)(small) for name in _BOUNDED.split()}
    results |= {name: getattr(torch, name)(x, y) for name in ("atan2", "hypot", "copysign", "fmod")}
    return results | {
        "pow": small.abs() ** y.clamp(0, 4),
        "round": x.round(),
        "trunc": x.trunc(),
        "gelu": F.gelu(small),
    }


def wide_functions(x: Tensor, y: Tensor) -> Results:
    return {"exp": x.exp(), "log": y.log(), "sqrt": x.sqrt(), "tanh": y.tanh(), "div": x / y, "times 0.1": x * 0.1}


def integers(x: Tensor, y: Tensor, byte: Tensor) -> Results:
    divisor = y | 1
    return {
        "wrapping": byte * byte - byte.abs() + -byte,
        "bits": (x & y) ^ (x | ~y),
        "shifts": (x << 3) + (y >> 2),
        "floor division": x // divisor,
        "remainder": x % divisor,
        "past 32 bits": x.long() * (1 << 40) + y,
        "casts": byte.to(torch.uint8).to(torch.int16) + (x * 0.25).to(torch.int16) + y.bool(),
    }


def views(x: Tensor, column: Tensor) -> Results:
    steps = torch.arange(x.shape[-1], device=x.device)
    return {
        "broadcast": x + column * steps,
        "transposed": (x.mT + 1).contiguous(),
        "strided": x[1:, ::2, 3:] * 2,
        "flipped": x.flip(1) + x,
        "joined": torch.cat([x, column.expand(3, -1, 1) * 2], -1),
        "padded": F.pad(x, (2, 1, 0, 3), value=7.0),
    }


def writes(x: Tensor, y: Tensor) -> Results:
    old = x * 2
    x[:, 1:-2].add_(y[:, 3:])
    y.mul_(3).sub_(y.amax(1, keepdim=True))
    return {"the old values": old, "the new values": x + y}


def rows(x: Tensor, weight: Tensor) -> Results:
    return {"softmax": x.softmax(-1), "layer_norm": F.layer_norm(x, weight.shape, weight)}


def reductions(x: Tensor) -> Results:
    spoilt = torch.where(x > 3.5, torch.nan, x)
    return {
        "amax with NaN": (spoilt - 9).amax(-1),
        "amin over columns": (spoilt + 9).amin(0),
        "sum over two axes": x.view(5, -1, x.shape[1]).sum((0, 2)),
        "count": (x > 0).sum(-1),
        "argmax": x.argmax(-1),
    }


def long_reductions(x: Tensor) -> Results:
    return {"mean of all": x.mean(), "log_softmax": x[:2, :9001].log_softmax(-1)}


def scans(x: Tensor) -> Results:
    return {"cumsum": x.cumsum(-1), "prod": (1 + x / 16).prod(-1)}


def indexing(table: Tensor, x: Tensor) -> Results:
    chosen = (x[:, 0] * 4).long().clamp(-9, 9)
    table.index_put_((torch.arange(4, device=x.device) * 2,), x[:4])
    return {"gathered": table[chosen] * 2, "accumulated": table.index_add(0, chosen.abs(), x.round()).round()}


def products(x: Tensor, weight: Tensor, bias: Tensor) -> Results:
    return {"one row": F.linear(x[:1], weight, bias).relu(), "many rows": F.linear(x, weight, bias) + 1}


def attention(q: Tensor, k: Tensor, v: Tensor) -> Results:
    return {"attention": F.scaled_dot_product_attention(q, k, v) * 2}


def fallbacks(x: Tensor) -> Results:
    return {"between kernels": (x * 2).t().repeat(1, 100).sort(-1).values[1:] + 1}


def any_sizes(x: Tensor, y: Tensor) -> Results:
    return {"pointwise": x * y + x.shape[1], "rows": (x + y).softmax(-1)}


def _sized(randn: Any, count: int, length: int) -> list[Tensor]:
    return [randn(count, length), randn(length)]


def _integers(randn: Any) -> list[Tensor]:
    return [*_of((777,), (777,), dtype=torch.int32)(randn), (randn(777) * 40).to(torch.int32).to(torch.int8)]


PROGRAMS = {
    "copies": DeviceCheck(lambda x: {"copy": x.t().contiguous()}, _of((5, 7)), exact=True, is_basic=True),
    **{
        f"arithmetic_{str(dtype).removeprefix('torch.')}": DeviceCheck(
            arithmetic, _special_pairs(dtype), dtype, exact=True
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
    },
    "functions": DeviceCheck(functions, _special_pairs(torch.float32)),
    "functions_float64": DeviceCheck(wide_functions, _special_pairs(torch.float64), torch.float64),
    "integers": DeviceCheck(integers, _integers, torch.int8, exact=True),
    "views": DeviceCheck(views, _of((3, 37, 70), (37, 1)), exact=True),
    "writes": DeviceCheck(writes, _of((9, 131), (9, 131)), exact=True),
    "misaligned": DeviceCheck(any_sizes, _of((6, 256), (256,)), shift=1),
    "rows": DeviceCheck(rows, _of((21, 300), (300,))),
    "rows_bfloat16": DeviceCheck(rows, _of((5, 1024), (1024,), dtype=torch.bfloat16), torch.bfloat16),
    "reductions": DeviceCheck(reductions, _of((35, 203))),
    "long_reductions": DeviceCheck(long_reductions, _of((3, 100_003))),
    "scans": DeviceCheck(scans, _of((7, 77))),
    "indexing": DeviceCheck(indexing, lambda randn: [randn(10, 33), randn(20, 33)]),
    "products": DeviceCheck(products, _of((40, 96), (72, 96), (72,))),
    "attention": DeviceCheck(attention, _of((2, 4, 1, 64), (2, 4, 50, 64), (2, 4, 50, 64))),
    "fallbacks": DeviceCheck(fallbacks, _of((9, 13)), exact=True),
    "symbolic_sizes": DeviceCheck(any_sizes, _sized, calls=((6, 40), (17, 33), (1, 1), (0, 8), (2, 5000))),
}
