"""Chooses between the template and the library for attention."""

import torch

from fusewright.ir.graph import Node
from fusewright.ir.primitives import compute_type
from fusewright.plan.assumptions import Assumptions, Refusal
from fusewright.plan.target import Target

# Every device has attention templates for heads up to this size.
MAX_HEAD_SIZE = 256


def refusal_for(attention: Node, target: Target, sizes: Assumptions, libraries: bool) -> Refusal | None:
    """Why the attention is left to the library, or None if it is generated."""
    q, _, v = attention.args[:3]
    fits = all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in (q.sizes[-1], v.sizes[-1]))
    if not libraries and attention.attending.softmax and fits and compute_type(q.dtype) == torch.float32:
        return None
    return target.attends(attention, sizes)
