"""How ops are spelled before a graph is cut into forward and backward.

PyTorch's partitioner saves as few bytes as it can, but recomputes only pointwise ops and a few views. It must see
through a softmax to save the narrow logits rather than the wide probabilities, and must see a padded product to save
its operands and its result as they are. A definition that returns NotImplemented leaves its op as it is.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusewright.compat.autograd import pytorch_decompositions
from fusewright.compat.dispatch import has_symbolic_fake
from fusewright.frontend.eager_ops import RESAMPLING

aten: Any = torch.ops.aten

# cuBLAS is several times slower on 16-bit matrices whose rows are not whole 16-byte vectors.
PADDED_DEVICES, VECTOR = {"cuda"}, 8
# A long dimension can afford whole cache lines.
LONG, CACHE_LINE = 4096, 64
# With a shorter dimension, a product takes little longer than the copies that pad it.
MIN_PADDED_SIZE = 128
# A smaller dropout mask is not worth the launch that packs it into bits.
MIN_PACKED_MASK = 1 << 22
# Eight bytes that are each 0 or 1, times this, have them as the bits of the highest byte.
_BYTES_TO_BITS = 0x0102040810204080
_MEAN = 1

# PyTorch's own definitions serve for these.
_SEEN_THROUGH = "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data nll_loss_forward"
# These occur only in training, and have no lowering rule.
_TRAINING_ONLY = """
    _native_batch_norm_legit_functional native_batch_norm_backward _fused_rms_norm_backward
    elu_backward glu_backward hardsigmoid_backward hardswish_backward hardtanh_backward log_sigmoid_backward
    mish_backward softplus_backward huber_loss_backward mse_loss_backward smooth_l1_loss_backward
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    ops = [getattr(aten, name) for name in f"{_SEEN_THROUGH} {_TRAINING_ONLY}".split()]
    resampling = [getattr(aten, f"{name}_backward").default for name in RESAMPLING]
    return pytorch_decompositions([*ops, aten.transpose.int]) | {
        aten.detach.default: aten.alias.default,
        aten.native_dropout_backward.default: dropout_backward,
        aten.nll_loss_backward.default: nll_loss_backward,
        aten.nll_loss2d_backward.default: nll_loss_backward,
        aten.hardshrink_backward.default: shrink_backward,
        aten.softshrink_backward.default: shrink_backward,
        **{op: partial(resampling_backward, op) for op in resampling if not has_symbolic_fake(op)},
        aten.mm.default: padded_product,
        aten.addmm.default: padded_addmm,
    }


def shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, grad)


def resampling_backward(op: Any, grad: Tensor, output_size: Any, input_size: Any, *rest: Any) -> Any:
    """PyTorch cannot trace these ops with symbolic sizes, so they are then called from inside an op of ours."""
    if not any(isinstance(size, torch.SymInt) for size in (*grad.shape, *output_size, *input_size)):
        return NotImplemented
    corners = [flag for flag in rest if isinstance(flag, bool)]
    scales = [scale or 0.0 for scale in rest[len(corners) :]]
    return _resampled_gradient(op.overloadpacket.__name__, grad, output_size, input_size, corners, scales)


@torch.library.custom_op("fusewright::resampled_gradient", mutates_args=())
def _resampled_gradient(
    name: str,
    grad: Tensor,
    output_size: Sequence[int],
    input_size: Sequence[int],
    corners: Sequence[bool],
    scales: Sequence[float],
) -> Tensor:
    return getattr(aten, name)(grad, output_size, input_size, *corners, *(x or None for x in scales)).contiguous()


_resampled_gradient.register_fake(lambda name, grad, output_size, input_size, *rest: grad.new_empty(input_size))


def dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Any:
    """The mask goes through bits. Those are the fewest bytes on its way, so they are what is saved."""
    if first_value(mask.numel()) < MIN_PACKED_MASK or mask.dtype != torch.bool or not mask.is_contiguous():
        return NotImplemented
    if not isinstance(mask.shape[-1], int) or mask.shape[-1] % 8:
        return NotImplemented
    bits = (mask.view(torch.int64) * _BYTES_TO_BITS).bitwise_right_shift(56).to(torch.uint8)
    places = torch.arange(8, dtype=torch.int32, device=mask.device)
    kept = (bits.unsqueeze(-1).int().bitwise_right_shift(places) & 1) != 0
    return grad * kept.view(mask.shape) * scale


def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """A comparison, which fuses with its readers, where PyTorch's own definition scatters."""
    dim = min(x.ndim - 1, 1)
    target = target if dim else target.reshape(())
    counts = target != ignored
    share = -(grad / total if reduction == _MEAN else grad)
    if weight is not None:
        share = share * weight.gather(0, torch.where(counts, target, 0).reshape(-1)).reshape(target.shape)
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    chosen = classes == target.unsqueeze(dim)
    return torch.where(chosen, torch.where(counts, share, 0).unsqueeze(dim), 0).contiguous()


def padded_addmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Any:
    return padded_product(a, b, bias, **factors)


def padded_product(a: Tensor, b: Tensor, bias: Tensor | None = None, **factors: Any) -> Any:
    """Zeros lengthen each ragged dimension that is the fastest of an operand or of the result."""
    (m, k), n = a.shape, b.shape[1]
    if (
        a.device.type not in PADDED_DEVICES
        or a.dtype.itemsize != 2
        or min(map(first_value, (m, k, n))) < MIN_PADDED_SIZE
    ):
        return NotImplemented
    more_m = _shortfall(m) if _is_transposed(a) else 0
    more_k = _shortfall(k) if _is_transposed(b) or not _is_transposed(a) else 0
    more_n = _shortfall(n)
    if not (more_m or more_k or more_n):
        return NotImplemented
    a, b = _padded(a, more_m, more_k), _padded(b, more_k, more_n)
    if bias is None:
        return _corner(torch.mm(a, b), m, n)
    if bias.shape == (n,):
        return _corner(torch.addmm(aten.constant_pad_nd(bias, [0, more_n]), a, b, **factors), m, n)
    return _corner(torch.addmm(_padded(bias.expand(m, n), more_m, more_n), a, b, **factors), m, n)


def first_value(size: Any) -> int:
    """What a size is in the first call, without a guard on it. Zero if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0


def _is_transposed(x: Tensor) -> bool:
    return isinstance(x.stride(0), int) and x.stride(0) == 1


def _shortfall(size: Any) -> int:
    return -size % (CACHE_LINE if size >= LONG else VECTOR) if isinstance(size, int) and size % VECTOR else 0


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """In the order of its memory, so that a matrix and its transpose share one copy."""
    if not (rows or columns):
        return x
    if _is_transposed(x):
        return aten.constant_pad_nd(x.t(), [0, rows, 0, columns]).t()
    return aten.constant_pad_nd(x, [0, columns, 0, rows])


def _corner(x: Tensor, rows: Any, columns: Any) -> Tensor:
    """Later views count on eager's strides. The copy costs nothing where it is fused."""
    return x[:rows, :columns].contiguous()
