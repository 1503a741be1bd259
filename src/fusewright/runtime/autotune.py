"""`max-autotune`: times each way to compute a product, with its epilogue, on random data, and remembers the fastest."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from fusewright import compat
from fusewright.devices import device_for
from fusewright.heuristics import LIBRARY, Candidate
from fusewright.ir.graph import map_leaves
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, hint
from fusewright.lower.epilogues import epilogue, has_activation
from fusewright.lower.trace import TensorRef, Trace, tensor_refs
from fusewright.runtime.caches import disk_cache, kernel_cache

ROUNDS = 9
# Reading this much empties any cache, and keeps a GPU busy while the host queues the candidate.
FLUSHED_BYTES = 256 << 20
# The heuristic's choice stands unless another is faster by more than the noise.
MARGIN = 1.02
# Timing a product alone misses that a library's kernel neither overlaps with its neighbours nor shares their launch.
LIBRARY_SECONDS = 1.5e-6
# Sums in another order differ by a rounding of the result, and a wrong tile by far more.
MAX_RELATIVE_ERROR = 0.02


class Built(Protocol):
    run: Callable[..., tuple[Any, ...]]

    def sources(self) -> list[kernel_cache.Source]: ...


class Tuner:
    """Chooses for the products of one trace. `build` compiles a trace with the given candidate for its product."""

    def __init__(self, trace: Trace, build: Callable[[Trace, Candidate], Built]) -> None:
        self.trace, self.build = trace, build
        self.winners: dict[str, Candidate] = {}

    def __call__(self, position: int, candidates: Sequence[Candidate]) -> Candidate:
        candidates = list(dict.fromkeys([*candidates, LIBRARY]))
        where = self.trace.calls[position].results[0].device
        if len(candidates) == 1:
            return LIBRARY
        piece, device = _piece(self.trace, position), device_for(where)
        assert device is not None
        model = torch.cuda.get_device_name(where) if where.type == "cuda" else where.type
        described = repr((piece.calls, candidates)).replace(repr(where), "")
        key = disk_cache.key("autotune", model, device.toolchain.identity, torch.__version__, described)
        if key not in self.winners:
            if saved := disk_cache.read(key):
                self.winners[key] = candidates[int(saved)]
            elif where.type == "cuda" and torch.cuda.is_current_stream_capturing():  # nothing may run now
                self.winners[key] = candidates[0]
            else:
                with compat.without_modes(), compat.without_torch_function(), torch.no_grad():
                    self.winners[key] = self._race(piece, candidates, where)
                disk_cache.write({key: str(candidates.index(self.winners[key])).encode()})
        return self.winners[key]

    def _race(self, piece: Trace, candidates: list[Candidate], where: torch.device) -> Candidate:
        shapes = " ".join(str(list(ref.layout.sizes)) for ref in tensor_refs(piece.calls[0].args))
        title = f"fusewright: tuning product {len(self.winners) + 1}, {shapes}:"
        _show(f"{title} compiling {len(candidates)} candidates")
        built = {candidate: self.build(piece, candidate) for candidate in candidates}
        kernel_cache.load(source for program in built.values() for source in program.sources())

        def results(candidate: Candidate) -> tuple[Any, ...]:
            return built[candidate].run(*_random_inputs(piece))  # an epilogue may overwrite an input

        reference = results(LIBRARY)
        right = [x for x in candidates if x == LIBRARY or all(map(_agrees, results(x), reference))]
        del reference
        inputs, flushed = _random_inputs(piece), torch.zeros(FLUSHED_BYTES // 4, dtype=torch.float32, device=where)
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


def _piece(trace: Trace, position: int) -> Trace:
    """A product and its epilogue at their hinted sizes, on flat inputs. Equal layers give equal pieces."""
    numbers: dict[tuple[int, torch.dtype], int] = {}

    def fixed(leaf: Any) -> Any:
        if type(leaf) is not TensorRef:
            return hint(leaf) if isinstance(leaf, Expr) else leaf
        sizes, strides, offset = map_leaves(hint, tuple(leaf.layout))
        storage = numbers.setdefault((leaf.storage, leaf.dtype), len(numbers))
        return leaf._replace(storage=storage, layout=Layout(sizes, strides, offset % 16))  # only alignment matters

    piece, made = Trace(), dict[int, TensorRef]()
    inputs: dict[int, TensorRef] = {}
    # The library is not charged for arithmetic that the next kernel would take in.
    following = epilogue(trace, position) if has_activation(trace, position) else ()
    for call in (trace.calls[position], *following):
        args, kwargs, results = map_leaves(fixed, (call.args, call.kwargs, call.results))
        piece.calls.append(call._replace(args=args, kwargs=kwargs, results=results, source=""))
        for ref in tensor_refs((args, kwargs)):
            if ref.storage not in made:
                span = max(hint(x.layout.span) for x in (ref, inputs.get(ref.storage, ref)))
                inputs[ref.storage] = ref._replace(layout=Layout((span,), (1,)))
        made |= {ref.storage: ref for ref in results}
    piece.inputs, piece.outputs = list(inputs.values()), list(piece.calls[-1].results)
    return piece


def _random_inputs(piece: Trace) -> list[torch.Tensor]:
    """The same each time, and so small that no sum overflows. The user's generators are not touched."""
    spread = max(hint(size) for ref in tensor_refs(piece.calls[0].args) for size in (1, *ref.layout.sizes)) ** -0.25
    inputs = []
    for ref in tensor_refs(piece.inputs):
        x = torch.ones(hint(ref.layout.numel), dtype=torch.float32, device=ref.device)
        if ref.dtype.is_floating_point:
            x.normal_(0, spread, generator=torch.Generator(ref.device).manual_seed(ref.storage))
        inputs.append(x.to(ref.dtype))
    return inputs


def _agrees(got: torch.Tensor, want: torch.Tensor) -> bool:
    got, want = (x.float().nan_to_num_(0, 0, 0) for x in (got, want))
    return bool((got - want).norm() <= MAX_RELATIVE_ERROR * want.norm())


def _seconds(program: Built, inputs: list[torch.Tensor], flushed: torch.Tensor) -> float:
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
