"""Products of a few rows and a quantized matrix. They differ from those of `product.py` only in how they multiply."""

from fusewright.devices.cpu.function import MAX_LANES, padded
from fusewright.devices.cpu.product import TILE, FewRows, row_block, rows, why_not_few_rows
from fusewright.devices.render import decoder_traits
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.quantized import Quantized, Weight, find_quantized
from fusewright.fusion.scheduler import Launch
from fusewright.ir.sizes import ceil_div, minimum
from fusewright.plan.assumptions import Assumptions, Refusal

# Up to this many rows, unpacking the weights again for each block of rows costs less than storing them unpacked.
MAX_ROWS = 32


def quantized_product(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if isinstance(found := find_quantized(kernel), Refusal):
        return found
    kernel, product, _, weights = found
    factors = [at for weight in weights for at in weight.factors]
    if not sizes.at_most(product.m, MAX_ROWS):
        return Refusal("it has many rows")
    return why_not_few_rows(kernel, product, factors) or _QuantizedRows(found, sizes).launch()


class _QuantizedRows(FewRows):
    def __init__(self, found: Quantized, sizes: Assumptions) -> None:
        super().__init__(found.kernel, found.product, sizes)
        self.coding, self.weights = found.coding, dict(zip(self.factors, found.weights, strict=True))
        self.f.scheduler = "quantized_product"
        self.f.headers.append("quantized.h")
        self.f.preamble.append(f"using Decoder = fw::Decoder<{decoder_traits(found)}>;")

    def prologue(self) -> None:
        super().prologue()
        f, fields = self.f, 32 // self.coding.bits
        for operand in dict.fromkeys(left for left, _ in self.factors.values()):
            rows(f, f"arranged{operand}", self.row_count, padded(self.roles.k // fields) * (fields + 1))
            f.out.line(f"fw::arrange<Decoder>(arranged{operand}, rows{operand}, {f.extent(self.k)});")

    def multiply(self, matmul: int) -> None:
        f, column, block = self.f, self.column, row_block(self.row_count)
        pitch = padded(minimum(self.kernel.outer[column], TILE)) + MAX_LANES
        rows(f, f"results{matmul}", ceil_div(self.row_count, block) * block, pitch)
        with f.block(""), f.along(None):
            self.define_matrix(self.weights[matmul])
            operands = f"results{matmul}, arranged{self.factors[matmul][0]}, begin{column}, end{column}"
            f.out.line(f"fw::quantized_dots<{block}>({operands}, {f.extent(self.k)}, decoder, codes, scales);")

    def define_matrix(self, weight: Weight) -> None:
        f, ops, column, k = self.f, self.kernel.ops, self.column, self.k
        codes = ops[weight.codes]
        f.hoist([*codes.operands, *weight.factors])
        f.out.line("Decoder decoder;")
        if weight.table is not None:
            table = ops[weight.table]
            with f.block("for (i64 code = 0; code < 16; code++)"):
                f.names[table.args[0]] = "code"
                f.out.line(f"decoder.table[code] = fw::read({f.address(table, table.args)[0]});")
        if weight.shifts is not None:
            with f.block(f"for (i64 i{k} = 0; i{k} < Decoder::fields; i{k}++)", [k]):
                f.hoist([weight.shifts])
                f.out.line(f"decoder.set_shift(i{k}, {f.names[weight.shifts]});")
        with f.block(f"auto codes = [&](i64 i{column}, i64 i{k} = 0) FW_LAMBDA", [column, k], ";"):
            f.hoist(codes.operands)
            f.out.line(f"return (const fw::i32*)((const fw::i16*){f.address(codes, codes.args)[0]});")
        with f.block(f"auto scales = [&](i64 i{column}, i64 i{k}) FW_LAMBDA", [column, k], ";"):
            f.hoist(weight.factors)
            scale = " * ".join(f.names[at] for at in weight.scales) or 1
            zero = 0 if weight.zero is None else f.names[weight.zero]
            f.out.line(f"return fw::Factors<float>{{float({scale}), float({zero})}};")
