import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.ir.sizes import evaluate, symbol
from fusewright.program.memory_plan import plan_arena
from tests.support import compiled_trace

A, B = symbol("a", 2, 8), symbol("b", 0)
BUFFERS = st.tuples(
    st.sampled_from([100, 256, 4096, A * 512, A * 4, A * B * 256, B * 1024]), st.integers(0, 9), st.integers(0, 4)
)


@settings(deadline=None, derandomize=True)
@given(st.lists(BUFFERS, max_size=10), st.integers(2, 300), st.integers(0, 300))
def test_live_buffers_never_overlap_at_any_size(buffers, a, b):
    sizes = {number: size for number, (size, _, _) in enumerate(buffers)}
    lives = {number: (start, start + length) for number, (_, start, length) in enumerate(buffers)}
    offsets, total = plan_arena(sizes, lives)
    values = {A: a, B: b}
    spans = {m: (evaluate(offsets[m], values), evaluate(offsets[m] + sizes[m], values)) for m in sizes}
    assert all(end <= evaluate(total, values) for _, end in spans.values())
    for x, y in itertools.combinations(sizes, 2):
        if lives[x][0] <= lives[y][1] and lives[y][0] <= lives[x][1]:
            assert spans[x][1] <= spans[y][0] or spans[y][1] <= spans[x][0]


def test_the_arena_does_not_grow_with_depth():
    def layers(x):
        for _ in range(20):
            x = x.softmax(0).softmax(1)
        return x

    x = torch.randn(64, 128)
    (stage,) = compiled_trace(layers, x)[0].program.stages
    assert sum(stage.arenas.values()) <= 2 * x.nbytes
