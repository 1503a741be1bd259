"""Which matrix products are generated rather than left to cuBLAS, and what is fused into them. All by hints."""

import torch

from fusewright.devices.cuda.operands import Product, find_product
from fusewright.fusion.kernel import Kernel
from fusewright.ir.build import Value
from fusewright.ir.graph import Node
from fusewright.ir.sizes import hint, product

VECTOR_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def multiplies(a: Value, b: Value) -> bool:
    m, n = sorted((hint(a.sizes[-2]), hint(b.sizes[-1])))
    return m == 1 and n > 1 and a.dtype in VECTOR_DTYPES


def takes_prologue(node: Node, side: int) -> bool:
    return True


def family(kernel: Kernel) -> str | None:
    """Products of one depth and as many rows have blocks of one shape."""
    found = find_product(kernel)
    if not isinstance(found, Product):
        return None
    return f"product {product(kernel.outer[axis] for axis in found.rows)} x {product(kernel.inner)}"
