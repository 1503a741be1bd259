"""`max-autotune`: times each way to compute a product, with its epilogue, on random data, and remembers the fastest."""

import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

from fusewright import compat
from fusewright.devices import device_for
from fusewright.heuristics import LIBRARY, Candidate
from fusewright.ir.graph import Graph, Node
from fusewright.ir.printer import print_graph
from fusewright.ir.sizes import hint
from fusewright.options import Options
from fusewright.plan.excerpts import excerpt
from fusewright.program.assemble import Pipeline
from fusewright.runtime.caches import disk_cache, kernel_cache
from fusewright.runtime.executable import Executable

ROUNDS = 9
# Reading this much empties any cache, and keeps a GPU busy while the host queues the candidate.
FLUSHED_BYTES = 256 << 20
# The heuristic's choice stands unless another is faster by more than the noise.
MARGIN = 1.02
# Timing a product alone misses that a library's kernel neither overlaps with its neighbours nor shares their launch.
LIBRARY_SECONDS = 1.5e-6
# Sums in another order differ by a rounding of the result, and a wrong tile by far more.
MAX_RELATIVE_ERROR = 0.02


class Tuner:
    """A `Chooser` for planning."""

    def __init__(self) -> None:
        self.winners: dict[str, Candidate] = {}

    def __call__(self, product: Node, epilogue: Sequence[Node], candidates: Sequence[Candidate]) -> Candidate:
        candidates, where = list(dict.fromkeys([*candidates, LIBRARY])), product.device
        if len(candidates) == 1:
            return LIBRARY
        device = device_for(where)
        assert device is not None
        model = torch.cuda.get_device_name(where) if where.type == "cuda" else where.type
        described = repr((print_graph(excerpt(product, epilogue)), candidates))
        key = disk_cache.key("autotune", model, device.toolchain.identity, torch.__version__, described)
        if key not in self.winners:
            if saved := disk_cache.read(key):
                self.winners[key] = candidates[int(saved)]
            elif where.type == "cuda" and torch.cuda.is_current_stream_capturing():  # nothing may run now
                self.winners[key] = candidates[0]
            else:
                with compat.without_modes(), compat.without_torch_function(), torch.no_grad():
                    self.winners[key] = self._race(product, epilogue, candidates)
                disk_cache.write({key: str(candidates.index(self.winners[key])).encode()})
        return self.winners[key]

    def _race(self, product: Node, epilogue: Sequence[Node], candidates: list[Candidate]) -> Candidate:
        piece, where = excerpt(product, epilogue), product.device
        shapes = " ".join(str([*map(hint, operand.sizes)]) for operand in product.args[1:])
        title = f"fusewright: tuning product {len(self.winners) + 1}, {shapes}:"
        _show(f"{title} compiling {len(candidates)} candidates")
        built = {candidate: _build(excerpt(product, epilogue), candidate) for candidate in candidates}
        kernel_cache.load(source for program in built.values() for source in program.sources())

        def results(candidate: Candidate) -> tuple[Any, ...]:
            return built[candidate].run(*_random_inputs(piece, product))  # an epilogue may overwrite an input

        reference = results(LIBRARY)
        right = [x for x in candidates if x == LIBRARY or all(map(_agrees, results(x), reference))]
        del reference
        inputs, flushed = (
            _random_inputs(piece, product),
            torch.zeros(FLUSHED_BYTES // 4, dtype=torch.float32, device=where),
        )
        times: dict[Candidate, list[float]] = {candidate: [] for candidate in right}
        for done in range(ROUNDS):  # in turns, so that a drifting clock favours none
            _show(f"{title} timing [{'#' * done:{ROUNDS}}]")
            for candidate in right:
                times[candidate].append(_seconds(built[candidate], inputs, flushed))
        costs = {x: statistics.median(times[x]) + LIBRARY_SECONDS * (x == LIBRARY) for x in right}
        costs[right[0]] /= MARGIN
        winner = min(right, key=costs.__getitem__)
        _show(f"{title} {winner}, {statistics.median(times[winner]) * 1e6:.1f} us", end="\n")
        return winner


def _build(piece: Graph, candidate: Candidate) -> Executable:
    pipeline = Pipeline(device_for, Options(cuda_graphs=False))
    return Executable(pipeline.assemble(pipeline.plan_with(piece, candidate)), device_for, pipeline.options)


def _random_inputs(piece: Graph, product: Node) -> list[torch.Tensor]:
    """The same each time, and so small that no sum overflows. The user's generators are not touched."""
    spread = max(hint(size) for operand in product.args[1:] for size in (1, *operand.sizes)) ** -0.25
    inputs = []
    for node in (node for node in piece.nodes if node.op == "input"):
        x = torch.ones(hint(node.layout.numel), dtype=torch.float32, device=node.device)
        if node.dtype.is_floating_point:
            x.normal_(0, spread, generator=torch.Generator(node.device).manual_seed(node.position))
        inputs.append(x.to(node.dtype))
    return inputs


def _agrees(got: torch.Tensor, want: torch.Tensor) -> bool:
    got, want = (x.float().nan_to_num_(0, 0, 0) for x in (got, want))
    return bool((got - want).norm() <= MAX_RELATIVE_ERROR * want.norm())


def _seconds(program: Executable, inputs: list[torch.Tensor], flushed: torch.Tensor) -> float:
    flushed.amax()
    if not flushed.is_cuda:
        began = time.perf_counter()
        program.run(*inputs)
        return time.perf_counter() - began
    stream = torch.cuda.current_stream(flushed.device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record(stream)
    program.run(*inputs)
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _show(text: str, end: str = "") -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r{text}\x1b[K", end=end, file=sys.stderr, flush=True)
