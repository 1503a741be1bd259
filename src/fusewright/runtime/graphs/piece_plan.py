"""Which stages of a program are pieces, and where what they share with other stages lies.

A piece is a stage that provably treats each token alone. The memories that pass into or out of a piece lie in one
block, sized for the most tokens, and a call with fewer uses the start of each. Weights and caches stay where they are.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.errors import Unsupported
from fusewright.ir.sizes import Expr, evaluate, hint
from fusewright.program.memory_plan import plan_arena
from fusewright.program.program import CallStep, Program, Stage
from fusewright.runtime.graphs.replay import SMALL_INPUT_BYTES
from fusewright.runtime.graphs.tokenwise import is_tokenwise, row_bytes


@dataclass(frozen=True)
class PiecePlan:
    tokens: Expr | None  # None if the pieces' sizes are all constant
    sizes: list[int]  # the numbers of tokens to capture, rising; [0] without `tokens`
    pieces: list[int]  # positions among the stages
    whole: Stage  # what all the stages together take, give and change
    in_block: list[Stage]  # the stages, made to take from the block what they would allocate
    fixed: list[int]  # inputs that the graphs address where they are
    staged: list[int]  # inputs that are copied into the block
    offsets: dict[int, int]  # of each memory in the block
    rows: dict[int, int]  # its bytes for each token, or 0 if its size is constant
    block_bytes: int
    dying: list[list[int]]  # for each stage, the memories that nothing needs after it


def plan_pieces(program: Program, pinned: set[int], capture_sizes: Sequence[int]) -> PiecePlan:
    """`pinned` memories must not be copied. Raises Unsupported if there can be no pieces."""
    stages, memories = program.stages, program.memories
    if any(stage.binds for stage in stages):
        raise Unsupported("a size depends on data")
    tokens = max([None, *stages[0].symbols], key=lambda symbol: len(_find_pieces(program, symbol)))
    pieces = _find_pieces(program, tokens)
    sizes = [0] if tokens is None else [size for size in capture_sizes if size >= (tokens.args[1] or 0)]
    if not pieces or not sizes:
        raise Unsupported("no stretch of it provably treats each token alone, with the tokens as its slowest dimension")

    whole = _merged(program)
    rows = {m: row_bytes(memories[m], tokens) or 0 for at in pieces for m in (*stages[at].takes, *stages[at].gives)}

    def stays(memory: int) -> bool:
        is_large = hint(memories[memory].nbytes) > SMALL_INPUT_BYTES
        return rows[memory] == 0 and (is_large or memory in pinned or memory in whole.changes)

    inputs = [memory for memory in whole.takes if memory in rows]
    fixed, staged = [m for m in inputs if stays(m)], [m for m in inputs if not stays(m)]
    made = rows.keys() - set(inputs)
    if not pinned.isdisjoint(staged) or not all(memories[memory].layout.is_dense for memory in made):
        raise Unsupported("a tensor that passes between its pieces cannot be copied")

    lives = _lives(stages, whole)
    most = {} if tokens is None else {tokens: sizes[-1]}
    offsets, total = plan_arena({m: evaluate(memories[m].nbytes, most) for m in (*staged, *sorted(made))}, lives)
    dying = [[memory for memory in stage.takes if lives[memory][1] == at] for at, stage in enumerate(stages)]
    placed = {memory: hint(offset) for memory, offset in offsets.items()}
    # Integers that a stage makes at the true size are copied in, because their padding must be filled.
    unpadded = {memory for memory in made if memories[memory].dtype.is_floating_point}
    in_block = [_taking(stage, made if at in pieces else unpadded) for at, stage in enumerate(stages)]
    return PiecePlan(tokens, sizes, pieces, whole, in_block, fixed, staged, placed, rows, hint(total), dying)


def _find_pieces(program: Program, tokens: Expr | None) -> list[int]:
    """All on one device."""
    found = {at: s.steps[0].device for at, s in enumerate(program.stages) if is_tokenwise(s, program.memories, tokens)}
    return [at for at, device in found.items() if device == found[min(found)]]


def _taking(stage: Stage, memories: set[int]) -> Stage:
    """The results of calls are still given: PyTorch allocates those."""
    results = {memory for step in stage.steps if isinstance(step, CallStep) for memory in step.results.values()}
    taken = tuple(memory for memory in stage.gives if memory in memories and memory not in results)
    return replace(stage, takes=stage.takes + taken, gives=tuple(m for m in stage.gives if m not in taken))


def _merged(program: Program) -> Stage:
    stages = program.stages
    made = {memory for stage in stages for memory in stage.gives}
    takes = tuple(dict.fromkeys(memory for stage in stages for memory in stage.takes if memory not in made))
    gives = tuple(dict.fromkeys(window.memory for window in program.returned if window.memory in made))
    changes = frozenset(memory for stage in stages for memory in stage.changes if memory not in made)
    return replace(stages[0], takes=takes, gives=gives, changes=changes)


def _lives(stages: Sequence[Stage], whole: Stage) -> dict[int, tuple[int, int]]:
    """The first and the last stage in which each memory must keep its values."""
    uses = defaultdict(list, {memory: [0] for memory in whole.takes})
    for at, stage in enumerate(stages):
        for memory in (*stage.takes, *stage.gives):
            uses[memory].append(at)
    for memory in (*whole.gives, *whole.changes):
        uses[memory].append(len(stages))
    return {memory: (found[0], found[-1]) for memory, found in uses.items()}
