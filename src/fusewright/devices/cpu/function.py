"""The source of one kernel function: what every scheduler's loops are filled with."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce

import torch

from fusewright.devices.render import C_TYPES, Arguments, Writer, banner, expression, held_type, kernel_name, literal
from fusewright.fusion.geometry import Tasks
from fusewright.fusion.kernel import Affine, Kernel, Op
from fusewright.fusion.pairs import pair_of
from fusewright.fusion.scheduler import Launch
from fusewright.ir.primitives import ELEMENTWISE, compute_type
from fusewright.ir.sizes import Size, ceil_div, minimum, product

STORES = ("store", "accumulate")
# The most lanes that any target has, and the floats in a cache line.
MAX_LANES = 16
CACHE_LINE_BYTES = 64
# What moving an element through the caches costs, in the units of `Elementwise.cost`.
ACCESS_COST = 4


def cost(op: Op) -> int:
    if op.kind in ELEMENTWISE:
        return ELEMENTWISE[op.kind].cost
    return ACCESS_COST if op.kind in ("load", *STORES) else int(op.kind not in ("number", "size"))


def padded(count: Size) -> Size:
    """Rounded up to whole vectors."""
    return ceil_div(count, MAX_LANES) * MAX_LANES


def inputs(kernel: Kernel, roots: Sequence[int], known: Sequence[int]) -> list[int]:
    """Those of `known` that computing `roots` starts from."""
    used = {*roots, *(operand for position in kernel.needed(roots, known) for operand in kernel.ops[position].operands)}
    return [position for position in known if position in used]


def serial_axes(kernel: Kernel) -> list[int]:
    """The outer axes along which points may write one element. One thread walks them, in order."""
    stores = [(kernel.ops[position], kernel.axes[position]) for position in kernel.stores]
    return [
        axis
        for axis in range(len(kernel.outer))
        if any(op.attr.place.strides[axis] == 0 and (op.kind == "accumulate" or axis in axes) for op, axes in stores)
    ]


class Function:
    """The coordinate along axis `a` is called `i<a>`, and the value of op `p` is called `v<p>`.

    A value is a vector if it varies along the axis `lanes`, and a scalar otherwise.
    """

    def __init__(self, scheduler: str, kernel: Kernel, lanes: int | None) -> None:
        self.scheduler, self.kernel, self.lanes = scheduler, kernel, lanes
        self.arguments = Arguments("n{}")
        self.out = Writer(depth=1)
        self.names: dict[int, str] = {}  # the ops whose values are in scope
        self.bound: set[int] = set()  # the axes whose coordinates are
        self.headers = ["kernel.h"]
        self.preamble: list[str] = []  # declarations that precede the loops
        self._edges: dict[int, str] = {}  # the arguments of the `inside` ops that cut the lanes' loop into pieces
        self._widest = 4
        self.keeps_all_lanes = False  # as many as floats have, even if some vectors of integers then take two registers
        self._tasks: Size = 1
        self._workspace: Size = 0

    def extent(self, axis: int) -> str:
        return self.arguments.value(self.kernel.extents[axis], ("extent", axis))

    def flat(self, axes: Sequence[int]) -> str:
        """The point's number among the points of `axes`."""
        text = f"i{axes[0]}" if axes else "0"
        for axis in axes[1:]:
            text = f"({text} * {self.extent(axis)} + i{axis})"
        return text

    def is_vector(self, position: int) -> bool:
        return self.lanes in self.kernel.axes[position]

    def vector(self, position: int) -> str:
        """The op's value as a vector, even if it is the same in every lane."""
        self._widest = max(self._widest, compute_type(self.kernel.ops[position].dtype).itemsize)
        return self.names[position] if self.is_vector(position) else f"fw::all({self.names[position]})"

    def define(self, position: int, text: str) -> None:
        self.names[position] = f"v{position}"
        self.out.line(f"const auto v{position} = {text};")
        if self.is_vector(position):
            self.vector(position)

    def array(self, name: str, dtype: torch.dtype, count: Size) -> str:
        """Set aside part of the thread's workspace."""
        start = self.arguments.value(self._workspace)
        self.preamble.append(f"auto* const {name} = ({C_TYPES[dtype]}*)(task.workspace + {start});")
        self._workspace += ceil_div(count * dtype.itemsize, CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return name

    @contextmanager
    def block(self, head: str, binds: Iterable[int] = (), tail: str = "") -> Iterator[None]:
        names, bound = dict(self.names), set(self.bound)
        self.bound.update(binds)
        with self.out.block(head, tail):
            yield
        self.names, self.bound = names, bound

    @contextmanager
    def along(self, lanes: int | None) -> Iterator[None]:
        """Run the lanes along another axis for a while, or with None compute scalars."""
        before, self.lanes = self.lanes, lanes
        yield
        self.lanes = before

    @contextmanager
    def tasks(
        self, axes: Sequence[int], blocks: Mapping[int, int] | None = None, longest: int | None = 1
    ) -> Iterator[None]:
        """The loop over this thread's share of `axes`.

        An axis in `blocks` is shared out in blocks of that size, and gets `begin<a>` and `end<a>` in place of a
        coordinate. If it is the last, up to `longest` blocks come at once, or with None any number.
        """
        blocks = blocks or {}
        counts = [ceil_div(self.kernel.extents[axis], blocks.get(axis, 1)) for axis in axes]
        # A kernel with an empty outer axis has nothing to do, whichever axes are shared out.
        self._tasks = product(counts) * product(minimum(extent, 1) for extent in self.kernel.outer)
        box = ", ".join(self.arguments.value(count) for count in counts) or "1"
        head = f"for (fw::Runs<{len(axes) or 1}> run(task, {{{box}}}, {longest or 'task.end'}); run.more(); run.next())"
        with self.block(head, set(axes) - set(blocks)):
            for slot, axis in enumerate(axes):
                if axis in blocks:
                    length = f"{'run.length * ' * (axis == axes[-1])}{blocks[axis]}"
                    end = f"fw::minimum(begin{axis} + {length}, {self.extent(axis)})"
                    self.out.line(f"const i64 begin{axis} = run.at[{slot}] * {blocks[axis]}, end{axis} = {end};")
                else:
                    self.out.line(f"const i64 i{axis} = run.at[{slot}];")
            yield

    @contextmanager
    def blocks(self, axis: int, size: int) -> Iterator[None]:
        """A loop that sets `begin<a>` and `end<a>` to each block of an axis."""
        begin, extent = f"begin{axis}", self.extent(axis)
        with self.block(f"for (i64 {begin} = 0; {begin} < {extent}; {begin} += {size})"):
            self.out.line(f"const i64 end{axis} = fw::minimum({begin} + {size}, {extent});")
            yield

    @contextmanager
    def loops(self, axes: Iterable[int], roots: Sequence[int], blocked: Iterable[int] = ()) -> Iterator[None]:
        """Nested loops, with what `roots` need computed as far out as can be. A `blocked` axis covers its block."""
        with ExitStack() as stack:
            for axis in axes:
                self.hoist(roots)
                begin, end = (f"begin{axis}", f"end{axis}") if axis in blocked else ("0", self.extent(axis))
                if axis == self.lanes:
                    stack.enter_context(self._lanes_loop(axis, f"i{axis}, {begin}, {end},"))
                else:
                    stack.enter_context(self.block(f"for (i64 i{axis} = {begin}; i{axis} < {end}; i{axis}++)", [axis]))
            yield

    @contextmanager
    def _lanes_loop(self, axis: int, limits: str) -> Iterator[None]:
        coordinates = ["piece" if other == axis else f"i{other}" for other in range(len(self.kernel.extents))]
        for position in self.kernel.find("inside"):
            place, bound = self.kernel.ops[position].attr
            if place.strides[axis] == 1 and self.kernel.axes[position] <= {*self.bound, axis}:
                self._edges[position] = f"{self.arguments.affine(place, coordinates)}, {self.arguments.value(bound)}"
        head = f"FW_LANES({limits}"
        if self._edges:
            steady = reduce("fw::minimum({}, {})".format, (f"fw::steady({edge})" for edge in self._edges.values()))
            head = f"FW_PIECES({limits} {steady},"
        with self.block(head, [axis], ")"):
            yield
        self._edges = {}

    def hoist(self, roots: Sequence[int]) -> None:
        """Compute as much of what `roots` need as the coordinates in scope allow. Nothing is stored."""
        for position in self.kernel.needed(roots, self.names):
            op = self.kernel.ops[position]
            if op.kind not in STORES and self.kernel.axes[position] <= self.bound:
                self.define(position, self._value(position, op))

    def store(self, stores: Sequence[int]) -> None:
        """Every load comes before the first store, since they may be of the same memory."""
        self.hoist(stores)
        for position in stores:
            op = self.kernel.ops[position]
            add = f"_folded<fw::{op.attr.fold}<{held_type(op.dtype)}>>" * (op.kind == "accumulate")
            address, spread = self.address(op, op.args[1:])
            by_lane = op.mask is not None and self.is_vector(op.mask)
            guard = "" if op.mask is None or by_lane else f"if ({self.names[op.mask]}) "
            if self.lanes not in self.bound or not (add or self.is_vector(position)):
                self.out.line(f"{guard}fw::write{add}({address}, {self.names[op.args[0]]});")
            elif spread == "1" and not by_lane:
                self.out.line(f"{guard}fw::store{add}({address}, {self.vector(op.args[0])}, live);")
            elif spread == "2" and not by_lane and (pair := self._pair(op, stores)):
                if op == pair[0]:
                    sides = ", ".join(self.vector(side.args[0]) for side in pair)
                    self.out.line(f"{guard}fw::store_pairs({address}, {sides}, live);")
            else:
                live = self._counted(op, True) if by_lane else "live"
                self.out.line(f"{guard}fw::scatter{add}({address}, {spread}, {self.vector(op.args[0])}, {live});")

    def _pair(self, op: Op, stores: Sequence[int]) -> tuple[Op, Op] | None:
        pair = None if self.lanes is None else pair_of(self.kernel, op, self.lanes)
        return pair if pair and {self.kernel.ops[position] for position in stores}.issuperset(pair) else None

    def affine(self, place: Affine) -> str:
        return self.arguments.affine(place, [f"i{axis}" for axis in range(len(place.strides))])

    def stride(self, place: Affine, axis: int | None) -> str:
        stride = 0 if axis is None else place.strides[axis]
        return str(stride) if stride in (0, 1) else self.arguments.value(stride, (place.strides, axis))

    def address(self, op: Op, indices: Sequence[int]) -> tuple[str, str]:
        """The first lane's address, and the lanes' stride or their offsets from it."""
        scalars = [f"p{op.attr.buffer}", self.affine(op.attr.place)]
        vectors: list[str] = []
        for index, step in zip(indices, op.attr.steps, strict=True):
            term = self.names[index] if step == 1 else f"{self.names[index]} * {self.arguments.value(step)}"
            (vectors if self.is_vector(index) else scalars).append(term)
        alternates = self.lanes is not None and op.attr.place.strides[self.lanes] == 2
        spread = "2" if alternates else self.stride(op.attr.place, self.lanes)
        if vectors:
            spread = " + ".join(vectors + [f"fw::ramp(i64(0), {spread})"] * (spread != "0"))
        return " + ".join(term for term in scalars if term != "0"), spread

    def _value(self, position: int, op: Op) -> str:
        vector = self.is_vector(position)
        if op.kind == "number":
            return literal(op.attr, op.dtype)
        if op.kind == "size":
            return self.arguments.value(op.attr)
        if position in self._edges:
            return f"fw::inside_piece({self._edges[position]}, live)"
        if op.place and op.kind != "load":
            start = f"i64({self.affine(op.place)})"
            ramp = f"{start}, {self.stride(op.place, self.lanes)}" if vector else start
            if op.kind == "inside":
                return f"fw::inside({ramp}, {self.arguments.value(op.attr[1])})"
            return f"fw::ramp({ramp})" if vector else start
        if op.kind == "load":
            return self._load(op, vector)
        operands = [self.vector(arg) if vector else self.names[arg] for arg in op.args]
        if op.kind == "checked":
            size = self.arguments.value(op.attr.size)
            status = "index_error" if issubclass(op.attr.error, IndexError) else "index_runtime_error"
            low = f"-{size}" if op.attr.wraps else "0"
            test = f"fw::out_of_range(task, {operands[0]}, {low}, {size}, {self._counted(op, vector)})"
            self.out.line(f"if ({test}) return fw::{status};")
            return f"fw::wrapped({operands[0]}, {size})" if op.attr.wraps else operands[0]
        if op.kind in ("quotient", "rest"):
            zero = f"fw::bitwise_and({self._counted(op, vector)}, fw::is_zero({operands[1]}))"
            self.out.line(f"if (fw::any({zero})) return fw::zero_division;")
        return expression(self.kernel, op, operands)

    def _counted(self, op: Op, vector: bool) -> str:
        """Where the op takes effect, as a mask or a bool."""
        if not vector:
            return "true" if op.mask is None else self.names[op.mask]
        return "fw::lanes(live)" + ("" if op.mask is None else f" & {self.vector(op.mask)}")

    def _load(self, op: Op, vector: bool) -> str:
        address, spread = self.address(op, op.args)
        if spread == "0":
            text = f"fw::read({address})"
            if op.mask is not None:
                text = f"fw::any({self._counted(op, vector)}) ? {text} : {held_type(op.dtype)}(0)"
            return f"fw::all({text})" if vector else text
        live = self._counted(op, vector) if op.mask is not None and self.is_vector(op.mask) else "live"
        function = {"1": "load", "2": "load_alternate"}.get(spread)
        text = f"fw::{function}({address}, {live})" if function else f"fw::gather({address}, {spread}, {live})"
        if op.mask is not None and not self.is_vector(op.mask):
            return f"{self.names[op.mask]} ? {text} : fw::vec<{held_type(op.dtype)}>{{}}"
        return text

    def launch(self, work: Size | None = None) -> Launch:
        """The finished function. `work` is in the units of `Elementwise.cost`."""
        kernel, name = self.kernel, kernel_name(self.scheduler, [self.kernel])
        if work is None:
            work = product(kernel.extents) * sum(map(cost, kernel.ops))
        head = Writer(depth=1)
        for slot, buffer in enumerate(kernel.buffers):
            pointee = "const " * (not buffer.written) + C_TYPES[buffer.dtype]
            head.line(f"auto* const p{slot} = ({pointee}*)task.pointers[{slot}];")
        for slot in range(len(self.arguments.values)):
            head.line(f"const i64 n{slot} = task.values[{slot}];")
        for line in self.preamble:
            head.line(line)
        includes = "".join(f'#include "{header}"\n' for header in self.headers)
        source = (
            f"{banner([kernel])}#define FW_WIDEST {4 if self.keeps_all_lanes else self._widest}\n{includes}\n"
            f'extern "C" int {name}(fw::Task& task) {{\n{head}{self.out}  return fw::ok;\n}}\n'
        )
        pointers = tuple((0, slot) for slot in range(len(kernel.buffers)))
        geometry = Tasks(self._tasks, work, self._workspace)
        named = (("tasks", self._tasks), ("workspace_bytes", self._workspace))
        return Launch(self.scheduler, name, source, pointers, tuple(self.arguments.values), geometry, 0, named)
