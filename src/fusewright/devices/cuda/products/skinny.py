"""Products with few rows, or few rows and columns, whose time is that of reading their operands.

With large tiles the same template is the general product, for any card, dtype and layout.
"""

from collections.abc import Sequence

import torch

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.blockings import divide_quantized, divide_work
from fusewright.devices.cuda.products.codes import find_codes, write_codes
from fusewright.devices.cuda.products.operands import (
    is_constant,
    write_epilogue,
    write_fetcher,
    write_prefetcher,
)
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, Lanes
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import C_TYPES
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.fusion.product import find_product
from fusewright.fusion.quantized import Quantized
from fusewright.ir.product import Product, Side
from fusewright.ir.sizes import Size, ceil_div, product
from fusewright.plan.assumptions import Assumptions, Refusal

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)
FINISH_THREADS = 256
# A shorter sum leaves most of a block idle, and its rounding does not hide that the tensor cores drop a float32's last
# bit. Such a product goes to the template for one row if it has at most so many terms in all.
MIN_DEPTH, MAX_EXACT_TERMS = 256, 1 << 19
# The mailbox, and the gap that aligns the dynamic shared memory after it.
STATIC_BYTES = 128


def skinny(kernel: Kernel, sizes: Assumptions, card: Card, step: Sequence[Kernel] = ()) -> Part | Refusal:
    """The kernels of a `step` fill the card together, and get blocks of one shape so that they can share a launch."""
    found, quantized = find_product(kernel), find_codes(kernel, sizes)
    if isinstance(found, Refusal):
        return found
    codes, name = 1, "skinny"  # in each element of the right panel
    if isinstance(quantized, Quantized):
        kernel, found, codes, name = (
            quantized.kernel,
            quantized.product,
            16 // quantized.coding.bits,
            "quantized_skinny",
        )
    if not found.rows:
        return Refusal("it has one row")
    if kernel.find(*FOLDS) != kernel.find("matmul"):
        return Refusal("it has a reduction besides its products")
    dtypes = found.left.dtypes | found.right.dtypes
    if len(dtypes) > 1 or not dtypes <= set(DTYPES):
        return Refusal("its operands are not of one dtype that the tensor cores take")
    (dtype,) = dtypes
    is_planned = any(kernel.ops[at].attr for at in kernel.find("matmul"))
    if dtype.itemsize == 4 and not is_planned and _is_tiny(found, sizes):
        return Refusal("it is so small that each row can be multiplied alone, with all bits of a float32")
    if dtype.itemsize == 1 and card.capability < (8, 9):
        return Refusal("the card has no tensor cores for 8-bit floats")
    left = found.left
    if len(set(left.positions)) == 1:
        left = left._replace(positions=left.positions[:1])
    rows, columns, depth, products = found.m, found.n, found.k, len(found.right.positions)

    copied = not found.right.computed
    all_columns = sum(map(_all_columns, step or [kernel]))
    if codes > 1:
        blocking, cluster, groups = divide_quantized(rows, all_columns, depth, codes, products, sizes, card)
    else:
        blocking, cluster, groups = divide_work(rows, all_columns, depth, dtype.itemsize, copied, sizes, card)
    run = blocking.depth // dtype.itemsize
    if products > 1 and codes == 1:  # so that a stage stays as large
        blocking = blocking.halved()
    counts = [kernel.outer[axis] for axis in found.batch]
    counts += [ceil_div(columns, blocking.columns), ceil_div(rows, blocking.rows)]
    tiles = product(counts)
    splits = cluster * (groups or 1)

    body = Body(kernel, Lanes(0), sizes)
    body.out.line(f"using Element = {C_TYPES[dtype]};")
    body.out.line(f"static constexpr int row_axis = {found.rows[0]}, column_axis = {found.columns[0]};")
    body.out.line(f"static constexpr int products = {products}, codes_in_an_element = {codes};")
    body.out.line(f"FW_INLINE float* scratch() const {{ return (float*)p[{len(kernel.buffers)}]; }}")
    share = ceil_div(depth, splits * run) * run
    for getter, size in {"rows": rows, "columns": columns, "depth": depth, "share": share}.items():
        body.getter(getter, size)
    body.getter("groups", groups or 1)
    body.placer("place_tile", [*found.batch, found.columns[0], found.rows[0]], counts)
    body.placer("place_inner", range(len(kernel.outer), len(kernel.extents)))
    stage = write_side(body, "Left", found, left, found.rows, blocking.rows, run)
    stage += write_side(body, "Right", found, found.right, found.columns, blocking.columns, run // codes)
    if isinstance(quantized, Quantized):
        write_codes(body, quantized)
    write_epilogue(body, found, {})

    collected = 4 * products * blocking.deep * blocking.rows * blocking.columns

    def shared(stages: int) -> int:
        return stages * stage + collected if cluster > 1 else max(stages * stage, collected)

    stages = next(
        (count for count in range(blocking.stages, 1, -1) if shared(count) + STATIC_BYTES <= card.shared_memory), None
    )
    if stages is None:
        return Refusal("its operands do not fit in shared memory")
    geometry = (blocking.rows, blocking.columns, run, stages, blocking.across, blocking.deep, blocking.down, cluster)
    shape = ", ".join(map(str, (*geometry, "true" if groups else "false")))
    threads = 32 * blocking.across * blocking.deep * blocking.down
    first = part(
        "skinny", f"fw::skinny<{shape}>", body, tiles * splits, threads, cluster=cluster, static_bytes=STATIC_BYTES
    )
    if groups:
        sums = tiles * blocking.rows * blocking.columns
        first = first._replace(scratch=4 * products * groups * sums)
        template = f"fw::skinny_finish<{blocking.rows}, {blocking.columns}, {FINISH_THREADS}>"
        second = first._replace(template=template, blocks=sums // 32, threads=FINISH_THREADS, cluster=1)
        # Other blockings share operands between blocks, each of which would prefetch them again.
        first = first._replace(then=second, prefetches=True)
    return first._replace(scheduler=name, shared_bytes=shared(stages), prefetches=first.prefetches or codes > 1)


def _is_tiny(found: Product, sizes: Assumptions) -> bool:
    return not sizes.at_most(MIN_DEPTH, found.k) and sizes.at_most(product(found.extents), MAX_EXACT_TERMS)


def _all_columns(kernel: Kernel) -> Size:
    found = find_product(kernel)
    if isinstance(found, Refusal):
        return 0
    return len(found.right.positions) * found.extent(found.batch + found.columns)


def write_side(body: Body, name: str, found: Product, side: Side, axes: Sequence[int], lines: int, depth: int) -> int:
    """The members that `fw::Panel` calls. Gives the panel's bytes."""
    kernel, ops, out = body.kernel, body.kernel.ops, body.out
    operands, loads = side.positions, found.streams(side, axes[-1:])
    transposed = bool(loads) and loads[0].strides[-1] != 1 and loads[0].strides[axes[-1]] == 1
    itemsize = ops[operands[0]].dtype.itemsize
    transposed &= itemsize > 1  # nothing would turn such fragments
    axis, width = axes[-1] if transposed else len(kernel.extents) - 1, ACCESS_BYTES // itemsize
    while not body.sizes.divides(width, kernel.extents[axis]):
        width //= 2
    body.use_lanes(Lanes(axis, width))
    copied = [at for at in operands if width * itemsize == ACCESS_BYTES and _is_plain(body, at)]
    computed = [at for at in operands if at not in copied]
    held = write_fetcher(body, f"{name}Loads", computed)
    write_prefetcher(body, f"{name}Loads", [load.position for load in loads])
    constant = all(is_constant(kernel, at) for at in operands)
    plain = not computed and not transposed
    traits = f"{len(operands)}, {width}, {str(transposed).lower()}, {str(constant).lower()}, {str(plain).lower()}"
    out.line(f"\nusing {name} = fw::Side<{name}Loads, {traits}>;")
    body.placer(f"place_{name.lower()}", axes)
    out.line(f"FW_INLINE void place_line({name}, Point& at, Index line) const {{ place_{name.lower()}(at, line); }}")
    if plain:
        with body.method(f"const Element* source({name}, int operand, const Point& at)"):
            names, _ = body.prepare([arg for at in operands for arg in ops[at].args], {})
            pointers = ", ".join(body.pointer(ops[at], names, False) for at in operands)
            out.line(f"const Element* const sources[] = {{{pointers}}};\nreturn sources[operand];")
    with body.method(f"void put(Element* to, int apart, const {name}Loads& held, const Point& at, bool valid)"):
        out.line(f"constexpr int V = {width};")
        for number, at in enumerate(operands):
            with out.block(""):
                if at in copied:
                    out.line("const Element* from = (const Element*)p[0];")
                    with out.block("if (valid)"):
                        out.line(f"from = {body.pointer(ops[at], body.prepare(ops[at].args, {})[0], False)};")
                    out.line(f"fw::copy_async16(to + {number} * apart, from, valid);")
                else:
                    out.line("float values[V] = {};")
                    with out.block("if (valid)"), body.compute([at], held) as values:
                        out.line(f"values[l] = {values[at]};")
                    out.line(f"fw::store(to + {number} * apart, values);")
    return itemsize * len(operands) * lines * depth


def _is_plain(body: Body, at: int) -> bool:
    op = body.kernel.ops[at]
    return op.kind == "load" and op.mask is None and body.is_wide(op)
