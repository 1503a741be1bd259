"""Writes the functor that a template calls: a kernel's ops, for a vector of V points at a time.

In a functor's methods `at.c[axis]` is the first point's coordinate, `l` the lane, `p` the buffers and `n` the
launch-time integers.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from fusewright.devices.cuda.writing.lanes import Lanes, fits_int32, is_wide, starts, wide_pair
from fusewright.devices.render import C_TYPES, Arguments, Writer, expression, held_type, literal
from fusewright.fusion.kernel import FOLDS, Affine, Kernel, Op
from fusewright.ir.primitives import REDUCTIONS, SCANS, compute_type
from fusewright.ir.sizes import Size, apply, maximum
from fusewright.plan.assumptions import Assumptions

PACKED_OPS = {"abs", "neg", "maximum", "add", "sub", "mul"}  # those of packed.cuh
_LANE_OF_VECTOR = re.compile(r"fw::lane\(([\w.]+), l\)")


def step_of(fold: str) -> str:
    """A lambda that combines two partial results."""
    return f"[](auto a, auto b) {{ return fw::{REDUCTIONS.get(fold, 'add')}(a, b); }}"


class Body:
    def __init__(self, kernel: Kernel, lanes: Lanes, sizes: Assumptions) -> None:
        self.kernel, self.sizes = kernel, sizes
        self.int32 = fits_int32(kernel, sizes)
        self.arguments = Arguments("n[{}]")
        self.out = Writer(depth=1)
        self.use_lanes(lanes)
        self.out.line(f"using Index = {'fw::i32' if self.int32 else 'fw::i64'};")
        self.out.line(f"using Point = fw::Point<Index, {len(kernel.extents)}>;")
        self.out.line("void* const* p;\nconst fw::i64* n;")

    def use_lanes(self, lanes: Lanes) -> None:
        """Methods written from here on have their lanes along this axis."""
        self.lanes = lanes
        self.varying: set[int] = set()
        for position, op in enumerate(self.kernel.ops):
            if op.kind in FOLDS:
                varies = lanes.axis < len(self.kernel.outer)
            else:
                moves = op.place is not None and op.place.strides[lanes.axis] != 0 and not self._is_even(op)
                varies = moves or op.kind in SCANS or not self.varying.isdisjoint(op.operands)
            if varies:
                self.varying.add(position)

    def _is_even(self, op: Op) -> bool:
        """Whether a mask's edges fall between vectors."""
        if op.kind != "inside" or self.lanes.lead or op.attr[0].strides[self.lanes.axis] != 1:
            return False
        return self.sizes.divides(self.lanes.width, *starts(op.attr[0], self.lanes), op.attr[1])

    def is_wide(self, op: Op) -> bool:
        addressing = op.operands[op.kind != "load" :]
        uniform = op.kind != "accumulate" and self.varying.isdisjoint(addressing)
        return uniform and is_wide(self.kernel, op, self.lanes, self.sizes)

    def _pair(self, op: Op) -> tuple[Op, Op] | None:
        uniform = self.varying.isdisjoint(op.operands[op.kind != "load" :])
        return wide_pair(self.kernel, op, self.lanes, self.sizes) if uniform else None

    def _lane(self, op: Op, vector: str) -> str:
        """A load's own lane of what `wide_load` gave."""
        pair = self._pair(op)
        return f"fw::lane({vector}, {f'2 * l + {pair.index(op)}' if pair else 'l'})"

    def value(self, size: Size, role: object = None) -> str:
        return f"Index({self.arguments.value(size, role)})"

    def extent(self, axis: int) -> str:
        return self.value(self.kernel.extents[axis], ("extent", axis))

    def affine(self, place: Affine, lane: bool = False) -> str:
        coordinates = [f"at.c[{axis}]" for axis in range(len(place.strides))]
        if lane:
            coordinates[self.lanes.axis] = f"({coordinates[self.lanes.axis]} + l)"
        return self.arguments.affine(place, coordinates, "Index({})")

    @contextmanager
    def method(self, signature: str, vector: bool = False) -> Iterator[None]:
        self.out.line()
        with self.out.block(f"{'template <int V> ' * vector}FW_INLINE {signature} const"):
            yield

    def getter(self, name: str, size: Size) -> None:
        self.out.line(f"FW_INLINE Index {name}() const {{ return {self.value(size)}; }}")

    def placer(self, name: str, axes: Sequence[int], extents: Sequence[Size] | None = None) -> None:
        """A method that sets the coordinates along `axes`, slowest first, from one flat index."""
        extents = extents or [self.kernel.extents[axis] for axis in axes]
        with self.method(f"void {name}(Point& at, Index flat)"):
            for axis, extent in zip(axes[:0:-1], extents[:0:-1], strict=True):
                divisor = [extent]
                if self.int32:
                    shift = apply("ceil_log2", extent)
                    divisor += [(apply("exp2", shift) - extent) * 2**32 // maximum(extent, 1) + 1, shift]
                self.out.line(f"at.c[{axis}] = fw::take_digit(flat, {', '.join(map(self.arguments.value, divisor))});")
            if axes:
                self.out.line(f"at.c[{axes[0]}] = flat;")

    def pointer(self, op: Op, names: Mapping[int, str], lane: bool) -> str:
        access, indices = op.attr, op.args[op.kind != "load" :]
        kind = C_TYPES[op.dtype] if op.kind != "load" else f"const {C_TYPES[op.dtype]}"
        steps = (f" + {names[i]} * {self.arguments.value(step)}" for i, step in zip(indices, access.steps, strict=True))
        return f"(({kind}*)p[{access.buffer}] + ({self.affine(access.place, lane)}){''.join(steps)})"

    @contextmanager
    def each_lane(self) -> Iterator[None]:
        with self.out.block("FW_EACH(l, V)"):
            yield

    @contextmanager
    def compute(self, roots: Iterable[int], known: Mapping[int, str]) -> Iterator[dict[int, str]]:
        """Writes the ops that `roots` need, and yields their names from inside the loop over lanes."""
        names, later = self.prepare(roots, known)
        with self.each_lane():
            for position in later:
                self._define(position, names)
            yield names

    def prepare(self, roots: Iterable[int], known: Mapping[int, str]) -> tuple[dict[int, str], list[int]]:
        """Writes what is done once for the vector. Gives the names so far, and the ops that remain for each lane."""
        names, later = dict(known), []
        for position in self.kernel.needed(roots, known):
            op = self.kernel.ops[position]
            if position not in self.varying:
                self._define(position, names)
            elif op.kind == "load" and (self.is_wide(op) or self._pair(op)):
                self.out.line(f"const auto v{position} = {self.wide_load(op, names)};")
                names[position] = self._lane(op, f"v{position}")
            elif op.kind in PACKED_OPS and all(vectors := [self._packed(arg, names) for arg in op.args]):
                self.out.line(f"const auto v{position} = fw::packed::{op.kind}({', '.join(vectors)});")
                names[position] = f"fw::lane(v{position}, l)"
            else:
                later.append(position)
        return names, later

    def _packed(self, position: int, names: Mapping[int, str]) -> str:
        """The name of a value's vector, if that is at hand as stored bfloat16."""
        found = _LANE_OF_VECTOR.fullmatch(names.get(position, ""))
        return found[1] if found and self.kernel.ops[position].dtype == torch.bfloat16 else ""

    def wide_load(self, op: Op, names: Mapping[int, str]) -> str:
        """Each load of a pair takes the elements of both, and the compiler keeps one of the two."""
        width, first = ("2 * V", pair[0]) if (pair := self._pair(op)) else ("V", op)
        return f"fw::load<{width}>({self.pointer(first, names, False)}{self._mask(op, names)})"

    def narrow_load(self, op: Op, names: Mapping[int, str], lane: bool) -> str:
        return f"fw::load_one({self.pointer(op, names, lane)}{self._mask(op, names)})"

    def _mask(self, op: Op, names: Mapping[int, str]) -> str:
        return "" if op.mask is None else f", {names[op.mask]}"

    def _define(self, position: int, names: dict[int, str]) -> None:
        op, lane = self.kernel.ops[position], position in self.varying
        match op.kind:
            case "number":
                names[position] = literal(op.attr, op.dtype)
                return
            case "size":
                text = self.arguments.value(op.attr, position)
            case "position":
                text = self.affine(op.attr, lane)
            case "inside":
                text = f"fw::inside<Index>({self.affine(op.attr[0], lane)}, {self.value(op.attr[1], position)})"
            case "checked":
                bound = self.arguments.value(op.attr.size, position)
                text = f"fw::checked<{str(op.attr.wraps).lower()}>({names[op.args[0]]}, {bound}{self._mask(op, names)})"
            case "load":
                text = f"fw::widen({self.narrow_load(op, names, lane)})"
            case _:
                text = expression(self.kernel, op, [names[arg] for arg in op.args])
        self.out.line(f"const {held_type(op.dtype)} v{position} = {text};")
        names[position] = f"v{position}"

    def store(self, stores: Sequence[int], known: Mapping[int, str]) -> None:
        """Writes these stores, after all the loads that they need."""
        ops = list(self.kernel.ops)
        for position in stores:  # storing rounds anyway
            value, *indices = ops[position].args
            if ops[value].kind == "cast" and value not in known and ops[ops[value].args[0]].dtype == torch.float32:
                value = ops[value].args[0] if compute_type(ops[value].dtype) == torch.float32 else value
            ops[position] = ops[position]._replace(args=(value, *indices))
        operands = dict.fromkeys(arg for position in stores for arg in ops[position].operands)
        kept = [arg for arg in operands if arg in self.varying or any(ops[s].args[0] == arg for s in stores)]
        for arg in kept:
            self.out.line(f"{held_type(ops[arg].dtype)} s{arg}[V];")
        with self.compute(operands, known) as names:
            for arg in kept:
                self.out.line(f"s{arg}[l] = {names[arg]};")
        lane_names = names | {arg: f"s{arg}[l]" for arg in kept}
        direct = {self.kernel.ops[at]: f"s{ops[at].args[0]}" for at in stores}
        for position in stores:
            op, pair = ops[position], self._pair(self.kernel.ops[position])
            vector = self._packed(op.args[0], names) or f"s{op.args[0]}"
            guard = "" if op.mask is None else f"if ({lane_names[op.mask]}) "
            if self.is_wide(op):
                self.out.line(f"{guard}fw::store({self.pointer(op, names, False)}, {vector});")
            elif pair and all(side in direct for side in pair):
                if self.kernel.ops[position] == pair[0]:
                    sides = ", ".join(direct[side] for side in pair)
                    self.out.line(f"{guard}fw::store_pairs({self.pointer(op, names, False)}, {sides});")
            else:
                arguments = f"{self.pointer(op, lane_names, True)}, s{op.args[0]}[l]"
                if op.kind == "store" or op.attr.fold == "sum":
                    self.out.line(
                        f"FW_EACH(l, V) {guard}fw::{'store_one' if op.kind == 'store' else 'atomic_add'}({arguments});"
                    )
                else:
                    self.out.line(f"FW_EACH(l, V) fw::atomic_fold({arguments}, {step_of(op.attr.fold)});")

    def fetcher(
        self,
        loads: Sequence[int],
        known: Mapping[int, str],
        extra: Sequence[str] = (),
        row: str = "",
        struct: str = "Held",
    ) -> dict[int, str]:
        """Writes a struct and the method `load` that fills it. Gives the names of the loads in `held`."""
        ops, alike = self.kernel.ops, [at for at in loads if at not in self.varying]  # the same in every lane
        self.out.line()
        with self.out.block(f"template <int V> struct {struct}", ";"):
            for position in loads:
                width = "1" if position in alike else "2 * V" if self._pair(ops[position]) else "V"
                self.out.line(f"fw::Pack<{C_TYPES[ops[position].dtype]}, {width}> v{position};")
            for line in extra:
                self.out.line(line)
        loads = [at for at in loads if at not in alike]
        wide = [position for position in loads if self.is_wide(ops[position]) or self._pair(ops[position])]
        with self.method(f"void load({struct}<V>& held, const Point& at{row})", vector=True):
            names, later = self.prepare([arg for position in loads for arg in ops[position].operands], known)
            for position in wide:
                self.out.line(f"held.v{position} = {self.wide_load(ops[position], names)};")
            for position in alike:
                self.out.line(f"held.v{position}.v[0] = {self.narrow_load(ops[position], names, False)};")
            # An aligned load whose mask has an edge within some vectors, as where a ragged row is padded.
            masked = [at for at in loads if at not in wide and ops[at].mask is not None and not ops[at].args]
            edged = [at for at in masked if is_wide(self.kernel, ops[at], self.lanes, self.sizes)]
            for position in edged:
                self.out.line(f"bool wanted{position}[V];")
            if len(wide) < len(loads):
                with self.each_lane():
                    for position in later:
                        self._define(position, names)
                    for position in loads:
                        if position in edged:
                            self.out.line(f"wanted{position}[l] = {names[ops[position].operands[-1]]};")
                        elif position not in wide:
                            self.out.line(f"held.v{position}.v[l] = {self.narrow_load(ops[position], names, True)};")
            for position in edged:
                pointer = self.pointer(ops[position], names, False)
                self.out.line(f"held.v{position} = fw::load_some({pointer}, wanted{position});")
        names = {position: f"fw::lane(held.v{position}, 0)" for position in alike}
        return names | {position: self._lane(ops[position], f"held.v{position}") for position in loads}

    def each_fold(self, number: int, folds: Sequence[int]) -> None:
        """The method through which a team combines the partial results of one round, which are in `row`."""
        self.out.line()
        with self.out.block(
            f"template <class F> FW_INLINE void each_fold(fw::Round<{number}>, Row& row, F visit) const"
        ):
            for at in folds:
                self.out.line(f"visit(fw::Round<{at}>{{}}, row.v{at}, {step_of(self.kernel.ops[at].kind)});")

    def streamed_loads(self) -> list[int]:
        """The loads that can be issued ahead: they vary by lane, and wait for no fold and no index that does."""
        waits: set[int] = set()
        for position, op in enumerate(self.kernel.ops):
            if op.kind in FOLDS or not waits.isdisjoint(op.operands):
                waits.add(position)
        loads = [(at, self.kernel.ops[at]) for at in self.kernel.find("load")]
        return [at for at, op in loads if at in self.varying and at not in waits and self.varying.isdisjoint(op.args)]
