"""What planning asks of a device."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fusewright import heuristics
from fusewright.heuristics import Candidate
from fusewright.ir.graph import Node, View
from fusewright.ir.product import Product
from fusewright.ir.sizes import hint, product
from fusewright.plan.assumptions import Assumptions, Refusal
from fusewright.plan.convolutions import Preferences


class Offer(NamedTuple):
    """The template that could compute a product, and the ways to compute it, the best first."""

    template: str
    candidates: Sequence[Candidate]


class Setting(NamedTuple):
    """What surrounds a product. `heuristics.Problem` describes the fields."""

    activation: bool
    paired: bool = False
    siblings: bool = False
    convolution: bool = False


class Question(NamedTuple):
    """A product to be planned. Each symbolic extent has been replaced by the size that stands for its range."""

    product: Product
    setting: Setting
    varying: frozenset[int]  # the axes whose extents were symbolic

    @property
    def dtype(self) -> torch.dtype:
        (dtype,) = self.product.left.dtypes
        return dtype

    @property
    def sizes(self) -> dict[str, int]:
        """As the user wrote the product: `batch` times `[m, k] @ [k, n]`."""
        *batch, m, n, k = map(hint, self.product.extents)
        return {"batch": hint(product(batch)), "m": m, "n": n, "k": k}

    def ask(self, template: str, device: str, cores: int) -> Offer:
        """Puts the product to the registered heuristics."""
        facts: dict[str, Any] = self.sizes | self.setting._asdict()
        problem = heuristics.Problem(**facts, dtype=self.dtype, dynamic=bool(self.varying), cores=cores)
        op = "bmm" if len(self.product.extents) > 3 else "mm"
        return Offer(template, heuristics.candidates(template, device, op, problem))


class Target(Protocol):
    """A device's answers only steer speed. Whatever planning chooses must be right at every size."""

    def offer(self, question: Question) -> Offer | Refusal:
        """How the product could be generated, or why it should be left to the vendor's library."""

    def attends(self, attention: Node, sizes: Assumptions) -> Refusal | None:
        """Why this attention should be left to the vendor's library, or None if it should be generated."""

    def convolves(self, x: View, weight: View) -> Preferences:
        """The form in which the vendor's library runs this convolution fastest."""

    def splits(self, outputs: int, length: int, contiguous: bool) -> int:
        """Into how many partial results to split a reduction, whose axis is or is not the fastest in memory."""
