"""What the templates for quantized weights share: which kernels they take, and the members that `codes.cuh` calls."""

import torch

from fusewright.devices.cuda.products.operands import is_constant, write_fetcher, write_prefetcher
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, MAX_INT32_INDEX, Lanes, is_wide
from fusewright.devices.render import C_TYPES, decoder_traits
from fusewright.fusion.decoding import MAX_EXACT, integer_range
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.quantized import MAX_OFFSET, Quantized, find_quantized
from fusewright.plan.assumptions import Assumptions, Refusal

DTYPES = (torch.bfloat16, torch.float16)


def find_codes(kernel: Kernel, sizes: Assumptions) -> Quantized | Refusal:
    if isinstance(found := find_quantized(kernel), Refusal):
        return found
    kernel, product, _, weights = found
    dtype, *others = product.left.dtypes
    if others or dtype not in DTYPES:
        return Refusal("the tensor cores take quantized weights only with activations of 16 bits")
    lanes = Lanes(product.depth[0], ACCESS_BYTES // 2)
    if not all(is_wide(kernel, kernel.ops[weight.codes], lanes, sizes) for weight in weights):
        return Refusal("the codes of a column do not start on a multiple of 16 bytes")
    if not (sizes.at_most(1, product.k) and sizes.at_most(product.k, MAX_INT32_INDEX // 2)):
        return Refusal("its sum is empty, or needs 64 bits")
    for zero in (weight.zero for weight in weights if weight.zero is not None):
        low, high = integer_range(kernel, zero) or (0, torch.inf)
        if kernel.ops[zero].dtype != dtype and max(-low, high) > MAX_EXACT:
            return Refusal("its zeros may not be exact in 16 bits")
    return found


def write_codes(body: Body, found: Quantized) -> None:
    kernel, product, coding, weights = found
    out, ops, lanes = body.out, kernel.ops, body.lanes
    body.use_lanes(Lanes(product.depth[0]))
    (dtype,) = product.left.dtypes
    zeros = [integer_range(kernel, weight.zero) for weight in weights if weight.zero is not None]
    small = coding.bits == 4 and all(
        own and max(abs(end - coding.offset) for end in own) <= MAX_OFFSET for own in zeros
    )
    out.line(f"using Decoder = fw::Decoder<{C_TYPES[dtype]}, {decoder_traits(found)}, {bool(zeros) and small:d}>;")
    tables = [weight.table for weight in weights if weight.table is not None]
    shifts = [weight.shifts for weight in weights if weight.shifts is not None]
    factors = [at for weight in weights for at in weight.factors]
    constant = all(is_constant(kernel, at) for at in (*product.right.positions, *factors, *tables, *shifts))
    gathers = any(ops[weight.codes].operands for weight in weights)
    # Such a scale may be applied in 16 bits, as eager applies it.
    is_narrow = all([ops[at].dtype for at in weight.scales] in ([], [dtype]) for weight in weights)
    out.line(f"static constexpr bool constant = {constant:d}, gathers = {gathers:d}, narrow_scales = {is_narrow:d};")
    out.line(f"static constexpr bool constant_tables = {all(is_constant(kernel, at) for at in (*tables, *shifts)):d};")
    out.line(f"static constexpr int depth_axis = {product.depth[0]};")

    with body.method("const fw::Pack<fw::u32, 4>* codes(int product, Point at)"):
        out.line("at.c[depth_axis] = 0;")
        for number, weight in enumerate(weights):
            with out.block(f"if (product == {number})" * (number < len(weights) - 1)):
                names, _ = body.prepare(ops[weight.codes].operands, {})
                out.line(f"return (const fw::Pack<fw::u32, 4>*){body.pointer(ops[weight.codes], names, False)};")
    if tables:
        with body.method("float entry(int product, int code)"):
            entries = (f"fw::widen(*{body.pointer(ops[at], {ops[at].args[0]: 'code'}, False)})" for at in tables)
            out.line(f"const float entries[] = {{{', '.join(f'float({entry})' for entry in entries)}}};")
            out.line("return entries[product];")
    if shifts:
        with body.method("fw::i64 shift(int product, int field)"):
            out.line("Point at{};\nat.c[depth_axis] = field;\nconstexpr int V = 1;")
            with body.compute(shifts, {}) as values:
                amounts = (f"field * {coding.bits}" if x.shifts is None else values[x.shifts] for x in weights)
                out.line(f"const fw::i64 amounts[] = {{{', '.join(amounts)}}};\nreturn amounts[product];")
            out.line("return 0;")
    held = write_fetcher(body, "FactorLoads", factors)
    write_prefetcher(body, "FactorLoads", [at for at in held if kernel.axes[at]])
    with body.method("void factors(float* scales, float* zeros, const FactorLoads& held, const Point& at)"):
        out.line("constexpr int V = 1;")
        with body.compute(factors, held) as values:
            for number, weight in enumerate(weights):
                out.line(f"scales[{number}] = {' * '.join(values[at] for at in weight.scales) or 1};")
                out.line(f"zeros[{number}] = {0 if weight.zero is None else values[weight.zero]};")
    body.use_lanes(lanes)
