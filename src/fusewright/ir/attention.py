"""What an attention node computes.

Its first operands are q [B, Hk, G, Sq, D], k [B, Hk, Sk, D] and v [B, Hk, Sk, Dv]: each of the Hk heads of keys serves
a group of G heads of queries. For each query and key, the score is `scale * q . k`, changed by the score function and
then by the mask. The op `attention` gives the values weighted by the softmax of the scores, [B, Hk, G, Sq, Dv]. The op
`logsumexp` has the same operands and attribute, and gives that of each query's scores, [B, Hk, G, Sq, 1] in the compute
type. A query that sees no key gives zeros and minus infinity.

Without a softmax, k and v are [B, Hk, G, Sk, ...], so each head of a group may have its own.

The functions are written in `Term`s, at a point of [B, Hk, G, Sq, Sk]. The operands that they read have those sizes.
"""

from typing import NamedTuple

import torch

from fusewright.ir.layout import Layout
from fusewright.ir.primitives import Indexed
from fusewright.ir.sizes import Size

ATTENTIONS = ("attention", "logsumexp")
# The axes of an attention kernel. The first five are the dimensions of the result.
BATCH, HEAD, GROUP, QUERY, WIDTH, KEY, DEPTH = range(7)


class Term(NamedTuple):
    """One scalar op of a function. `args` are the positions of earlier terms.

    score       ()              the scaled product of the query and the key, in the compute type
    cross       ()              see `Attending.crossed`
    full        ()              `number`, which is the repr of a Python number or else a size
    position    ()              where `place` puts the point, as int64
    operand     (indices...)    the element of the node's operand number `operand`, moved as by a gather with `dims`
    the rest    (operands...)   an elementwise primitive
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    number: str | Size = 0
    place: Layout = Layout((), ())
    operand: int = 0
    dims: tuple[Indexed, ...] = ()


def literal_value(text: str) -> bool | int | float:
    """The number of a `full` term."""
    return text == "True" if text in ("True", "False") else int(text) if text.lstrip("-").isdigit() else float(text)


class Paging(NamedTuple):
    """The keys and values lie in pages, and the queries of all sequences in one row.

    Then q and the result have 1 in place of B, and k and v are [pages, Hk, page_size, ...]. The fourth operand, [B, n],
    lists each sequence's pages, so Sk is n * page_size. A page that does not exist holds zeros. The fifth, [B + 1], is
    the first query of each sequence, and the end of the last. A query that no sequence has sees no key.
    """

    sequences: Size
    pages: Size
    page_size: int
    # Whether one set of kernels must serve every batch, so that no later call waits for the compiler.
    any_batch: bool = False


class Attending(NamedTuple):
    """The functions are positions among the `terms`. In a kernel there are no terms, and they are positions of ops."""

    scale: float
    terms: tuple[Term, ...] = ()
    score: int | None = None  # the score to use in place of the plain one
    mask: int | None = None  # whether the query sees the key, or else a term to add, where minus infinity hides it
    # The others are the same for all of a query's keys. It sees none before `begin`, and none from `end` on.
    begin: int | None = None
    end: int | None = None
    # The score function may give the weights themselves, as for a gradient. A hidden key then has a weight of 0.
    softmax: bool = True
    # The fourth operand is like q. Its product with each value is the term `cross`, and the keys are weighted in place
    # of the values. That needs D and Dv to be equal.
    crossed: bool = False
    # These only spare work. Within each block of `sight_block` queries and keys, `sight` is one number: 0 if the mask
    # hides all, 2 if it does nothing, and 1 if `partial_mask` can stand in for it. With none, that too does nothing.
    sight: int | None = None
    partial_mask: int | None = None
    sight_block: tuple[int, int] = (1, 1)
    reach: Size | None = None  # `end - begin` is never more than this
    paging: Paging | None = None
    has_library: bool = False  # whether PyTorch has a fused kernel for it, which planning may prefer

    @property
    def functions(self) -> dict[str, int]:
        """By name, those that it has."""
        names = ("score", "mask", "begin", "end", "sight", "partial_mask")
        return {name: term for name in names if (term := getattr(self, name)) is not None}
