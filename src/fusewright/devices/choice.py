"""Puts a product to the heuristics."""

from fusewright import heuristics
from fusewright.ir.build import Value, broadcast_sizes
from fusewright.ir.sizes import hint, product, symbols_of


def ask(template: str, device: str, cores: int, a: Value, b: Value, activation: bool) -> list[heuristics.Candidate]:
    problem = heuristics.Problem(
        batch=hint(product(broadcast_sizes(a.sizes[:-2], b.sizes[:-2]))),
        m=hint(a.sizes[-2]),
        n=hint(b.sizes[-1]),
        k=hint(a.sizes[-1]),
        dtype=a.dtype,
        activation=activation,
        dynamic=bool(symbols_of((*a.sizes, *b.sizes))),
        cores=cores,
    )
    return heuristics.candidates(template, device, "bmm" if a.ndim > 2 else "mm", problem)
