"""Chooses between the template and the library for a product, and finds the range of sizes that the choice suits."""

from collections.abc import Callable, Mapping
from functools import cache

import torch

from fusewright.heuristics import BY_SIZE, GENERATED, LIBRARY, Candidate
from fusewright.ir.primitives import compute_type
from fusewright.ir.product import Product
from fusewright.ir.sizes import Expr, depends_on_data, hint
from fusewright.plan.assumptions import CaseAssumptions, Refusal
from fusewright.plan.target import Offer, Question, Setting, Target

# The ranges of a symbolic extent. Each ends at a bound, but for the last, and a device is asked about one size of it.
BOUNDS = (1, 8, 16, 32, 64, 1024)
ASKED_AT = (1, 8, 16, 32, 64, 512, 4096)

Answer = Offer | Refusal


def offer_for(
    product: Product, setting: Setting, target: Target, sizes: CaseAssumptions, narrow: Callable[[Answer], Answer]
) -> Answer:
    """The device's answer for the ranges that the extents are in, after `narrow` has removed what cannot be chosen.

    Neighbouring ranges with the same answer count as one, so that a function needs few cases.
    """
    if any(map(depends_on_data, product.extents)):
        return narrow(Refusal("one of its sizes depends on data"))
    extents = [extent for extent in dict.fromkeys(product.extents) if isinstance(extent, Expr)]
    varying = frozenset(axis for axis, extent in enumerate(product.extents) if extent in extents)

    def answer(ranges: Mapping[Expr, int]) -> Answer:
        fixed = tuple(ASKED_AT[ranges[x]] if isinstance(x, Expr) else x for x in product.extents)
        asked = product._replace(extents=fixed).oriented(lambda a, b: hint(a) <= hint(b))
        return narrow(target.offer(Question(asked, setting, varying)))

    trial = sizes.trial()
    ranges = {x: sum(not trial.at_most(x, bound) for bound in BOUNDS) for x in extents}
    found = answer(ranges)
    for extent, own in ranges.items():
        same = cache(lambda other, extent=extent: _alike(answer(ranges | {extent: other}), found))
        first = last = own
        while first > 0 and same(first - 1):
            first -= 1
        while last < len(BOUNDS) and same(last + 1):
            last += 1
        if first > 0:
            sizes.at_most(extent, BOUNDS[first - 1])
        if last < len(BOUNDS):
            sizes.at_most(extent, BOUNDS[last])
        if isinstance(found, Offer) and found.template == "skinny":
            sizes.separate_ones(extent)
    return found


def _alike(a: Answer, b: Answer) -> bool:
    return a == b or (isinstance(a, Refusal) and isinstance(b, Refusal))


def first_choice(answer: Answer) -> Answer:
    """For the default mode, which takes a heuristic's first candidate."""
    if isinstance(answer, Refusal):
        return answer
    if answer.candidates[0] == LIBRARY:
        return Refusal(f"the heuristic for the template {answer.template!r} expects the vendor's library to be faster")
    return answer._replace(candidates=answer.candidates[:1])


def without_library(product: Product, answer: Answer) -> Answer:
    """For a program that is to run with no vendor's library beside it. No template multiplies in float64."""
    if any(compute_type(dtype) != torch.float32 for dtype in product.left.dtypes):
        return Refusal("it multiplies in float64")
    own: list[Candidate] = [x for x in answer.candidates if x != LIBRARY] if isinstance(answer, Offer) else []
    # A tiling suits only the sizes that it was chosen for.
    is_static = not any(isinstance(extent, Expr) for extent in product.extents)
    if isinstance(answer, Offer) and (GENERATED in own or (own and is_static)):
        return answer._replace(candidates=own)
    return Offer("general", [BY_SIZE])
