"""`options={"check": True}`: after each step, what its kernels stored is compared with the interpreter's result."""

import tempfile
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.errors import CheckError
from fusewright.fusion.notes import Definition
from fusewright.fusion.scheduler import Launch
from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.printer import print_graph
from fusewright.ir.sizes import Expr, evaluate
from fusewright.program.program import KernelStep, Program, Stage
from fusewright.runtime.inspect.bounds import Bounds

_SCRIPT = """
from pathlib import Path

from fusewright.report.reproduce import reproduce

reproduce(Path(__file__).with_name("case.pt"))
"""


class Bytes(NamedTuple):
    """A memory. A view of an input may reach to either side of it, so `data` is all of its storage."""

    data: torch.Tensor
    start: int

    def copy(self, device: torch.device) -> "Bytes":
        return Bytes(self.data.to(device, copy=True), self.start)

    def tensor(self) -> torch.Tensor:
        return self.data[self.start :]


def memories_of(
    program: Program, stage: Stage, step: KernelStep, sizes: dict[Expr, int], own: Sequence[int], tensors: Sequence[Any]
) -> dict[int, Bytes]:
    """All that a step uses. `tensors` are the arena, if there is one, and then those of the memories `own`."""
    arena, given = tensors[0], dict(zip(own, tensors[1:], strict=True))

    def found(memory: int) -> Bytes:
        if (tensor := given.get(memory)) is not None:
            data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            return Bytes(data, int(tensor.storage_offset()) * tensor.itemsize)
        if arena is None:
            return Bytes(torch.empty(0, dtype=torch.uint8, device=step.device), 0)
        start = evaluate(stage.offsets[memory], sizes)
        return Bytes(arena[start : start + evaluate(program.memories[memory].nbytes, sizes)], 0)

    return {memory: found(memory) for memory in step.memories}


class Checker:
    """Checks one step at known sizes."""

    def __init__(
        self, program: Program, stage: Stage, step: KernelStep, sizes: dict[Expr, int], launches: Sequence[Launch]
    ) -> None:
        self.program, self.stage, self.step, self.sizes, self.launches = program, stage, step, sizes, launches
        self.where = step.device if step.device.type == "cuda" else torch.device("cpu")

    def run(self, launch: Callable[..., None], own: Sequence[int], saves: bool, *tensors: torch.Tensor) -> None:
        """`tensors` are the arena, and then those of the memories `own`. With `saves`, a failure leaves a script."""
        if self.where.type == "cuda" and torch.cuda.is_current_stream_capturing():  # nothing can be read now
            return launch(*tensors)
        with compat.without_modes(), compat.without_torch_function(), compat.without_autocast(), torch.no_grad():
            live = memories_of(self.program, self.stage, self.step, self.sizes, own, tensors)
            before = live | {memory: live[memory].copy(self.where) for memory in self.step.written}
            launch(*tensors)
            for which in range(len(self.step.kernels)):
                if problem := self._compare(which, before, live):
                    raise CheckError(problem + (self._save(which, problem, before) if saves else ""))
        return None

    def _compare(self, which: int, before: Mapping[int, Bytes], after: Mapping[int, Bytes]) -> str | None:
        definition, memories = self.step.notes[which].definition, self.step.buffers[which]
        assert definition is not None
        bounds, bases = Bounds(self.sizes, self.where), {node.base for node in definition.nodes}
        stored = [node for node in definition.buffers if node.op != "input"]
        if not any(evaluate(node.layout.numel, self.sizes) for node in stored):
            return None
        for node in definition.nodes:
            if node.op != "input":
                bounds.add(node)
            elif node not in definition.buffers:  # a piece of a concatenation that the kernel never reaches
                data = torch.zeros(evaluate(node.nbytes, self.sizes), dtype=torch.uint8, device=self.where)
                bounds.low[node] = bounds.high[node] = data
            else:
                memory = before[memories[definition.buffers[node]]]
                for values in (bounds.low, bounds.high):
                    values[node] = (memory.copy(self.where) if node in bases else memory).tensor().to(self.where)
        for node in stored:
            buffer = after[memories[definition.buffers[node]]].tensor().to(self.where)
            for view in _written_views(node, definition):
                got = bounds.view_of(buffer, view)
                if (wrong := bounds.misses(view, got)).any():
                    return self._describe(which, node, wrong, got, *bounds.interval(view))
        return None

    def _describe(self, which: int, node: Node, wrong: torch.Tensor, *values: torch.Tensor) -> str:
        launches = [x for x in self.launches if any(pointer[0] == which for pointer in x.pointers)]
        index = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
        got, low, high = (format(x[index].item(), ".9g" if x.is_floating_point() else "") for x in values)
        ops = "".join(f"\n  {op} ({source})" for op, source in self.step.notes[which].ops)
        return (
            f"The kernel {launches[-1].name} differs from the interpreter in the result of "
            f"{getattr(node.source, 'op', node.op)} ({node.source}).\n"
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. The first, at {list(index)}, is {got} "
            f"where it should be {low if low == high else f'between {low} and {high}'}.\nThe kernel fuses:{ops}"
        )

    def _save(self, which: int, problem: str, before: Mapping[int, Bytes]) -> str:
        step, definition = self.step, self.step.notes[which].definition
        assert definition is not None
        alone = replace(self.stage, steps=(step,), takes=tuple(before), gives=(), offsets={}, arenas={step.device: 0})
        program = replace(self.program, inputs=(), constants={}, stages=(alone,), returned=(), outputs=())
        text = f"{problem}\n\n{print_graph(Graph(definition.nodes, [], [], []), sources=True).removesuffix('return ')}"
        # A file name is the user's text, and must not end a comment.
        lines = (line.encode("unicode_escape").decode() for line in text.strip().split("\n"))
        try:
            folder = Path(tempfile.mkdtemp(prefix="fusewright-check-"))
            (folder / "repro.py").write_text(textwrap.indent("\n".join(lines), "# ", lambda _: True) + "\n" + _SCRIPT)
            with (folder / "case.pt").open("wb") as file:
                torch.save((program, self.sizes, [x.copy(torch.device("cpu")) for x in before.values()]), file)
        except (OSError, RuntimeError) as error:
            return f"\nA script that reproduces this could not be written: {error}"
        return f"\nThis is a fault in Fusewright. To reproduce it, run {folder / 'repro.py'}"


def _written_views(node: Node, definition: Definition) -> list[View]:
    """A scatter's target is in its last version's memory. The rest of that memory must be as it was."""
    if node.op != "scatter":
        return [node.whole]
    last = node
    for later in definition.nodes:
        last = later if later.base is last else last
    target = node.args[0]._replace(node=last)
    return [target, last.whole] if target.dtype == last.dtype else [target]
