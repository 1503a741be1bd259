"""Short depthwise convolutions along one dimension. They have no sum over channels, so they are elementwise work."""

from collections.abc import Sequence

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, concat, elementwise, make
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import AVOIDABLE
from fusewright.ir.sizes import Size, hint
from fusewright.lower.origins import original
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.shapes import constant_pad

MAX_TAPS = 8
# In a decode step the input is a state joined to one new token. Each tap of one result then lies in one of the two, and
# is read from there.
MAX_SEPARATE_RESULTS = 2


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
    padded, length = constant_pad(x, [padding[0]] * 2), context.results[0].layout.sizes[2]

    def results(first: int, count: Size) -> Value:
        def terms(tap: int) -> list[Value]:
            inputs = padded.narrow(2, first * stride[0] + tap * dilation[0], count, stride[0])
            factor = weight.narrow(2, tap, 1).squeeze([1])
            return [original(inputs, context.overwritten).to_compute_type(), factor.to_compute_type()]

        total = elementwise("mul", *terms(0))
        for tap in range(1, hint(taps)):
            total = elementwise("fma", *terms(tap), total)
        return total if bias is None else total + bias.unsqueeze(1).to(total.dtype)

    if isinstance(length, int) and length <= MAX_SEPARATE_RESULTS:
        return concat([results(at, 1) for at in range(length)], 2)
    y, eager = results(0, length), context.results[0]
    if channels == 1 or original(x.narrow(2, x.sizes[2] - 1, 1), context.overwritten).strides[1] != 1:
        return y
    # The channels came side by side, as a projection leaves them, and what follows most likely wants them so too.
    y = y.copy(Layout.dense(y.sizes, (0, 2, 1)), eager.dtype)
    return make("cast", [y], AVOIDABLE, eager.dtype, eager.layout, y.device)
