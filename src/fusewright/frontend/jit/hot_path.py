"""Generates the hot path of one recording: a function that checks all it depended on, runs it and builds the result."""

import builtins
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from operator import call, ne
from types import CodeType, FunctionType
from typing import Any

import torch

from fusewright import compat
from fusewright.frontend.jit.conditions import Generality
from fusewright.frontend.jit.naming import Recording
from fusewright.frontend.jit.situation import Situation
from fusewright.frontend.jit.structure import (
    Branch,
    Category,
    Identity,
    Plain,
    Same,
    TensorKind,
    Unread,
    attribute_names,
    buffer_token,
    category,
    child_names,
    guard_for,
    split,
    value_token,
)
from fusewright.frontend.jit.watch import State, Watch
from fusewright.frontend.overlap import writes_overlap
from fusewright.ir.sizes import Expr, evaluator
from fusewright.lower.trace import Trace, tensor_refs

MISS: Any = object()
# A value for `dry` that lets the probes be compiled. With True, the answer is MISS unless all programs are ready.
EVEN_IF_UNREADY = 1
# Up to this many pairs of a written input and another one are tested for overlap in line.
MAX_INLINE_PAIRS = 8
_data_ptr = torch.Tensor.data_ptr


def miss(args: Any, kwargs: Any) -> Any:
    return MISS


def distance(first: torch.Tensor, other: torch.Tensor) -> Any:
    """In bytes, between two tensors on one storage."""
    if first.untyped_storage() is not other.untyped_storage():
        return None
    return other.storage_offset() * other.element_size() - first.storage_offset() * first.element_size()


class OverlapTest:
    """Whether no written input shares memory with another input. It remembers the last addresses that passed."""

    def __init__(self, recording: Recording) -> None:
        used = {storage: extent for storage, extent in recording.extents.items() if extent[0] != extent[1]}
        self.names = [recording.names[storage] for storage in used]
        self.spans = [(low, high, storage in recording.written) for storage, (low, high) in used.items()]
        self._written = {at for at, span in enumerate(self.spans) if span[2]}
        self.sized = [at for at, span in enumerate(self.spans) if isinstance(span[1], Expr)]
        symbols = [x for x in recording.trace.inputs if isinstance(x, Expr)]
        self._sized_spans = evaluator(tuple(self.spans[at] for at in self.sized), symbols)
        self._passed: tuple[list[int], Sequence[int]] = [], ()

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int] = ()) -> bool:
        addresses, spans, (passed, passed_sizes) = list(map(_data_ptr, tensors)), self.spans, self._passed
        if addresses == passed and sizes == passed_sizes:
            return True
        if self.sized:
            spans = spans.copy()
            for at, span in zip(self.sized, self._sized_spans(*sizes), strict=True):
                spans[at] = span
        placed: Iterable[tuple[int, tuple[int, int, bool]]] = zip(addresses, spans, strict=True)
        if passed:
            moved = {*compress(count(), map(ne, addresses, passed)), *(self.sized if sizes != passed_sizes else ())}
            if self._written.isdisjoint(moved):  # the rest, such as weights, are still clear of what is written
                placed = [(addresses[at], spans[at]) for at in (*moved, *self._written)]
        if writes_overlap((at + low, at + high, flag) for at, (low, high, flag) in placed):
            return False
        self._passed = addresses, sizes
        return True


@lru_cache(maxsize=64)
def _compile(source: str) -> CodeType:
    """Signatures that differ only in shapes and values share their source."""
    return next(c for c in compile(source, "<fusewright.jit>", "exec").co_consts if isinstance(c, CodeType))


