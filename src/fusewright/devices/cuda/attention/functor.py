"""Writes the functor that every attention template calls.

Its constants describe the attention. Its methods take a row, which is a point with no coordinate along the keys:

- `query`, `key` and `value` give addresses, and `page` gives the table's entry for a key, which `checked` then judges.
- `span` gives the keys that the row may see, and `sight` tells whether a step of keys is hidden or needs the mask.
- `mask` gives a vector of the row's mask, and `rescore` applies the score function. Both take what `row` gives, and
  `prefetch` asks for what they load along the keys.
- `finish` takes some of the row's results and its log-sum-exp, and runs the epilogue.
"""

from collections.abc import Mapping, Sequence
from math import gcd

import torch

from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, Lanes, is_wide
from fusewright.devices.render import C_TYPES, held_type, literal
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.kernel import Op
from fusewright.ir.attention import BATCH, DEPTH, KEY, QUERY, WIDTH
from fusewright.ir.sizes import Size
from fusewright.plan.assumptions import Assumptions

# A soft-cap up to this size keeps scores so small that an absolute error of 2e-7 in its tanh does not show in 16 bits.
MAX_MODERATE_CAP = 1000


class Functor(Body):
    def __init__(
        self,
        attention: AttentionKernel,
        sizes: Assumptions,
        *,
        tile: tuple[int, int] | None = None,
        key_run: int = 1,
        result_lanes: int = 1,
        by_token: bool = False,
    ) -> None:
        """A lane holds the scores of `key_run` neighbouring keys, and finishes up to `result_lanes` columns at once.

        A `tile` is the rows and the keys of a block's step, if the template can skip steps. With `by_token`, a block
        has the rows of one token of a paged attention, and looks for its keys before the previous kernel has ended.
        """
        kernel, attending = attention.kernel, attention.attending
        super().__init__(kernel, Lanes(DEPTH), sizes)
        self.attention, self.by_token = attention, by_token
        self.sighted = tile is not None and attention.uses_sight(*tile)
        self.mask = attending.partial_mask if self.sighted else attending.mask
        steering = [attending.begin, attending.end, attending.sight if self.sighted else None]
        loads = self._loads(*steering, *(attention.op.args[3:] if attending.paging else ()))
        # Whether what tells a block its keys may be read before the previous kernel ends.
        self.settled = all(kernel.buffers[kernel.ops[at].attr.buffer].constant for at in loads)
        self.soft_caps = _soft_caps(attention)
        # Whether no step reaches past the last key, so that what the functions load needs no bound.
        loads_keys = self._loads_along_keys(attending.score, self.mask)
        self.whole_steps = bool(tile and loads_keys and sizes.divides(tile[1], kernel.extents[KEY]))
        self.key_lanes = self._key_lanes(key_run)
        self._constants()
        self._places()
        self._steering()
        self._functions()
        self.use_lanes(Lanes(WIDTH, gcd(result_lanes, attention.width)))
        with self.method("void finish(Point at, Index column, const float (&x)[V], float log_total)", vector=True):
            self.out.line(f"at.c[{WIDTH}] = column;")
            results = {at: self._rounded(at, "x[l]") for at in kernel.find("attention")}
            # Storing rounds anyway.
            direct = {at: "x[l]" for at in results if all(op.kind == "store" for op in kernel.ops if at in op.operands)}
            known = results | direct | dict.fromkeys(kernel.find("logsumexp"), "log_total")
            by_row = [at for at in kernel.stores if WIDTH not in kernel.axes[at]]
            if by_column := [at for at in kernel.stores if at not in by_row]:
                self.store(by_column, known)
            if by_row:
                with self.out.block("if (column == 0)"):
                    self.store(by_row, known)

    def use_lanes(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.varying = {at for at, axes in enumerate(self.kernel.axes) if lanes.axis in axes}

    def narrow_load(self, op: Op, names: Mapping[int, str], lane: bool) -> str:
        if self.by_token and self.attention.attending.paging and not self.settled and self.lanes.axis == DEPTH:
            return f"fw::load_fresh({self.pointer(op, names, lane)})"
        return super().narrow_load(op, names, lane)

    def _define(self, position: int, names: dict[int, str]) -> None:
        op = self.kernel.ops[position]
        # Weights are rounded to 16 bits, so the last bits of these functions do not show.
        quick = "quick_tanh" if position in self.soft_caps else "fast_exp2" if op.kind == "exp2" else None
        if op.kind == "checked" and op.mask is None:
            check = f"fw::checked_without_message<{str(op.attr.wraps).lower()}>"
            bound = self.arguments.value(op.attr.size, position)
            self.out.line(f"const fw::i64 v{position} = {check}({names[op.args[0]]}, {bound});")
            names[position] = f"v{position}"
        elif quick and self.attention.itemsize == 2 and self.lanes.axis == KEY and op.dtype != torch.float64:
            self.out.line(f"const float v{position} = {self._rounded(position, f'fw::{quick}({names[op.args[0]]})')};")
            names[position] = f"v{position}"
        else:
            super()._define(position, names)

    def _rounded(self, position: int, name: str) -> str:
        return f"fw::rounded<{C_TYPES[self.kernel.ops[position].dtype]}>({name})"

    def _loads(self, *functions: int | None) -> list[int]:
        needed = self.kernel.needed(at for at in functions if at is not None)
        return [at for at in needed if self.kernel.ops[at].kind == "load"]

    def _loads_along_keys(self, *functions: int | None) -> list[Op]:
        return [self.kernel.ops[at] for at in self._loads(*functions) if KEY in self.kernel.axes[at]]

    def _key_lanes(self, run: int) -> int:
        """Few widths are tried, because a length that changes would compile each of them."""
        attending = self.attention.attending
        loads = [op for op in self._loads_along_keys(attending.score, self.mask) if not op.args]
        if not loads or run == 1:
            return 1
        for width in (gcd(run, ACCESS_BYTES // max(op.dtype.itemsize for op in loads)), gcd(run, 4)):
            wide = (is_wide(self.kernel, op, Lanes(KEY, width), self.sizes) for op in loads)
            if self.sizes.divides(width, self.kernel.extents[KEY]) and any(wide):
                return width
        return 1

    def _constants(self) -> None:
        attention, kernel = self.attention, self.kernel
        attending, mask = attention.attending, self.mask
        flags = {
            "aligned": is_aligned(attention, self.sizes),
            "latent": attention.is_latent,
            "paged": attending.paging is not None,
            "settled": self.settled,
            "positive": attending.scale > 0,
            "rescored": attending.score is not None,
            "moderate": _is_moderate(attention),
            "softmax": attending.softmax,
            "crossed": attending.crossed,
            "masked": mask is not None,
            "mask_is_loaded": self._mask_is_loaded(),
            "has_begin": attending.begin is not None,
            "has_end": attending.end is not None,
            "sighted": self.sighted,
            "whole_steps": self.whole_steps,
        }
        types = {
            "Element": attention.query.dtype,
            "Mask": torch.bool if mask is None else kernel.ops[mask].dtype,
            "Page": attention.table.dtype if attending.paging else torch.int32,
        }
        for name, dtype in types.items():
            self.out.line(f"using {name} = {C_TYPES[dtype]};")
        page_size = attending.paging.page_size if attending.paging else 0
        self.constants(depth=attention.depth, width=attention.width, page_size=page_size, lanes=self.key_lanes)
        for name, holds in flags.items():
            self.out.line(f"static constexpr bool {name} = {str(holds).lower()};")
        self.out.line(f"static FW_INLINE float scale() {{ return {literal(repr(attending.scale), torch.float32)}; }}")
        self.getter("keys", kernel.extents[KEY])
        self.out.line(f"FW_INLINE float* scratch() const {{ return (float*)p[{len(kernel.buffers)}]; }}")

    def constants(self, **numbers: Size) -> None:
        self.out.line(f"static constexpr int {', '.join(f'{name} = {number}' for name, number in numbers.items())};")

    def _mask_is_loaded(self) -> bool:
        mask = self.mask
        return mask is not None and self.kernel.ops[mask].kind == "load" and not self.kernel.ops[mask].args

    def _places(self) -> None:
        attention, paging = self.attention, self.attention.attending.paging
        (heads, rows), crossed = attention.head_and_row_axes(self.by_token), attention.attending.crossed
        self.getter("rows", attention.count(rows))
        self.placer("place_head", heads)
        self.placer("place_row", rows)
        for name, load in ("query", attention.query), ("crossing", attention.crossing if crossed else attention.query):
            with self.method(f"auto {name}(Point at, Index column = 0)"):
                self.out.line(f"at.c[{DEPTH}] = column;\nreturn {self.pointer(load, {}, False)};")
        for name, load, axis in ("key", attention.key, DEPTH), ("value", attention.value, WIDTH):
            with self.method(f"auto {name}(Point at, Index key, Index column, int page)"):
                place = f"fw::u32(at.c[{KEY}] + key) % page_size" if paging else f"at.c[{KEY}] + key"
                self.out.line(f"at.c[{KEY}] = {place}, at.c[{axis}] = column;")
                self.out.line(f"return {self.pointer(load, dict.fromkeys(load.args, 'page'), False)};")
        with self.method("Page page(Point at, Index key)"):
            if paging:
                self.out.line(f"at.c[{KEY}] = fw::u32(key) / page_size;")
            self.out.line(f"return {self.narrow_load(attention.table, {}, False) if paging else 0};")
        with self.method("int checked(Page page)"):
            bound = paging and self.arguments.value(paging.pages)
            self.out.line(f"return page >= 0 && page < {bound} ? int(page) : -1;" if paging else "return 0;")
        if paging:
            self.getter("sequences", paging.sequences)
            with self.method("Index start(int sequence)"):
                self.out.line(f"Point at{{}};\nat.c[{BATCH}] = sequence;")
                self.out.line(
                    f"return fw::clamped({self.narrow_load(attention.start, {}, False)}, {self.extent(QUERY)});"
                )

    def _steering(self) -> None:
        attending = self.attention.attending
        with self.method("fw::Span span(const Point& at)"):
            names, _ = self.prepare([at for at in (attending.begin, attending.end) if at is not None], {})
            begin, end = (
                otherwise if at is None else f"fw::clamped({names[at]}, keys())"
                for at, otherwise in ((attending.begin, "0"), (attending.end, "int(keys())"))
            )
            self.out.line(f"return {{{begin}, {end}}};")
        if self.sighted and attending.sight is not None:
            with self.method("int sight(Point at, Index key)"):
                self.out.line(f"at.c[{KEY}] = key;")
                self.out.line(f"return {self.prepare([attending.sight], {})[0][attending.sight]};")
        with self.method("void prefetch(Point at, Index key, fw::u32* unread)"):
            self.out.line(f"at.c[{KEY}] = key;")
            for op in self._loads_along_keys(attending.score, self.mask):
                if not op.args and op.attr.place.strides[QUERY] == 0:
                    self.out.line(f"fw::prefetch_l1({self.pointer(op, {}, False)}, unread);")

    def _row(self) -> dict[int, str]:
        """Writes `Row`, a point with what the functions load once for all its keys. Gives the names of those values."""
        kernel, functions = self.kernel, [at for at in (self.attention.attending.score, self.mask) if at is not None]
        moving = [at for at in kernel.needed(functions) if KEY in kernel.axes[at]]
        used = dict.fromkeys(operand for at in moving for operand in kernel.ops[at].operands)
        held = [at for at in used if KEY not in kernel.axes[at] and self._loads(at)]
        self.out.line()
        with self.out.block("struct Row : Point", ";"):
            for at in held:
                self.out.line(f"{held_type(kernel.ops[at].dtype)} v{at};")
        with self.method("Row row(const Point& at)"):
            names, _ = self.prepare(held, {})
            self.out.line(f"return {{{', '.join(['at', *(names[at] for at in held)])}}};")
        return {at: f"at.v{at}" for at in held}

    def _functions(self) -> None:
        kernel, score, mask = self.kernel, self.attention.attending.score, self.mask
        self.use_lanes(Lanes(KEY, self.key_lanes))
        held = self._row()

        def move_to_key(function: int) -> None:
            """A template may ask past the last key, and then hides the answer."""
            may_fail = self._loads_along_keys(function) and not self.whole_steps
            self.out.line(f"at.c[{KEY}] = {'fw::minimum<Index>(key, keys() - V)' if may_fail else 'key'};")

        with self.method("fw::Pack<Mask, V> mask(Row at, Index key, bool wanted)", vector=True):
            if mask is None:
                self.out.line("return {};")
            elif self._mask_is_loaded() and (self.key_lanes == 1 or self.is_wide(kernel.ops[mask])):
                self.out.line(
                    f"at.c[{KEY}] = key;\nreturn fw::load<V>({self.pointer(kernel.ops[mask], {}, False)}, wanted);"
                )
            else:
                move_to_key(mask)
                self.out.line("fw::Held<Mask> x[V];")
                with self.compute([mask], held) as names:
                    self.out.line(f"x[l] = {names[mask]};")
                self.out.line("return fw::pack<Mask>(x);")
        if score is not None:
            with self.method("void rescore(Row at, Index key, float (&x)[V], const float* y = nullptr)", vector=True):
                move_to_key(score)
                products = dict.fromkeys(kernel.find("score"), "x[l]") | dict.fromkeys(kernel.find("cross"), "y[l]")
                with self.compute([score], held | products) as names:
                    self.out.line(f"x[l] = {names[score]};")


def is_aligned(attention: AttentionKernel, sizes: Assumptions) -> bool:
    """Whether every query, key and value is a whole number of aligned 16-byte pieces."""
    kernel, runs = attention.kernel, ((attention.query, DEPTH), (attention.key, DEPTH), (attention.value, WIDTH))
    return all(
        is_wide(kernel, load, Lanes(axis, 8), sizes) and kernel.extents[axis] * attention.itemsize % ACCESS_BYTES == 0
        for load, axis in (*runs, *([(attention.crossing, DEPTH)] if attention.attending.crossed else []))
    )


def _capped(ops: Sequence[Op], at: int) -> int | None:
    """If an op is a small multiple of a tanh, but for roundings, the position of that tanh."""

    def before_rounding(at: int) -> int:
        while ops[at].kind == "cast" and ops[at].dtype.is_floating_point:
            at = ops[at].args[0]
        return at

    if (last := ops[before_rounding(at)]).kind != "mul":
        return None
    factors = {ops[at].kind: at for at in map(before_rounding, last.args)}
    is_cap = factors.keys() == {"tanh", "number"} and abs(float(ops[factors["number"]].attr)) <= MAX_MODERATE_CAP
    return factors["tanh"] if is_cap else None


def _soft_caps(attention: AttentionKernel) -> set[int | None]:
    return {_capped(attention.kernel.ops, at) for at in attention.kernel.find("mul")}


def _is_moderate(attention: AttentionKernel) -> bool:
    """Whether the score function ends in a soft-cap, so that no score overflows in powers of two."""
    return (
        attention.attending.score is not None and _capped(attention.kernel.ops, attention.attending.score) is not None
    )
