"""Writes the script of one stage: allocations, launches and fallback calls, in a straight line."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch

from fusewright import compat
from fusewright.counters import counters
from fusewright.devices import plugin_for
from fusewright.ir.graph import Operand, leaves
from fusewright.options import Options
from fusewright.program.program import CallStep, KernelStep, Memory, Stage, Step, Window
from fusewright.runtime.fallbacks import DIRECT_CALLS, bind_results, conform
from fusewright.runtime.script import Script, is_plain, listed

# Takes the tensors of `Stage.takes`. Returns those of `Stage.gives`, then the values of `Stage.binds`.
Bound = Callable[..., tuple[Any, ...]]


class StageWriter:
    """In the script, `t3` is the tensor of memory 3, `p3` its address, and `n` holds all that depends on sizes."""

    def __init__(self, stage: Stage, memories: Sequence[Memory], options: Options) -> None:
        self.stage, self.memories, self.options = stage, memories, options
        self.script = Script(counters=counters, leaves=leaves)
        self.alignment = max(plugin_for(where).alignment for where in {step.device for step in stage.steps})
        self.body: list[str] = []
        self.setup: list[str] = []  # runs once for each binding
        self.numbers: dict[Any, int] = {}
        self.runs: list[tuple[list[KernelStep], dict[int, int]]] = []  # with each memory's place among the arguments
        self.allocated: list[int] = []
        self.taken = set(stage.takes)
        self.existing = {*stage.takes, *stage.offsets}
        self.arenas: dict[torch.device, dict[torch.dtype | None, str]] = {}  # those made so far, with their typed views

    def number(self, sizes: Any) -> str:
        return f"n[{self.numbers.setdefault(sizes, len(self.numbers))}]"

    def groups(self) -> list[list[Step]]:
        """Each call alone, and runs of kernels on one device, which get one launcher."""
        grouped = groupby(self.stage.steps, lambda step: step.device if isinstance(step, KernelStep) else id(step))
        return [list(steps) for _, steps in grouped]

    def write(self) -> Callable[..., Bound]:
        stage, script = self.stage, self.script
        groups = self.groups()
        last_use = {memory: at for at, steps in enumerate(groups) for step in steps for memory in step.memories}
        kept = {*stage.takes, *stage.gives, *stage.offsets}
        for at, steps in enumerate(groups):
            used = dict.fromkeys(memory for step in steps for memory in step.memories)
            if isinstance(steps[0], CallStep):
                self.call(steps[0])
            else:
                self.launch(steps, list(used))  # type: ignore[arg-type]
            if dead := [f"t{memory}" for memory in used if last_use[memory] == at and memory not in kept]:
                self.body.append(f"del {', '.join(dead)}")

        tensors = listed(f"t{memory}" for memory in stage.takes)
        addressed = sorted({memory for _, bases in self.runs for memory in bases}.intersection(stage.takes))
        lines = [f"p{memory} = t{memory}.data_ptr()" for memory in addressed]
        for start in range(0, len(addressed), 64):  # Python's compiler recurses into a long expression
            bits = " | ".join(f"p{memory}" for memory in addressed[start : start + 64])
            lines.append(f"if ({bits}) & {self.alignment - 1} and realign: return realign({tensors})")
        if calls := len(groups) - len(self.runs):
            guards = f"{script.constant(compat.without_autograd)}(), {script.constant(compat.without_autocast)}()"
            lines += [f"counters.fallback_calls += {calls}", f"with {guards}:", *("  " + line for line in self.body)]
        else:
            lines += self.body
        lines += ["counters.kernel_launches += launches"] * bool(self.runs)
        lines.append(f"return ({listed([*(f't{memory}' for memory in stage.gives), *stage.binds])})")
        head = ["def make(values, n, launch, allocate, make_arena, launches, realign):"]
        head += [*("  " + line for line in self.setup), f"  def run({tensors}):"]
        script.lines = [*head, *("    " + line for line in lines), "  return run"]
        return script.function("make")

    def arena(self, device: torch.device, dtype: torch.dtype | None = None) -> str:
        """The name of a device's arena as a tensor of `dtype`. Without one it is None where it would be empty."""
        number = list(self.stage.arenas).index(device)
        if device not in self.arenas:
            self.arenas[device] = {None: f"a{number}"}
            self.body.append(f"a{number} = make_arena[{number}]() if make_arena[{number}] else None")
            self.body.append(f"pa{number} = 0 if a{number} is None else a{number}.data_ptr()")
        views = self.arenas[device]
        if dtype not in views:
            views[dtype], kind = f"a{number}_{len(views)}", self.script.constant(dtype)
            empty = f"{self.script.constant(torch.empty)}(0, dtype={kind}, device={self.script.constant(device)})"
            self.body.append(f"{views[dtype]} = {empty} if a{number} is None else a{number}.view({kind})")
        return views[dtype]

    def allocate(self, memories: list[int]) -> None:
        for memory in memories:
            if memory not in self.existing:
                layout, dtype, _ = self.memories[memory]
                described = f"{self.number(layout.sizes)}, {self.number(layout.strides)}, {self.script.constant(dtype)}"
                self.body.append(f"t{memory} = allocate[{len(self.allocated)}]({described})")
                self.allocated.append(memory)
                self.existing.add(memory)

    def launch(self, steps: list[KernelStep], used: list[int]) -> None:
        self.allocate(used)
        own = [memory for memory in used if memory not in self.stage.offsets]
        addresses = [f"p{memory}" if memory in self.taken else f"t{memory}.data_ptr()" for memory in own]
        arena = self.arena(steps[0].device)
        self.body.append(f"launch[{len(self.runs)}](p{arena}, {', '.join(addresses)})")
        self.runs.append((steps, {memory: place for place, memory in enumerate(own, 1)}))

    def tensor(self, window: Window, operand: Operand) -> str:
        memory, (sizes, strides, offset) = self.memories[window.memory], window.layout
        name, plain = f"t{window.memory}", is_plain(memory, window, operand)
        if window.memory in self.stage.offsets:
            name = self.arena(memory.device, window.dtype)
            offset += self.stage.offsets[window.memory] // window.dtype.itemsize
        elif plain and window.layout == memory.layout:
            return name
        described = f"{name}, {self.number(sizes)}, {self.number(strides)}, {self.number(offset)}"
        if plain:
            return f"reinterpret({described})"
        return f"retyped({described}, {self.script.constant(window.dtype)}, {operand.conj}, {operand.neg})"

    def call(self, step: CallStep) -> None:
        spec, script, plugin = step.fallback, self.script, plugin_for(step.device)
        low_bits = plugin.alignment - 1
        self.allocate([window.memory for window in step.operands])

        def argument(tree: Any) -> str:
            return script.argument(tree, lambda x: self.tensor(step.operands[x.position], x), self.number)

        args = [*map(argument, spec.args)]
        if spec.kwargs:
            args.append(f"**{{{listed(f'{script.constant(k)}: {argument(v)}' for k, v in spec.kwargs.items())}}}")
        function = script.constant(DIRECT_CALLS.get(spec.op) or compat.direct_call(spec.op))
        if spec.op in DIRECT_CALLS:
            self.setup.append(f"f{len(self.setup)} = {function}()")
            function = f"f{len(self.setup) - 1}"
        call = f"{function}({', '.join(args)})"
        self.existing.update(step.results.values())
        if spec.binds:
            targets = listed([*(f"t{memory}" for memory in step.results.values()), *spec.binds])
            known = f"dict(zip({script.constant(self.stage.symbols)}, values))"
            first = self.tensor(step.operands[0], Operand(0)) if step.operands else None
            bind = script.constant(partial(bind_results, step, self.options, plugin=plugin))
            self.body.append(f"{targets} = {bind}({known}, {first}, {call})")
            return
        if not step.results:
            self.body.append(call)
        elif [str(result.type) for result in compat.schema(spec.op).returns] == ["Tensor"]:
            self.body.append(f"t{step.results[0]} = {call}")
        else:
            targets = listed(f"t{step.results[at]}" if at in step.results else "_" for at in range(len(spec.results)))
            self.body += [f"{targets} = leaves({call})", "_ = None"]
        for position, memory in step.results.items():
            promise, name = spec.results[position], f"t{memory}"
            assert promise and promise.layout
            sizes, strides = self.number(promise.layout.sizes), self.number(promise.layout.strides)
            tests = [f"{name}.shape != {sizes}", f"{name}.stride() != {strides}", f"{name}.data_ptr() & {low_bits}"]
            tests += [f"{name}.dtype is not {script.constant(promise.dtype)}"]
            tests += [f"{name}.is_conj() != {promise.conj}"] * self.memories[memory].dtype.is_complex
            if spec.op.namespace != "aten":
                tests = [f"{name} is None", *tests, f"{name}.device != {script.constant(promise.device)}"]
            mend = script.constant(partial(conform, step, self.options, position, plugin=plugin))
            self.body.append(f"if {' or '.join(tests)}: {name} = {mend}({name}, {sizes}, {strides})")