class HotPath:
    """`function(args, kwargs, dry=False)` returns the result, or MISS before it has had any effect.

    Its variables are named in the recording: `v3` for a part of the arguments, `s0[5]` for a watched tensor,
    `h[0]` for a hidden one and `e0[0]` for one that a probe made. With `dry` it runs only the probes, and returns
    a dict of its symbols' values in place of a result.
    """

    def __init__(self, recording: Recording, situation: Situation) -> None:
        self._lines: list[str] = []
        self._generality = recording.generality
        self._gathered: list[str] | None = None  # the names in the tuple `inputs`
        self._scope: dict[str, Any] = {"__builtins__": builtins, "MISS": MISS, "distance": distance}
        self._scope.update((f"r{number}", value) for number, value in enumerate(recording.result.constants))
        self._check_modes(recording, situation)
        after_modes = len(self._lines)
        watches = [(each.watch, each.snapshot.state) for each in situation.watched]
        watches += filter(None, [recording.beyond])
        self._lines += [f"n{number} = {self._bind(watch)}.snapshot" for number, (watch, _) in enumerate(watches)]
        # The arguments come first: they are quick to check, and the likelier to differ.
        self._check_arguments(recording, situation)
        if recording.generality:
            self._check_sizes(recording.generality)
        self._check_surroundings(recording, watches)
        self._check_memory(recording)
        self._run(recording)
        if situation.modes.default_devices:  # the programs name their devices, and run faster without that mode
            block = f"with {self._bind(compat.without_torch_function)}():"
            self._lines[after_modes:] = [block, *(f"    {line}" for line in self._lines[after_modes:])]
        self.source = "\n    ".join(["def run(args, kwargs, dry):", *self._lines])
        self.function = FunctionType(_compile(self.source), self._scope, "run", (False,))

    def connect(self, runs: Sequence[Callable[..., Any]]) -> None:
        """Supply the programs: those of the probes, and then the main one."""
        self._scope.update((f"run{number}", run) for number, run in enumerate(runs))

    def connect_sized(self, programs: Any) -> None:
        """Supply the `SizedPrograms` of a recording that holds for many sizes."""
        self._scope.update(programs=programs, select=programs.select)

    def _bind(self, value: Any) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = value
        return name

    def _miss_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return MISS")

    def _check_modes(self, recording: Recording, situation: Situation) -> None:
        modes = situation.modes
        self._miss_if(f"not {self._bind(modes.guard.check)}() or {self._bind(compat.dispatch_mode_count)}()")
        if modes.default_devices:
            self._miss_if(f"{self._bind(compat.default_device_modes)}() != {self._bind(modes.default_devices)}")
        else:
            self._miss_if(f"{self._bind(compat.function_mode_count)}()")
        self._miss_if(f"{self._bind(compat.forward_ad_level)}() >= 0")
        if not situation.arguments.tensors:  # else their guard sees these
            inference, transforming = self._bind(torch.is_inference_mode_enabled), self._bind(compat.is_transforming)
            self._miss_if(f"{inference}() is not {modes.inference} or {transforming}()")
        if flags := recording.flags:
            self._miss_if(
                f"[{', '.join(f'{self._bind(flag)}()' for flag in flags)}] != {self._bind([*map(call, flags)])}"
            )

    def _check_arguments(self, recording: Recording, situation: Situation) -> None:
        tokens = enumerate(situation.arguments.tokens)
        self._match("args", tokens, is_root=True)
        self._match("kwargs", tokens, is_root=True)
        if situation.carried:
            owners = [number for number, each in enumerate(situation.watched) if each.snapshot.carried]
            self._lines.append(f"places = {' + '.join(f'n{number}.carried' for number in owners)}")
            self._lines.append("carried = [place.get() for place in places]")
            self._match("carried", tokens, is_root=True)
        if tensors := situation.arguments.tensors:
            positions = [situation.arguments.positions[id(tensor)] for tensor in tensors]
            kinds = [self._opened(at, situation.arguments.tokens[at]) for at in positions]
            self._miss_if(f"not {self._bind(guard_for(tensors, kinds))}({', '.join(f'v{at}' for at in positions)})")
            for at in positions if recording.looks_up_attributes else ():
                names = situation.arguments.tokens[at].attributes
                held = vars(situation.arguments.items[at])  # with the marks that `attribute_names` leaves out
                marks = "".join(f" or {name!r} not in v{at}.__dict__" for name in held if name not in names)
                has_others = f"(len(v{at}.__dict__) != {len(held)}{marks})" if held else f"v{at}.__dict__"
                self._miss_if(f"{has_others} and {self._bind(attribute_names)}(v{at}) != {names!r}")

    def _opened(self, position: int, kind: TensorKind) -> TensorKind:
        """With None for the sizes and strides that have symbols."""
        if not self._generality or position not in self._generality.tensors:
            return kind
        sizes, strides = ([x if type(x) is int else None for x in part] for part in self._generality.tensors[position])
        return kind._replace(sizes=tuple(sizes), strides=tuple(strides))  # type: ignore[arg-type]

    def _check_sizes(self, generality: Generality) -> None:
        """The first place that has a symbol gives its value, and the other places must agree."""
        places = [(f"v{at}", source) for at, source in generality.ints.items()]
        for at, (sizes, strides) in generality.tensors.items():
            places += [(f"v{at}.shape[{dim}]", x) for dim, x in enumerate(sizes) if isinstance(x, str)]
            places += [(f"v{at}.stride()[{dim}]", x) for dim, x in enumerate(strides) if isinstance(x, str)]
        names, given = {symbol: f"z{number}" for number, symbol in enumerate(generality.conditions.given)}, set()
        tests = []
        for place, source in places:
            if source in names and source not in given:
                given.add(source)
                self._lines.append(f"{names[source]} = {place}")
            else:
                tests.append(f"{place} != {'*'.join(names.get(factor, factor) for factor in source.split('*'))}")
        for test in tests:
            self._miss_if(test)
        self._lines.append(f"sized = select({', '.join(names.values())})")
        self._miss_if("sized is None or dry is True and not programs.is_ready(sized.sizes)")

    def _match(self, expression: str, tokens: Iterator[tuple[int, Any]], is_root: bool = False) -> None:
        """Test that the expression has the next tokens. The guard over all tensors follows."""
        position, token = next(tokens)
        name = expression if is_root else f"v{position}"
        if not is_root:
            self._lines.append(f"{name} = {expression}")
        children: list[str] = []
        if type(token) is Same:
            self._miss_if(f"{name} is not v{token.position}")
        elif type(token) is Unread:
            self._miss_if(f"{name} is MISS")
        elif type(token) is Identity:
            self._miss_if(f"{name} is not {self._bind(token.get)}() or {name} is None")
        elif self._generality and position in self._generality.ints:
            self._miss_if(f"type({name}) is not int")
        elif type(token) is Plain:
            self._miss_if(self._differs(name, token))
        elif type(token) is TensorKind:
            children = [f"getattr({name}, {attribute!r}, MISS)" for attribute in token.attributes]
        else:
            children = self._open(name, token, is_root)
        for child in children:
            self._match(child, tokens)

    def _differs(self, name: str, token: Plain) -> str:
        if token.kind in (bool, type(None)):
            return f"{name} is not {token.value}"
        other_type = f"type({name}) is not {self._bind(token.kind)}"
        if token.kind in (int, str, torch.dtype, torch.device):
            return f"{other_type} or {name} != {self._bind(token.value)}"
        if token.kind is float and abs(float(token.value)) > 0:
            return f"{other_type} or {name} != {self._bind(float(token.value))}"
        tokenize = buffer_token if category(token.kind) is Category.BUFFER else value_token
        return f"{other_type} or {self._bind(tokenize)}({name}) != {self._bind(token)}"

    def _open(self, name: str, branch: Branch, is_root: bool) -> list[str]:
        """Test a container or an object itself, and return the expressions for its children."""
        if not is_root:
            self._miss_if(f"type({name}) is not {self._bind(branch.kind)}")
        if branch.kind in (list, tuple, torch.Size):
            self._miss_if(f"len({name}) != {branch.length}")
        elif branch.kind is dict and branch.keys is not None:
            self._miss_if(f"tuple({name}) != {branch.keys!r}" if branch.keys else name)
        elif category(branch.kind) is Category.OBJECT:
            self._lines.append(f"{name}_ = {name}.__dict__")
            self._miss_if(f"len({name}_) != {len(branch.attributes)}")
            return [f"{name}_.get({attribute!r}, MISS)" for attribute in branch.attributes]
        else:
            self._lines.append(f"branch, {name}_ = {self._bind(split)}({name})")
            self._miss_if(f"branch != {self._bind(branch)}")
            return [f"{name}_[{index}]" for index in range(branch.length + len(branch.attributes))]
        return [name + step for step in child_names(branch)]

    def _check_surroundings(self, recording: Recording, watches: list[tuple[Watch, State]]) -> None:
        for number, (watch, state) in enumerate(watches):
            if not (watch.snapshot.is_constant and watch.snapshot.state is state):
                self._lines.append(f"s{number} = n{number}.tensors()")
                self._miss_if(f"s{number} is None or n{number}.state is not {self._bind(state)}")
        if recording.hidden:
            refs = [source.tensor for source in recording.hidden]
            self._lines.append(f"h = [ref() for ref in {self._bind(refs)}]")
            self._miss_if(f"not {self._bind(guard_for([ref() for ref in refs]))}(*h)")

    def _check_memory(self, recording: Recording) -> None:
        for condition in recording.conditions:
            self._miss_if(f"not ({condition})")
        test = OverlapTest(recording)
        inputs = list(zip(test.names, test.spans, strict=True))
        if len(recording.written) * (len(inputs) - 1) > (0 if test.sized else MAX_INLINE_PAIRS):
            self._gathered = test.names
            self._lines.append(f"inputs = ({', '.join(test.names)},)")
            return self._miss_if(f"not {self._bind(test)}(inputs{', sized.sizes' * bool(test.sized)})")
        for index, (a, (a_low, a_high, a_written)) in enumerate(inputs):
            for b, (b_low, b_high, b_written) in inputs[:index]:
                if a_written or b_written:
                    low, high = self._bind(b_low - a_high), self._bind(b_high - a_low)
                    self._miss_if(f"{low} < {a}.data_ptr() - {b}.data_ptr() < {high}")
        return None

    def _run(self, recording: Recording) -> None:
        def inputs(trace: Trace) -> str:
            names = [recording.names[ref.storage] for ref in tensor_refs(trace.inputs)]
            return "*inputs" if names == self._gathered else ", ".join(names)

        lines, is_general = self._lines, recording.generality is not None
        for number, probe in enumerate(recording.probes):
            lines.append(f"out = {f'sized.runs[{number}]' if is_general else f'run{number}'}({inputs(probe.trace)})")
            lines.append(f"e{number} = None if out is MISS else {self._bind(probe.check)}(out)")
            self._miss_if(f"e{number} is None")
        lines.append(f"if dry: return {'sized.names' if is_general else '{}'}")
        if is_general:
            lines += [
                "if fixed := sized.fixed:",
                "    programs.latest = fixed",
                f"    out = fixed.run({inputs(recording.trace)})",
            ]
            lines.append(f"elif (out := programs.run_main(sized, {inputs(recording.trace)})) is MISS: return MISS")
        else:
            lines.append(f"out = run{len(recording.probes)}({inputs(recording.trace)})")
        lines += [*recording.result.lines, f"return {recording.result.expression}"]
