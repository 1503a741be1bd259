"""Products of a quantized matrix and a vector. As in `matvec.py`, every block computes the vector for itself."""

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.codes import find_codes, write_codes
from fusewright.devices.cuda.products.matvec import static_bytes, write_tiles, write_vector
from fusewright.devices.cuda.products.operands import write_epilogue
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, Lanes
from fusewright.devices.cuda.writing.parts import DYNAMIC_ALIGNMENT, MAX_STATIC_BYTES, Part, part
from fusewright.devices.render import C_TYPES
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.product import find_product
from fusewright.ir.product import Product
from fusewright.ir.sizes import Size, ceil_div
from fusewright.plan.assumptions import Assumptions, Refusal

# As in quantized_matvec.cuh: a strip's columns, the bits of one column in a step, and the zeros before the vector.
STRIP, STEP_BITS, ZERO_BYTES = 16, 512, 256
LANES = 8
MAX_STRIPS = 8
WARPS = (4, 8, 16)
MAX_CHUNKS = 4  # pieces of the vector that a thread holds


class Crew(NamedTuple):
    """A kernel's blocks are as many as can be resident at once.

    With more, each would spend longer on its start than on its strips. With fewer, those that start early would crowd
    onto the multiprocessors that fall idle first.
    """

    warps: int  # of a block, at most
    resident: int  # warps on a multiprocessor
    loads: int  # of 16 bytes, that a thread has on their way at most


CREW = Crew(16, 16, 8)
# Where an index chooses the matrix, nothing can be fetched early. Small blocks then load the multiprocessors evenly.
CHOSEN_CREW = Crew(8, 16, 4)


def quantized_matvec(kernel: Kernel, sizes: Assumptions, card: Card, step: Sequence[Kernel] = ()) -> Part | Refusal:
    """The kernels of a `step` fill the card together."""
    if isinstance(found := find_codes(kernel, sizes), Refusal):
        return found
    products = [own for own in map(find_product, step or [kernel]) if isinstance(own, Product)]
    kernel, product, coding, weights = found
    if product.rows:
        return Refusal("it has several rows")
    vectors, span = len(set(product.left.positions)), STEP_BITS // coding.bits
    if vectors not in (1, len(weights)):
        return Refusal("only some of its products share their vector")
    crew = CHOSEN_CREW if kernel.ops[weights[0].codes].operands else CREW
    # The most steps in a turn that leave work for the smallest block, and room in shared memory.
    for steps in (n for n in (4, 2, 1) if n == 1 or 2 * n * len(weights) <= crew.loads):
        warps = sizes.bucket(ceil_div(product.k, steps * span), [n for n in WARPS if n <= crew.warps])
        threads, static = 32 * warps, static_bytes(kernel, 32 * warps, warps * STRIP * MAX_STRIPS)
        codes = 2 * steps * len(weights) * threads * ACCESS_BYTES
        shared = ZERO_BYTES + 2 * vectors * ceil_div(product.k, span) * span + codes
        fits = static <= MAX_STATIC_BYTES and sizes.at_most(shared + static + DYNAMIC_ALIGNMENT, card.shared_memory)
        if fits and (steps == 1 or sizes.at_most(WARPS[0] * steps * span, product.k)):
            break
    else:
        return Refusal("its vector and its sums do not fit in shared memory")
    chunks = sizes.bucket(ceil_div(product.k, threads * LANES), range(1, MAX_CHUNKS + 1))
    holds = sizes.at_most(product.k, chunks * threads * LANES)
    slots = card.multiprocessors * max(crew.resident // warps, 1)
    strips = next((n for n in range(1, MAX_STRIPS) if sizes.at_most(_blocks(products, n), slots)), MAX_STRIPS)

    body = Body(kernel, Lanes(product.depth[0], LANES), sizes)
    body.out.line(f"using Element = {C_TYPES[kernel.ops[weights[0].codes].dtype]};")
    tiles = write_tiles(body, product, STRIP * strips)
    body.getter("strips", strips)
    strides = (kernel.ops[weight.codes].attr.place.strides[product.columns[-1]] // LANES for weight in weights)
    with body.method("Index pitch(int product)"):
        body.out.line(f"const Index pitches[] = {{{', '.join(map(body.value, strides))}}};\nreturn pitches[product];")
    known = write_vector(body, product)
    write_codes(body, found)
    write_epilogue(body, product, known, ", const Row& row")
    template = f"fw::quantized_matvec<{warps}, {MAX_STRIPS}, {steps}, {chunks}, {str(holds).lower()}>"
    made = part("quantized_matvec", template, body, tiles, threads, shared_bytes=shared, static_bytes=static)
    return made._replace(blocks_per_multiprocessor=max(crew.resident // warps, 1), brief=True, prefetches=True)


def _blocks(products: Sequence[Product], strips: int) -> Size:
    tiles = (ceil_div(own.extents[own.columns[-1]], STRIP * strips) for own in products)
    return sum(own.extent(own.batch + own.columns[:-1]) * count for own, count in zip(products, tiles, strict=True))
