"""Products of a quantized matrix and a vector. As in `matvec.py`, every block computes the vector for itself."""

from typing import NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.codes import find_codes, write_codes
from fusewright.devices.cuda.products.matvec import static_bytes, write_tiles, write_vector
from fusewright.devices.cuda.products.operands import write_epilogue
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import Lanes
from fusewright.devices.cuda.writing.parts import DYNAMIC_ALIGNMENT, Part, part
from fusewright.devices.render import C_TYPES
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Assumptions, Refusal
from fusewright.ir.sizes import Size, ceil_div

# As in quantized_matvec.cuh: a block's columns, the bits of one column in a step, and the zeros before the vector.
COLUMNS, STEP_BITS, ZERO_BYTES = 16, 512, 256
LANES = 8


class Crew(NamedTuple):
    warps: int
    steps: int  # that a thread has on their way, for each product
    resident: int  # blocks on a multiprocessor
    chunks: int = 2  # the most pieces of the vector that a thread holds


def choose_crew(steps: Size, products: int, sizes: Assumptions) -> Crew:
    """`steps` cover one column."""
    own = max(4 // products, 1)
    warps = sizes.bucket(ceil_div(steps, own), (2, 4, 8))
    return Crew(warps, own, 24 // warps)


def quantized_matvec(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if isinstance(found := find_codes(kernel, sizes), Refusal):
        return found
    kernel, product, coding, weights = found
    if product.rows:
        return Refusal("it has several rows")
    vectors, span = len(set(product.left.positions)), STEP_BITS // coding.bits
    if vectors not in (1, len(weights)):
        return Refusal("only some of its products share their vector")
    crew = choose_crew(ceil_div(product.k, span), len(weights), sizes)
    threads, shared = 32 * crew.warps, ZERO_BYTES + 2 * vectors * ceil_div(product.k, span) * span
    static = static_bytes(kernel, threads, crew.warps * COLUMNS)
    if not sizes.at_most(shared + static + DYNAMIC_ALIGNMENT, card.shared_memory):
        return Refusal("its vector does not fit in shared memory")
    chunks = sizes.bucket(ceil_div(product.k, threads * LANES), range(1, crew.chunks + 1))
    holds = sizes.at_most(product.k, chunks * threads * LANES)

    body = Body(kernel, Lanes(product.depth[0], LANES), sizes)
    body.out.line(f"using Element = {C_TYPES[kernel.ops[weights[0].codes].dtype]};")
    tiles = write_tiles(body, product, COLUMNS)
    known = write_vector(body, product)
    write_codes(body, found)
    write_epilogue(body, product, known, ", const Row& row")
    template = f"fw::quantized_matvec<{crew.warps}, {crew.steps}, {chunks}, {str(holds).lower()}>"
    made = part("quantized_matvec", template, body, tiles, threads, shared_bytes=shared, static_bytes=static)
    return made._replace(blocks_per_multiprocessor=crew.resident, brief=True, prefetches=True)
