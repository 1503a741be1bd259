"""Every simplification and proof about sizes agrees with arithmetic on plain integers."""

import itertools
import operator
import random

import pytest

from fusewright.ir import sizes
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import evaluate, provably_le, symbol
from fusewright.program.memory_plan import plan_arena
from tests.fuzz.compare import SCALE, SEED

LOWEST = {symbol("a", 0, 5): 0, symbol("b", 1, 3): 1, symbol("c", 2, 8): 2, symbol("d", None): -3}
SYMBOLS = list(LOWEST)
OPERATIONS = [
    *[(function, function) for function in (operator.add, operator.sub, operator.mul) * 2],
    *[(function, function) for function in (operator.floordiv, operator.mod)],
    (sizes.minimum, min),
    (sizes.maximum, max),
]


@pytest.fixture
def rng():
    return random.Random(SEED)


def draw_points(rng):
    return [{name: low + rng.choice([0, 0, 1, 2, 3, 7, 300]) for name, low in LOWEST.items()} for _ in range(24)]


def draw_size(rng, points, depth=3):
    """A size, and what it must be at each point. That is None where it divides by zero."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice(SYMBOLS if rng.random() < 0.6 else [-2, -1, 1, 1, 2, 3, 4, 6])
        return leaf, [point.get(leaf, leaf) for point in points]
    (a, left), (b, right) = draw_size(rng, points, depth - 1), draw_size(rng, points, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    divides = plain in (operator.floordiv, operator.mod)
    if divides and b == 0:
        return a, left
    pairs = zip(left, right, strict=True)
    return symbolic(a, b), [None if None in (x, y) or (divides and y == 0) else plain(x, y) for x, y in pairs]


def test_simplified_sizes_keep_their_values(rng):
    for _ in range(int(600 * SCALE)):
        size, values = draw_size(rng, points := draw_points(rng))
        compiled = sizes.evaluator((size,), SYMBOLS)
        for point, value in zip(points, values, strict=True):
            assert value is None or evaluate(size, point) == compiled(*point.values())[0] == value, (size, point)


def test_proofs_hold(rng):
    proofs = 0
    for _ in range(int(60 * SCALE)):
        points = draw_points(rng)
        drawn = [draw_size(rng, points, rng.randrange(4)) for _ in range(8)] + [(0, [0] * len(points))]
        for (a, left), (b, right) in itertools.permutations(drawn, 2):
            below, quotient = provably_le(a, b), sizes.divide(a, b)
            proofs += below
            for point, x, y in zip(points, left, right, strict=True):
                if None not in (x, y):
                    assert not below or x <= y, (a, b, point)
                    assert quotient is None or evaluate(quotient, point) * y == x, (a, b, point)
    assert proofs > 100 * SCALE


def test_a_hopeless_proof_is_given_up():
    """The elements of a tensor that is padded or cropped by symbolic amounts."""
    amounts = [symbol(f"pad{number}", None, number % 3 - 1) for number in range(6)]
    pairs = zip(SYMBOLS[:3], amounts[:3], amounts[3:], strict=True)
    padded = [size + sum(sizes.maximum(n, 0) - sizes.maximum(-n, 0) for n in pair) for size, *pair in pairs]
    assert not provably_le(0, sizes.product(padded))
    assert not provably_le(sizes.product(padded), 0)


def test_facts_about_layouts_hold(rng):
    a, b, c = SYMBOLS[:3]
    for _ in range(int(300 * SCALE)):
        shape = rng.choices([1, 2, 3, a, b, c], k=rng.randrange(4))
        layout = Layout(tuple(shape), tuple(rng.choices([0, 1, 1, 2, 3, 6, a, b, c, 2 * c, b * c], k=len(shape))))
        point = {name: low + rng.randrange(3) for name, low in LOWEST.items()}
        steps = [
            [at * evaluate(step, point) for at in range(evaluate(n, point))]
            for n, step in zip(*layout[:2], strict=True)
        ]
        places = sorted(map(sum, itertools.product(*steps)))
        assert evaluate(layout.span, point) == max(places, default=-1) + 1, (layout, point)
        assert not layout.is_dense or places == list(range(len(places))), (layout, point)
        assert layout.may_overlap or len(set(places)) == len(places), (layout, point)


def test_an_arena_keeps_live_buffers_apart_at_every_size(rng):
    a, b, c = SYMBOLS[:3]
    for _ in range(int(30 * SCALE)):
        nbytes = dict(enumerate(rng.choices([4, 300, 4 * a, 256 * b, 4 * a * c, 8 * a * c, 100 * (c // 2)], k=8)))
        lives = {memory: tuple(sorted(rng.choices(range(8), k=2))) for memory in nbytes}
        offsets, total = plan_arena(nbytes, lives)
        for point in draw_points(rng)[:6]:
            spans = {m: (evaluate(offsets[m], point), evaluate(offsets[m] + nbytes[m], point)) for m in nbytes}
            assert all(start % 16 == 0 and end <= evaluate(total, point) for start, end in spans.values())
            for one, other in itertools.combinations(nbytes, 2):
                if lives[one][0] <= lives[other][1] and lives[other][0] <= lives[one][1]:
                    assert spans[one][1] <= spans[other][0] or spans[other][1] <= spans[one][0]
