"""Writes the functor that every attention template calls.

Its constants describe the attention. Its methods take a row, which is a point with no coordinate along the keys:

- `query`, `key` and `value` give addresses, and `page` gives the table's entry for a key, which `checked` then judges.
- `span` gives the keys that the row may see, `mask` a vector of its mask, and `rescore` applies the score function.
- `finish` takes some of the row's results and its log-sum-exp, and runs the epilogue.
"""

from collections.abc import Mapping
from math import gcd

import torch

from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, Lanes, is_wide
from fusewright.devices.render import C_TYPES, literal
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.kernel import Op
from fusewright.fusion.scheduler import Assumptions
from fusewright.ir.attention import BATCH, DEPTH, KEY, QUERY, WIDTH
from fusewright.ir.sizes import Size

# A soft-cap up to this size keeps scores so small that an absolute error of 2e-7 in its tanh does not show in 16 bits.
MAX_MODERATE_CAP = 1000


class Functor(Body):
    def __init__(
        self,
        attention: AttentionKernel,
        sizes: Assumptions,
        *,
        key_run: int = 1,
        result_lanes: int = 1,
        by_token: bool = False,
    ) -> None:
        """A lane holds the scores of `key_run` neighbouring keys, and finishes up to `result_lanes` columns at once.

        With `by_token`, a block has the rows of one token of a paged attention, and looks for its keys before the
        previous kernel has ended.
        """
        kernel, attending = attention.kernel, attention.attending
        super().__init__(kernel, Lanes(DEPTH), sizes)
        self.attention, self.by_token = attention, by_token
        steering = [at for name, at in attending.functions.items() if name not in ("score", "mask")]
        loads = self._loads(*steering, *attention.op.args[3:])
        # Whether what tells a block its keys may be read before the previous kernel ends.
        self.settled = all(kernel.buffers[kernel.ops[at].attr.buffer].constant for at in loads)
        self.capping = _soft_cap(attention)
        self.key_lanes = self._key_lanes(key_run)
        self._constants()
        self._places()
        self._spans()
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
        if self.by_token and not self.settled and self.lanes.axis == DEPTH:
            return f"fw::load_fresh({self.pointer(op, names, lane)})"
        return super().narrow_load(op, names, lane)

    def _define(self, position: int, names: dict[int, str]) -> None:
        if (
            position == self.capping
            and self.attention.itemsize == 2
            and self.kernel.ops[position].dtype == torch.float32
        ):
            self.out.line(f"const float v{position} = fw::quick_tanh({names[self.kernel.ops[position].args[0]]});")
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
        loads = [op for op in self._loads_along_keys(attending.score, attending.mask) if not op.args]
        if not loads or run == 1:
            return 1
        for width in (gcd(run, ACCESS_BYTES // max(op.dtype.itemsize for op in loads)), 4):
            wide = (is_wide(self.kernel, op, Lanes(KEY, width), self.sizes) for op in loads)
            if self.sizes.divides(width, self.kernel.extents[KEY]) and any(wide):
                return width
        return 1

    def _constants(self) -> None:
        attention, kernel = self.attention, self.kernel
        attending, mask = attention.attending, attention.attending.mask
        flags = {
            "aligned": is_aligned(attention, self.sizes),
            "latent": attention.is_latent,
            "paged": attending.paging is not None,
            "settled": self.settled,
            "positive": attending.scale > 0,
            "rescored": attending.score is not None,
            "moderate": self.capping is not None,
            "masked": mask is not None,
            "mask_is_loaded": self._mask_is_loaded(),
            "has_begin": attending.begin is not None,
            "has_end": attending.end is not None,
            "has_unmasked": attending.unmasked_end is not None,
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
        mask = self.attention.attending.mask
        return mask is not None and self.kernel.ops[mask].kind == "load" and not self.kernel.ops[mask].args

    def _places(self) -> None:
        attention, paging = self.attention, self.attention.attending.paging
        heads, rows = attention.head_and_row_axes(self.by_token)
        self.getter("rows", attention.count(rows))
        self.placer("place_head", heads)
        self.placer("place_row", rows)
        with self.method("auto query(Point at, Index column = 0)"):
            self.out.line(f"at.c[{DEPTH}] = column;\nreturn {self.pointer(attention.query, {}, False)};")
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

    def _spans(self) -> None:
        attending = self.attention.attending
        spans = {
            "span": (attending.begin, attending.end),
            "unmasked": (attending.unmasked_begin, attending.unmasked_end),
        }
        for name, ends in spans.items():
            with self.method(f"fw::Span {name}(const Point& at)"):
                names, _ = self.prepare([at for at in ends if at is not None], {})
                begin, end = (
                    otherwise if at is None else f"fw::clamped({names[at]}, keys())"
                    for at, otherwise in zip(ends, ("0", "int(keys())"), strict=True)
                )
                self.out.line(f"return {{{begin}, {end}}};")

    def _functions(self) -> None:
        kernel, score, mask = self.kernel, self.attention.attending.score, self.attention.attending.mask
        self.use_lanes(Lanes(KEY, self.key_lanes))

        def move_to_key(function: int) -> None:
            """A template may ask past the last key, and then hides the answer."""
            may_fail = self._loads_along_keys(function)
            self.out.line(f"at.c[{KEY}] = {'fw::minimum<Index>(key, keys() - V)' if may_fail else 'key'};")

        with self.method("fw::Pack<Mask, V> mask(Point at, Index key, bool wanted)", vector=True):
            if mask is None:
                self.out.line("return {};")
            elif self._mask_is_loaded() and (self.key_lanes == 1 or self.is_wide(kernel.ops[mask])):
                self.out.line(
                    f"at.c[{KEY}] = key;\nreturn fw::load<V>({self.pointer(kernel.ops[mask], {}, False)}, wanted);"
                )
            else:
                move_to_key(mask)
                self.out.line("fw::Held<Mask> x[V];")
                with self.compute([mask], {}) as names:
                    self.out.line(f"x[l] = {names[mask]};")
                self.out.line("return fw::pack<Mask>(x);")
        if score is not None:
            with self.method("void rescore(Point at, Index key, float (&x)[V])", vector=True):
                move_to_key(score)
                with self.compute([score], dict.fromkeys(kernel.find("score"), "x[l]")) as names:
                    self.out.line(f"x[l] = {names[score]};")


def is_aligned(attention: AttentionKernel, sizes: Assumptions) -> bool:
    """Whether every query, key and value is a whole number of aligned 16-byte pieces."""
    kernel, runs = attention.kernel, ((attention.query, DEPTH), (attention.key, DEPTH), (attention.value, WIDTH))
    return all(
        is_wide(kernel, load, Lanes(axis, 8), sizes) and kernel.extents[axis] * attention.itemsize % ACCESS_BYTES == 0
        for load, axis in runs
    )


def _soft_cap(attention: AttentionKernel) -> int | None:
    """If the score function ends in a small multiple of a tanh, the position of that tanh."""
    ops = attention.kernel.ops

    def before_rounding(at: int) -> int:
        while ops[at].kind == "cast" and ops[at].dtype.is_floating_point:
            at = ops[at].args[0]
        return at

    if attention.attending.score is None or (last := ops[before_rounding(attention.attending.score)]).kind != "mul":
        return None
    factors = {ops[at].kind: at for at in map(before_rounding, last.args)}
    is_cap = factors.keys() == {"tanh", "number"} and abs(float(ops[factors["number"]].attr)) <= MAX_MODERATE_CAP
    return factors["tanh"] if is_cap else None
