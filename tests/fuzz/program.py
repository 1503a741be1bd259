"""A generated program: Python source, and the inputs of each of its calls."""

import math
import random
from typing import NamedTuple

import torch

from tests.fuzz.referee import Referee, Undefined


@torch.library.custom_op("fuzz::accumulate_", mutates_args=["total"])
def accumulate_(total: torch.Tensor, term: torch.Tensor) -> None:
    total.add_(term)


NAMES = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "inf": math.inf, "math": math}
REJECTIONS = (Undefined, RuntimeError, IndexError, ValueError, TypeError, NameError, ZeroDivisionError)


class Input(NamedTuple):
    name: str
    shapes: tuple[tuple[int, ...], ...]  # one for each call
    dtype: torch.dtype
    order: tuple[int, ...]  # of the dimensions in memory
    gap: int = 0  # unused elements after each row
    step: int = 1
    kind: str = "plain"  # or "special" values; or "index", "signed index" or "distinct" indices, below `bounds`
    bounds: tuple[int, ...] = ()

    def make(self, call, device="cpu"):
        rng, shape = random.Random(f"{self.name} {call}"), self.shapes[call]
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        padded = [shape[dim] for dim in self.order]
        if padded:
            padded[-1] = padded[-1] * self.step + self.gap
        offset = rng.choice([0, 0, 1, 4, 7]) * call
        memory = torch.randint(-9, 10, (offset + math.prod(padded),), generator=generator)
        memory = (memory > 0 if self.dtype == torch.bool else memory.to(self.dtype)).to(device)
        x = memory[offset:].view(padded)
        if padded:
            x = x[..., : padded[-1] - self.gap : self.step].permute([*map(self.order.index, range(len(shape)))])
        if self.kind == "special":
            for value in (math.nan, math.inf, -math.inf):
                x.masked_fill_((torch.rand(shape, generator=generator) < 0.04).to(device), value)
        elif self.kind == "distinct":
            x.copy_(torch.randperm(self.bounds[call], generator=generator)[: x.numel()].view(shape))
        elif self.kind != "plain":
            low = -self.bounds[call] if self.kind == "signed index" else 0
            x.copy_(torch.randint(low, self.bounds[call], shape, generator=generator))
        return x.detach()


class Program(NamedTuple):
    inputs: tuple[Input, ...]
    aliases: tuple[tuple[str, str], ...]  # further arguments, each a name and a view of an input
    statements: tuple[str, ...]
    results: tuple[str, ...]
    calls: int

    @property
    def source(self):
        parameters = [x.name for x in self.inputs] + [name for name, _ in self.aliases]
        body = [*self.statements, f"return ({' '.join(f'{result},' for result in self.results)})"]
        return "\n    ".join([f"def program({', '.join(parameters)}):", *body])

    def function(self, *first_parameters):
        names = dict(NAMES)
        exec(self.source.replace("(", "(" + "".join(f"{name}, " for name in first_parameters), 1), names)
        return names["program"]

    def arguments(self, call, device="cpu"):
        given = {x.name: x.make(call, device) for x in self.inputs}
        return (*given.values(), *(eval(view, NAMES | given).detach() for _, view in self.aliases))

    def expected(self, call, device="cpu"):
        """Eager's results and final arguments, or None if it has no defined ones."""
        try:
            args = self.arguments(call)
            with Referee():
                results = self.function()(*args)
        except REJECTIONS:
            return None
        if device != "cpu":
            args = self.arguments(call, device)
            try:
                results = self.function()(*args)
            except NotImplementedError:  # such as a product of integers
                return None
        return results, args

    def simpler(self):
        """Programs with one part fewer. Most are invalid."""
        for field in ("results", "statements", "aliases", "inputs"):
            parts = getattr(self, field)
            for at in reversed(range(len(parts))):
                yield self._replace(**{field: parts[:at] + parts[at + 1 :]})
        for at, statement in enumerate(self.statements):
            name = statement.partition(" = ")[0]
            if name.isidentifier() and at + 1 < len(self.statements):
                yield self._replace(statements=self.statements[: at + 1], results=(name,))

    def __repr__(self):
        lines = [f"# {x.name}: {' '.join(map(str, x[1:]))}" for x in self.inputs]
        return "\n".join(["", *lines, *(f"# {name} = {view}" for name, view in self.aliases), self.source])
