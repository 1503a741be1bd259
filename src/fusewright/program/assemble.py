"""The pipeline, from a trace to a Program."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace
from typing import NamedTuple

import torch

from fusewright.devices.protocol import Device
from fusewright.fusion.emit import Fused
from fusewright.fusion.notes import Annotator, origin
from fusewright.fusion.packing import pack
from fusewright.fusion.segmenter import segment
from fusewright.heuristics import Candidate
from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.sizes import Expr, Size, symbols_of
from fusewright.ir.verifier import verify
from fusewright.lower import schema
from fusewright.lower.driver import Veto, lower
from fusewright.lower.trace import TensorRef, Trace
from fusewright.options import Options
from fusewright.passes.collectives import hold_until_waited
from fusewright.passes.dead_code import drop_dead_code
from fusewright.passes.reinplace import KeptCopy, is_owned, reinplace
from fusewright.passes.selections import narrow_selections
from fusewright.passes.share import share
from fusewright.passes.unread import narrow_to_what_is_read
from fusewright.passes.updates import hoist_updates
from fusewright.plan.assumptions import CaseAssumptions
from fusewright.plan.convolutions import Preferences, rearrange_convolutions
from fusewright.plan.layouts import lay_out_rows
from fusewright.plan.planner import Choices, Chooser, Strategy, choose, force
from fusewright.plan.split_reductions import split_reductions
from fusewright.program.dump import Dump
from fusewright.program.memory_plan import in_place_pairs, plan_arena
from fusewright.program.program import CallStep, KernelStep, Memory, Program, Stage, Step, Window
from fusewright.program.release import release_points

Devices = Callable[[torch.device], Device | None]
_SPLIT = "a long reduction with few results is split in two, to fill the device"


class Planned(NamedTuple):
    """A graph in which every choice between a template and a library is made."""

    graph: Graph
    choices: Choices
    dump: Dump
    released: frozenset[int] = frozenset()  # the positions of the inputs that the caller gives up
    donated: frozenset[int] = frozenset()  # and of those whose memory it gives up too


class Pipeline:
    def __init__(
        self, devices: Devices, options: Options, chooser: Chooser | None = None, libraries: bool = True
    ) -> None:
        """Without `libraries`, every product and attention that a template can do is generated."""
        self.devices, self.options = devices, options
        self.strategy = Strategy(options.templates, libraries, chooser)

    def plan(self, trace: Trace, sizes: CaseAssumptions) -> Planned:
        dump = Dump(self.options)
        dump.trace(trace)
        calls = [call._replace(source=origin(call.source, call.op)) for call in trace.calls]
        graph = lower(replace(trace, calls=calls), self.devices, self.options.splits_at, self._veto, sizes.at_most)
        dump.graph("lowered", graph)
        narrow_to_what_is_read(graph)
        rearrange_convolutions(graph, self._preferences)
        given_up = (
            frozenset(at for at, x in enumerate(trace.inputs) if isinstance(x, TensorRef) and x.storage in storages)
            for storages in (trace.released, trace.donated)
        )
        return Planned(graph, choose(graph, self.generator, sizes, self.strategy), dump, *given_up)

    def plan_with(self, graph: Graph, candidate: Candidate) -> Planned:
        """A graph of one product with static sizes, computed in the given way."""
        return Planned(graph, force(graph, candidate), Dump(self.options))

    def assemble(self, planned: Planned) -> Program:
        graph, choices, dump, released, donated = planned
        lay_out_rows(graph)
        hold_until_waited(graph)
        narrow_selections(graph)
        drop_dead_code(graph)
        share(graph)
        dump.graph("simplified", graph)
        copies = reinplace(graph)
        hoist_updates(graph)
        unsplit = set(graph.nodes)
        split_reductions(graph, lambda node, *sizes: self.generator(node.device).splits(*sizes))
        verify(graph)
        dump.graph("before-fusion", graph)
        reasons = {node: _SPLIT for node in graph.nodes if node not in unsplit}
        segments = segment(graph, self.generator, reasons)
        assembler = _Assembler(graph, self.devices, self.options, Annotator(segments, reasons, self.options.check))
        program = assembler.program(pack(graph, segments, self.generator, choices), copies, released, donated)
        dump.program(program)
        return program

    def generator(self, where: torch.device) -> Device:
        device = self.devices(where)
        assert device is not None, f"lowering made a primitive on {where}"
        return device

    def _preferences(self, x: View, weight: View) -> Preferences:
        device = self.devices(x.node.device)
        return Preferences() if device is None else device.convolves(x, weight)

    def _veto(self, where: torch.device) -> Veto | None:
        return getattr(self.devices(where), "veto", None)  # only a plug-in's device has one


class _Assembler:
    def __init__(self, graph: Graph, devices: Devices, options: Options, annotate: Annotator) -> None:
        self.graph, self.devices, self.options, self.annotate = graph, devices, options, annotate
        self.first_versions = graph.memories()
        self.numbers: dict[Node, int] = {}  # by first version
        self.memories: list[Memory] = []

    def memory(self, node: Node) -> int:
        first = self.first_versions[node]
        if first not in self.numbers:
            self.numbers[first] = len(self.memories)
            self.memories.append(Memory(first.layout, first.dtype, first.device))
        return self.numbers[first]

    def window(self, view: View) -> Window:
        return Window(self.memory(view.node), view.layout, view.dtype)

    def program(
        self,
        packed: list[list[Fused] | Node],
        copies: list[KeptCopy],
        released: frozenset[int],
        donated: frozenset[int],
    ) -> Program:
        graph = self.graph
        inputs = tuple(self.window(x.whole) if isinstance(x, Node) else x for x in graph.inputs)
        constants = {self.memory(node): graph.constants[node.position] for node in graph.nodes if node.op == "constant"}
        existing = set(range(len(self.memories)))
        steps = self.steps(packed, {x.memory for at in donated if isinstance(x := inputs[at], Window)})
        returned = tuple(map(self.window, graph.returned))
        described = [(*x.layout.sizes, *x.layout.strides) if isinstance(x, Window) else (x,) for x in inputs]
        symbols = sorted(symbols_of(size for sizes in described for size in sizes), key=str)
        kept = {window.memory for window in returned}
        freed = frozenset(x.memory for at, x in enumerate(inputs) if isinstance(x, Window) and at in released) - kept
        stages = self.stages(steps, existing, kept, symbols, release_points(steps, self.memories, freed))
        bases = {node.base for node in graph.nodes}
        written = tuple(at for at, node in enumerate(graph.inputs) if isinstance(node, Node) and node in bases)
        return Program(
            tuple(self.memories),
            inputs,
            constants,
            written,
            stages,
            returned,
            tuple(graph.outputs),
            tuple(copies),
            freed,
        )

    def steps(self, packed: list[list[Fused] | Node], donated: Container[int]) -> list[Step]:
        first = self.first_versions
        results: dict[Node, list[Node]] = {step: [] for step in packed if isinstance(step, Node)}
        for node in self.graph.nodes:
            if node.op in ("result", "written"):
                results[node.args[-1].node].append(node)
        last_use = {first[node]: at for at, step in enumerate(packed) for node in _nodes(step)}
        last_use |= {first[view.node]: len(packed) for view in self.graph.returned}
        steps: list[Step] = []
        for at, step in enumerate(packed):
            if isinstance(step, Node):
                made = {node.position: self.memory(node) for node in results[step] if not node.base}
                written = tuple(self.memory(node) for node in results[step] if node.base)
                operands = tuple(map(self.window, step.args))
                steps.append(CallStep(step.device, step.fallback, operands, made, written, step.source or ""))
                continue
            uses = Counter(first[node] for node in _nodes(step))
            dying = {node for node, count in uses.items() if count == 1 and last_use[node] == at}
            for kernel, nodes in step:
                for stored, loaded in in_place_pairs(kernel):
                    new, old = nodes[stored], first[nodes[loaded]]
                    # A result never lies in an input's memory, which the program empties.
                    is_returned = last_use[first[new]] == len(packed)
                    is_free = old in dying and (not is_returned if self.memory(old) in donated else is_owned(old))
                    if is_free and first[new] is new and new not in self.numbers and new.nbytes == old.nbytes:
                        dying.remove(old)
                        self.numbers[new] = self.memory(old)
            buffers = tuple(tuple(map(self.memory, fused.nodes)) for fused in step)
            kernels, notes = tuple(fused.kernel for fused in step), tuple(map(self.annotate, step))
            steps.append(KernelStep(step[0].nodes[0].device, kernels, buffers, notes))
        return steps

    def replay_device(self, step: Step) -> torch.device | None:
        """The device in whose graphs a step can be replayed."""
        device = self.devices(step.device)
        if not (self.options.cuda_graphs and device and device.graphs):
            return None
        if isinstance(step, CallStep):
            spec = step.fallback
            elsewhere = any(self.memories[memory].device != step.device for memory in step.memories)
            if (
                spec.binds
                or elsewhere
                or self.options.splits_at(spec.op)
                or not schema.is_replayable(spec.op, spec.args, spec.kwargs)
            ):
                return None
        return step.device

    def stages(
        self, steps: list[Step], existing: set[int], returned: set[int], symbols: list[Expr], ends: set[int]
    ) -> tuple[Stage, ...]:
        groups: list[list[Step]] = []
        previous: object = ()
        for at, step in enumerate(steps):
            if (kind := self.replay_device(step)) != previous:
                groups.append([])
            groups[-1].append(step)
            previous = () if at in ends or (isinstance(step, CallStep) and step.fallback.binds) else kind
        last_stage = {memory: at for at, group in enumerate(groups) for step in group for memory in step.memories}
        stages = []
        for at, group in enumerate(groups):
            lives: dict[int, tuple[int, int]] = {}
            for position, step in enumerate(group):
                lives |= {memory: (lives.get(memory, (position,))[0], position) for memory in step.memories}
            takes = tuple(memory for memory in lives if memory in existing)
            gives = tuple(m for m in lives if m not in existing and (m in returned or last_stage[m] > at))
            results = {memory for step in group if isinstance(step, CallStep) for memory in step.results.values()}
            offsets, arenas = self.arenas(lives, lives.keys() - {*takes, *gives, *results})
            replayable = self.replay_device(group[0]) is not None
            changes = frozenset(memory for step in group for memory in step.written).intersection(takes)
            traffic = sum(self.memories[memory].nbytes for step in group for memory in step.memories)
            stages.append(
                Stage(tuple(group), tuple(symbols), takes, gives, offsets, arenas, replayable, changes, traffic)
            )
            existing.update(gives)
            symbols = [*symbols, *stages[-1].binds]
        return tuple(stages)

    def arenas(
        self, lives: dict[int, tuple[int, int]], local: set[int]
    ) -> tuple[dict[int, Size], dict[torch.device, Size]]:
        offsets: dict[int, Size] = {}
        totals: dict[torch.device, Size] = {}
        for where in dict.fromkeys(self.memories[memory].device for memory in lives):
            if device := self.devices(where):
                members = [memory for memory in sorted(local) if self.memories[memory].device == where]
                sizes = {memory: self.memories[memory].nbytes for memory in members if device.uses_arena}
                planned, totals[where] = plan_arena(sizes, lives)
                offsets |= planned
        return offsets, totals


def _nodes(step: list[Fused] | Node) -> list[Node]:
    return [arg.node for arg in step.args] if isinstance(step, Node) else [n for fused in step for n in fused.nodes]
