"""Writes random programs. Each statement is tried on the tensors of every call, and kept if eager defines its result.

Values are small whole numbers, and inexact results are rounded to a coarse grid, so no comparison needs a tolerance.
"""

import math
import random
import re

import torch
from hypothesis import strategies

from tests.fuzz.program import NAMES, REJECTIONS, Input, Program
from tests.fuzz.referee import Referee

CALLS = 2
SIZES = (2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 12)
RARE_SIZES = (0, 1, 1, 1, 16, 17, 33, 64, 70)
# Some programs have only these, which reach whole vectors, ragged ends, tiles and tensor cores.
LONG_SIZES = (16, 16, 24, 32, 32, 48, 64, 67, 72, 80)
MAX_ELEMENTS = 7000
DTYPES = (torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)
WEIGHTS = {"view": 5, "pointwise": 6, "write": 5, "reduction": 4, "join": 3, "indexing": 3, "product": 2}
WEIGHTS |= {"scan": 2, "image": 1, "fallback": 1}


def programs(statements=14, salt=""):
    return strategies.integers(0, 2**48).map(lambda seed: generate(f"{salt}{seed}", statements))


def generate(seed, statements=14, calls=CALLS):
    return _Writer(random.Random(seed), calls).program(statements)


class _Writer:
    """A size here is a tuple, with one value for each call."""

    def __init__(self, rng, calls):
        self.rng, self.choice, self.calls = rng, rng.choice, calls
        self.scopes = [dict(NAMES) for _ in range(self.calls)]
        self.inputs, self.names = [], []
        self.is_long = self.chance(0.25)
        self.dtype = torch.float32 if self.chance(0.25 if self.is_long else 0.75) else self.choice(DTYPES)
        # Where all sizes are equal, a tensor also fits its own transpose, and more values meet.
        self.sizes = [self.new_size() for _ in range(3)] if self.chance(0.6) else [self.new_size()] * 3
        self.novelty = self.choice([0, 0.1, 0.3])

    def program(self, length):
        rng, statements, aliases = self.rng, [], []
        for _ in range(rng.randint(1, 2)):
            self.names.append(self.input([self.choice(self.sizes) for _ in range(self.choice([1, 2, 2, 2, 3, 3, 4]))]))
        if self.chance(0.15):
            view = self.view(self.names[0]) if self.chance(0.8) else self.names[0]
            if self.run(f"alias = {view}", "alias"):
                aliases.append(("alias", view))
                self.names.append("alias")
        # Programs that use few kinds of statement reach deeper into each.
        weights = [weight * self.choice([0, 1, 1, 3]) + 0.1 for weight in WEIGHTS.values()]
        for number in range(rng.randint(3, length)):
            kind, name, known = rng.choices(list(WEIGHTS), weights)[0], f"v{number}", len(self.inputs)
            try:
                statement = getattr(self, kind)(self.pick())
            except REJECTIONS:
                statement = None
            if statement and self.run(statement := f"{name} = {statement}", name):
                statements.append(statement)
                self.names += [name] * isinstance(self.scopes[0][name], torch.Tensor)
            else:
                del self.inputs[known:]
        share = self.choice([0, 0.1, 0.4])
        unused = [name for name in self.names if sum(f"{name}." in s or f"{name}," in s for s in statements) == 0]
        results = [name for name in self.names if self.chance(0.8 if name in unused else share)] or self.names[-1:]
        return Program(tuple(self.inputs), tuple(aliases), tuple(statements), tuple(results), self.calls)

    def run(self, statement, name):
        try:
            code = compile(statement, "<statement>", "exec")
            with Referee():
                exec(code, self.scopes[0])
            for scope in self.scopes[1:]:
                exec(code, scope)
        except REJECTIONS:
            return False
        results = [scope[name] for scope in self.scopes]
        return all(x is None or (x.numel() <= MAX_ELEMENTS and x.ndim <= 5) for x in results)

    def chance(self, probability):
        return self.rng.random() < probability

    def new_size(self):
        usual = LONG_SIZES if self.is_long else SIZES
        sizes = [self.choice(RARE_SIZES if self.chance(0.2 / self.calls) else usual) for _ in range(self.calls)]
        return (sizes[0],) * self.calls if self.chance(0.3) else tuple(sizes)

    def pick(self):
        return self.choice(self.names[-2:] if self.chance(0.55) else self.names)

    def values(self, x):
        return [scope[x] if x in scope else eval(x, scope) for scope in self.scopes]

    def shape(self, x):
        return list(zip(*(value.shape for value in self.values(x)), strict=True))

    def dim(self, x):
        return self.rng.randrange(self.values(x)[0].ndim)

    def dims(self, x):
        count = self.values(x)[0].ndim
        return self.rng.sample(range(count), min(count, self.choice([1, 1, 1, 2, 2, 3])))

    def input(self, shape, dtype=None, kind="plain", bounds=()):
        dtype = dtype or (self.dtype if self.chance(0.9) else self.choice(DTYPES))
        shapes = tuple(tuple(size[call] for size in shape) for call in range(self.calls))
        if max(map(math.prod, shapes)) > MAX_ELEMENTS:
            return self.input(shape[1:], dtype, kind, bounds)
        order = self.rng.sample(range(len(shape)), len(shape)) if self.chance(0.3) else range(len(shape))
        kind = "special" if dtype.is_floating_point and self.chance(0.05) else kind
        gap, step = self.choice([0] * 8 + [1, 3]), 1 + self.chance(0.07)
        made = Input(f"x{len(self.inputs)}", shapes, dtype, tuple(order), gap, step, kind, bounds)
        for call, scope in enumerate(self.scopes):
            scope[made.name] = made.make(call)
        self.inputs.append(made)
        return made.name

    def like(self, x, broadcasts=True):
        """An expression with the sizes of `x`, or with sizes that broadcast to them."""
        shape, found = self.shape(x), []
        for name in self.names:
            other = self.shape(name)
            pairs = zip(reversed(other), reversed(shape), strict=False)
            if other == shape or (
                broadcasts and len(other) <= len(shape) and all(a in (b, (1,) * self.calls) for a, b in pairs)
            ):
                found += [name] * (1 if name == x else 3)
            if len(other) > 1 and sorted(other) == sorted(shape):
                left = self.rng.sample(range(len(other)), len(other))
                order = [left.pop([other[dim] for dim in left].index(size)) for size in shape]
                found.append(f"{name}.permute({order})")
            elif [y.numel() for y in self.values(name)] == [y.numel() for y in self.values(x)]:
                found.append(f"{name}.reshape({x}.shape)")
        if not found or self.chance(self.novelty):
            dtype = self.values(x)[0].dtype if self.chance(0.9) else None
            return self.input(
                [(1,) * self.calls if broadcasts and self.chance(0.25) else size for size in shape], dtype
            )
        other = self.choice(found)
        if self.chance(0.25) and self.shape(other):
            dim = self.dim(other)
            moves = [f"flip({dim})", f"roll({self.choice([1, -2])}, {dim})", "clone()"]
            moves += [f"amax({dim}, True)", f"sum({dim}, True)", f"narrow({dim}, 0, 1)"] * broadcasts
            return f"{other}.{self.choice(moves)}"
        return other

    def exactly_like(self, x):
        return f"{self.like(x, broadcasts=False)}.to({self.values(x)[0].dtype})"

    def view(self, x):
        shape = self.shape(x)
        if not shape:
            return f"{x}[None]"
        dim, other, size = self.dim(x), self.dim(x), self.choice([2, 2, 3, 4])
        colons = ":, " * dim
        cut = self.choice(["1:", ":-1", "::2", "1::2", "1:-1", ":2", "-2:", "2:5", "1::3", ":1", "3:3"])
        half = self.choice([f":{x}.shape[{dim}] // 2", f"{x}.shape[{dim}] // 2:"])
        shuffled = ", ".join(f"{x}.shape[{dim}]" for dim in self.rng.sample(range(len(shape)), len(shape)))
        repeated = [size if at == dim else -1 for at in range(len(shape) + 1)]
        return self.choice(
            [
                *[f"{x}[{colons}{cut}]"] * 4,
                f"{x}[{colons}{half}]",
                f"{x}.select({dim}, {self.choice([0, 1, -1])})",
                *[f"{x}.permute({self.rng.sample(range(len(shape)), len(shape))})"] * 3,
                *[f"{x}.flatten({min(dim, other)}, {max(dim, other)})"] * 2,
                f"{x}.reshape(-1)",
                f"{x}.reshape({shuffled})",
                f"{x}.reshape({self.choice([(-1, size), (size, -1), (size, -1, 2)])})",
                f"{x}.unflatten({dim}, {self.choice([(-1, size), (size, -1)])})",
                f"{x}.unsqueeze({dim})",
                f"{x}.unsqueeze({dim}).expand({repeated})",
                f"{x}.diagonal({self.choice([0, 0, 1, -1])}, {dim}, {other})",
                f"{x}.unfold({dim}, {size}, {self.choice([1, 2, size])})",
                f"{x}.chunk({size}, {dim})[{self.choice([0, 1, -1])}]",
                f"{x}.view({self.choice([torch.int32, torch.int16, torch.int64, torch.uint8])})"
                if not self.values(x)[0].is_floating_point() and self.values(x)[0].dtype != torch.bool
                else f"{x}.detach()",
                f"{x}.as_strided(({size}, 2), {self.choice([(1, 1), (2, 1), (1, size)])})"
                if all(y.is_contiguous() and y.numel() >= 2 * size for y in self.values(x))
                else f"{x}.contiguous()",
            ]
        )

    def pointwise(self, x):
        if self.chance(0.4):
            unary = ["neg()", "abs()", "clone()", "contiguous()", "relu()", "add(3)", "mul(2)", "clamp(-4, 5)"]
            unary += [
                f"to({self.choice([torch.float32, *DTYPES])})",
                "tril()",
                "gt(0)",
                "remainder(5)",
                "mul(3).sub(1)",
            ]
            made = [f"torch.full_like({x}, 2)", f"torch.zeros_like({x})", self.rounded(f"{x}.double().sin()")]
            made += [f"{x}.add(torch.arange({x}.shape[-1], device={x}.device))", f"{x}.add({x}.shape[0])"]
            return self.choice([f"{x}.{method}" for method in unary] + made)
        y = self.like(x)
        if self.chance(0.15):
            return f"torch.where({self.like(x)} > 0, {x}, {y})"
        x, y = (x, y) if self.chance(0.7) else (y, x)
        return f"{x}.{self.choice(['add', 'add', 'sub', 'sub', 'mul', 'maximum', 'lt'])}({y})"

    def rounded(self, wide):
        return f"{wide}.mul(64).add(0.318309).floor().float()"

    def write(self, x):
        target = self.view(x) if self.chance(0.5) else x
        if self.chance(0.2):
            return f"{target}.{self.choice(['add_(1)', 'mul_(2)', 'neg_()', 'fill_(3)', 'zero_()', 'clamp_(-3, 4)'])}"
        y = self.like(target)
        if self.chance(0.2):
            return self.choice(
                [
                    f"torch.add({self.like(target, broadcasts=False)}, {y}, out={target})",
                    f"{target}.masked_fill_({y} > 0, -2)",
                    f"torch.ops.fuzz.accumulate_({target}, {y})",
                    f"{target}.cumsum_({self.dim(target)})" if self.shape(target) else None,
                ]
            )
        y = f"{y}.{self.choice(['add(1)', 'clone()', 'neg()'])}" if self.chance(0.4) else y
        return f"{target}.{self.choice(['copy_', 'copy_', 'add_', 'sub_', 'mul_'])}({y})"

    def reduction(self, x):
        dims, dim, keep = self.dims(x), self.dim(x), self.chance(0.6)
        return self.choice(
            [
                *[f"{x}.sum({dims}, {keep})"] * 4,
                *[f"{x}.amax({dims}, {keep})"] * 2,
                f"{x}.sum()",
                f"{x}.argmax({dim}, {keep})",
                f"{x}.min({dim}, {keep}).values",
                f"{x}.gt(3).any({dim}, {keep})",
                *[f"{x}.sub({x}.{self.choice(['sum', 'amin'])}({dims}, True))"] * 3,
                *[self.rounded(f"{x}.double().softmax({dim})")] * 2,
                self.rounded(f"{x}.clamp(-9, 9).double().var({dims}, correction=0, keepdim={keep})"),
                self.rounded(f"F.layer_norm({x}.clamp(-9, 9).double(), {x}.shape[{dim}:])"),
            ]
        )

    def join(self, x):
        dim, count = self.dim(x), len(self.shape(x))
        if self.chance(0.5):
            pieces = [x, *(self.like(x, broadcasts=False) for _ in range(self.choice([1, 1, 2])))]
            if self.chance(0.3):
                return f"torch.stack([{', '.join(pieces)}], {self.rng.randint(0, count)})"
            cuts = [f"{piece}[{':, ' * dim}{self.choice([':', ':', '1:', ':1', '::2'])}]" for piece in pieces]
            return f"torch.cat([{', '.join(cuts)}], {dim})"
        padding = [self.choice([0, 0, 1, 1, 2, -1]) for _ in range(2 * self.rng.randint(1, count))]
        return self.choice(
            [
                *[f"F.pad({x}, {padding}, value=1)"] * 3,
                f"F.pad({x}, {[abs(amount) for amount in padding[:2]]}, {self.choice(['reflect', 'replicate'])!r})",
                f"{x}.flip({self.dims(x)})",
                f"{x}.roll({self.choice([1, -1, 3])}, {dim})",
                f"{x}.repeat({[self.choice([1, 1, 2, 3]) for _ in range(count)]})",
                f"{x}.repeat_interleave(2, {dim})",
            ]
        )

    def indexing(self, x):
        x = self.view(x) if self.chance(0.2) else x
        dim, shape = self.dim(x), self.shape(x)
        bounds, colons, suffix = shape[dim], ":, " * dim, self.choice(["", "_", "_"])
        few = tuple(
            min(bound, size) for bound, size in zip(bounds, self.choice([*self.sizes, (1,) * self.calls]), strict=True)
        )

        def index(sizes, kind="index"):
            return self.input(sizes, torch.int64, kind, bounds)

        match self.rng.randrange(11):
            case 0:
                return f"{x}.index_select({dim}, {index([self.choice(self.sizes)])})"
            case 1:
                return f"{x}[{colons}{index(self.rng.sample(self.sizes, self.choice([1, 2])), 'signed index')}]"
            case 2:
                computed = [f"{x}.argmax({dim}, True)", f"{self.like(x, False)}.long().remainder({x}.shape[{dim}])"]
                gathered = f"{x}.gather({dim}, {self.choice(computed) if self.chance(0.6) else index(shape)})"
                return gathered if self.chance(0.7) else f"{x}.sub({gathered})"
            case 3:
                return f"{x}.scatter_add{suffix}({dim}, {index(shape)}, {self.exactly_like(x)})"
            case 4:
                return f"{x}.scatter{suffix}({dim}, {x}.argmax({dim}, True), 7)"
            case 5:
                part = f"{x}[{colons}1::2]"
                return f"{x}.slice_scatter({self.exactly_like(part)}, {dim}, 1, None, 2)"
            case 6:
                how = f"{self.choice(['amax', 'amin', 'sum'])!r}, include_self={self.chance(0.5)}"
                return f"{x}.scatter_reduce{suffix}({dim}, {index(shape)}, {self.exactly_like(x)}, {how})"
            case 7:
                return f"{x}.masked_scatter{suffix}({self.like(x)} > 0, {self.exactly_like(x)})"
        method = self.choice(["index_copy", "index_add", "index_put", "index_fill"])
        rows = index([few], "index" if method in ("index_add", "index_fill") else "distinct")
        if method == "index_fill":
            return f"{x}.index_fill{suffix}({dim}, {rows}, -5)"
        values = self.exactly_like(f"{x}.narrow({dim}, 0, {rows}.shape[0])")
        if method == "index_put":
            return f"{x}.movedim({dim}, 0).index_put{suffix}(({rows},), {values}.movedim({dim}, 0), {self.chance(0.3)})"
        return f"{x}.{method}{suffix}({dim}, {rows}, {values})"

    def product(self, x):
        shape, dtype = self.shape(x), self.values(x)[0].dtype
        if len(shape) > 1 and self.chance(0.3):
            return f"{x}.matmul({self.exactly_like(x)}.mT)"
        other = self.choice([*self.sizes, (1,) * self.calls, (16,) * self.calls])
        if len(shape) > 1 and self.chance(0.25):
            return f"{self.input([other, shape[-2]], dtype)}.matmul({x})"
        weight = self.input([other, shape[-1]], dtype)
        return f"F.linear({x}, {weight}, {self.input([other], dtype) if self.chance(0.3) else None})"

    def scan(self, x):
        dim = self.dim(x)
        return self.choice(
            [
                *[f"{x}.cumsum({dim})"] * 3,
                f"{x}.flip({dim}).cumsum({dim}).flip({dim})",
                f"{x}.cumsum({dim}).sub({self.like(x)})",
                f"{x}.gt(-8).to({self.values(x)[0].dtype}).mul(2).sub(1).cumprod({dim})",
                f"{x}.{self.choice(['cummax', 'cummin'])}({dim})[{self.choice([0, 1])}]",
            ]
        )

    def image(self, x):
        rank = len(self.shape(x))
        if not 1 < rank < 5:
            return None
        x = f"{x}[{'None, ' * (4 - rank)}...].double().nan_to_num().clamp(-9, 9)"
        width, stride = ([self.choice([1, 2, 2, 3]) for _ in range(2)] for _ in range(2))
        padding = [self.choice([0, size // 2]) for size in width]
        window, ceil = f"{width}, {stride}, {padding}", self.chance(0.3)
        average, sliding = f"{window}, {ceil}, {self.chance(0.5)}", f"{width}, 1, {padding}, {stride}"
        size, corners = [self.choice([1, 2, 3, 5, 8]) for _ in range(2)], f"align_corners={self.chance(0.5)}"
        mode = self.choice(["bilinear", "bilinear", "bicubic"])
        border = self.choice(["zeros", "border", "reflection"])
        made = [
            f"F.avg_pool2d(y, {average})",
            f"aten.avg_pool2d_backward(F.avg_pool2d(y, {average}), y, {average}, None)",
            f"F.max_pool2d(y, {window}, 1, {ceil})",
            f"aten.max_pool2d_with_indices_backward(F.avg_pool2d(y, {average}), y, {window}, [1, 1], {ceil}, "
            f"F.max_pool2d(y, {window}, 1, {ceil}, True)[1])",
            f"F.adaptive_avg_pool2d(y, {size})",
            f"aten._adaptive_avg_pool2d_backward(F.adaptive_avg_pool2d(y, {size}), y)",
            f"F.interpolate(y, {size}, mode={mode!r}, {corners})",
            f"F.grid_sample(y, torch.stack([y[:, 0] / 7, y[:, -1] / -5], -1), 'bilinear', {border!r}, {corners})",
            f"F.fold(F.unfold(y, {sliding}), y.shape[2:], {sliding})",
        ]
        return self.rounded(re.sub(r"\by\b", x, self.choice(made))) + ".contiguous()"

    def fallback(self, x):
        return f"{x}.sort(dim={self.dim(x)}, stable=True)[{self.choice([0, 1])}]"
