"""Short depthwise convolutions along one dimension. They have no sum over channels, so they are elementwise work."""

from collections.abc import Sequence

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise
from fusewright.ir.sizes import Size
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.shapes import constant_pad

MAX_TAPS = 8


@lowers(aten.convolution.default)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    *,
    context: Context,
) -> Value:
    channels, taps = x.sizes[1], weight.sizes[-1]
    is_short = isinstance(taps, int) and taps <= MAX_TAPS and x.ndim == 3 and not transposed
    if not (is_short and weight.sizes[:2] == (channels, 1) and x.dtype.is_floating_point and x.dtype == weight.dtype):
        raise Unsupported("the vendor's library convolves, unless the convolution is short and depthwise")
    assert isinstance(taps, int)
    padded, length = constant_pad(x, [padding[0]] * 2), context.results[0].layout.sizes[2]
    total = None
    for tap in range(taps):
        term = padded.narrow(2, tap * dilation[0], length, stride[0]).to_compute_type()
        factor = weight.narrow(2, tap, 1).squeeze([1]).to_compute_type()
        total = term * factor if total is None else elementwise("fma", term, factor, total)
    assert total is not None
    return total if bias is None else total + bias.unsqueeze(1).to(total.dtype)
