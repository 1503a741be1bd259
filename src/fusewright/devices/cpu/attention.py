"""Attention. A task is a block of the queries that share their keys, and reads those once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fusewright.devices.cpu.function import Function, padded
from fusewright.devices.cpu.libraries import beats_the_library
from fusewright.devices.cpu.product import define_matrix, row_block, rows
from fusewright.devices.render import C_TYPES, expression, literal
from fusewright.fusion.attention import AttentionKernel
from fusewright.fusion.kernel import Kernel, Op
from fusewright.fusion.scheduler import Launch
from fusewright.ir.attention import BATCH, DEPTH, GROUP, HEAD, KEY, QUERY, WIDTH
from fusewright.ir.graph import Node
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import Size, hint, product, provably_le, symbols_of
from fusewright.plan.assumptions import Assumptions, Refusal

# A load and a multiplication, for each element of a key or value and each query.
ELEMENT_COST = 4
# With more queries it pays to copy the keys and values into tiles.
MAX_QUERIES = 8
# As in flash.h, and the widest panel of any target.
FLASH_QUERIES, FLASH_KEYS, SIGHTED_KEYS, PANEL = 128, 96, 64, 32
# As in paged.h.
KEYS_AHEAD = 2


def attends(attention: Node, sizes: Assumptions) -> Refusal | None:
    q, k, v = attention.args[:3]
    if not attention.attending.softmax:
        return Refusal("the CPU has no template for the gradients of attention")
    if not attention.attending.has_library:
        return None
    if compute_type(q.dtype) != torch.float32 or k.layout.strides[-1] != 1 or v.layout.strides[-1] != 1:
        return Refusal("it is in float64, or its keys or values are not contiguous")
    if sizes.at_most(q.sizes[-2], MAX_QUERIES):
        return None
    if symbols_of((q.sizes[-1], v.sizes[-1])):
        return Refusal("the size of its heads varies")
    *heads, queries, depth = map(hint, q.sizes)
    terms = math.prod(heads) * queries * hint(k.sizes[-2]) * (depth + hint(v.sizes[-1]))
    if beats_the_library(terms, math.prod(heads) * math.ceil(queries / FLASH_QUERIES)):
        return None
    return Refusal("with this many queries the vendor's library is expected to be faster")


def attention(kernel: Kernel, sizes: Assumptions) -> Sequence[Launch]:
    parts, queries = AttentionKernel(kernel), kernel.outer[QUERY]
    if paging := parts.attending.paging:
        # One launch takes the sequences that have many tokens, and the other takes the rest.
        if paging.any_batch or not (sizes.at_most(queries, MAX_QUERIES) or sizes.at_most(queries, paging.sequences)):
            return [_InRows(parts, leaves_long_runs=True).launch(), _InTiles(parts).launch()]
        return [_InRows(parts).launch()]
    fixed = all(isinstance(kernel.extents[axis], int) and kernel.extents[axis] != 0 for axis in (DEPTH, WIDTH))
    return [(_InTiles(parts) if fixed and not sizes.at_most(queries, MAX_QUERIES) else _InRows(parts)).launch()]


class _Attention:
    """What the two ways share. A task's queries lie along the axis `shared`, and `row` counts them."""

    def __init__(self, attention: AttentionKernel, shared: int, block: int) -> None:
        self.attention, self.kernel, self.attending = attention, attention.kernel, attention.attending
        self.shared, self.row = shared, f"i{shared} - begin{shared}"
        self.f = f = Function("attention", self.kernel, None)
        f.keeps_all_lanes = True
        self.scale = literal(repr(self.attending.scale), torch.float32)
        rows(f, "results", block, padded(self.kernel.extents[WIDTH]))
        f.preamble.append(f"fw::Span spans[{block}];\nfloat log_totals[{block}];\nint status = fw::ok;")

    def finish(self, cost: int) -> Launch:
        extents = self.kernel.extents
        scores = product(extents[axis] for axis in (BATCH, HEAD, GROUP, QUERY, KEY))
        return self.f.launch(scores * (extents[DEPTH] + extents[WIDTH]) * cost)

    @contextmanager
    def in_sequence(self, token: str) -> Iterator[None]:
        """Finds the run of tokens that has this one, and sets the coordinate along the batch to its sequence."""
        f, paging = self.f, self.attending.paging
        assert paging is not None
        f.headers.append("paged.h")
        with f.block(f"auto start = [&](i64 i{BATCH}) FW_LAMBDA", [BATCH], ";"):
            f.out.line(f"return i64(fw::read({f.address(self.attention.start, ())[0]}));")
        f.out.line(f"const fw::TokenRun own({token}, {f.arguments.value(paging.sequences)}, {f.extent(QUERY)}, start);")
        with f.block("", [BATCH]):
            f.out.line(f"const i64 i{BATCH} = own.sequence;")
            yield

    def find_spans(self) -> None:
        f, keys, ends = self.f, self.f.extent(KEY), (self.attending.begin, self.attending.end)
        f.out.line(f"results.count = end{self.shared} - begin{self.shared};")
        with f.loops([self.shared], [], [self.shared]):
            f.hoist([at for at in ends if at is not None])
            begin, end = (default if at is None else f.names[at] for at, default in zip(ends, ("0", keys), strict=True))
            limit = f"own.is_padding ? 0 : {keys}" if self.attending.paging else keys
            f.out.line(f"spans[{self.row}] = fw::span_within({begin}, {end}, {limit});")
        f.out.line("const fw::Span seen = fw::hull(spans, results.count);")

    def define_keys_and_values(self) -> None:
        f, attention, paging = self.f, self.attention, self.attending.paging
        if not paging:
            define_matrix(f, "key", attention.op.args[1], KEY, DEPTH, DEPTH)
            define_matrix(f, "value", attention.op.args[2], WIDTH, KEY, WIDTH)
            return
        with f.block(f"auto page = [&](i64 i{KEY}) FW_LAMBDA", [KEY], ";"):
            f.out.line(f"return i64(fw::read({f.address(attention.table, ())[0]}));")
        for name, load, axis in ("key", attention.key, DEPTH), ("value", attention.value, WIDTH):
            addresses = f.array(f"{name}_rows", torch.int64, padded(self.kernel.extents[KEY]) + KEYS_AHEAD)
            first = f.address(load._replace(attr=load.attr._replace(steps=())), ())[0]
            steps = f"{f.arguments.value(load.attr.steps[0])}, {f.stride(load.attr.place, KEY)}"
            cache = f"fw::PagedRows<{C_TYPES[load.dtype]}, {self.kernel.extents[axis]}, {paging.page_size}>"
            f.out.line(f"const {cache} {name}s({addresses});")
            with f.block(""):
                f.out.line(f"const i64 i{KEY} = 0, i{axis} = 0;")
                f.out.line(f"{name}s.find(seen, page, {f.arguments.value(paging.pages)}, {first}, {steps});")
            parameters = "i64 at, i64, i64 column" if name == "key" else "i64 column, i64, i64 at"
            f.out.line(
                f"auto {name} = [&]({parameters}, auto live) FW_LAMBDA {{ return {name}s.load(at, column, live); }};"
            )

    @contextmanager
    def function(self, name: str, lanes: int, parameters: str, binds: Sequence[int]) -> Iterator[None]:
        """A lambda that gives the vector `x`. If one of its ops fails, the task does once the attention is done."""
        f = self.f
        with f.along(lanes), f.block(f"auto {name} = [&](i64 row, {parameters}, auto live) FW_LAMBDA", (), ";"):
            f.out.line(f"const i64 i{self.shared} = begin{self.shared} + row;\nfw::floats x;")
            with f.block("const int outcome = [&]() FW_LAMBDA", [self.shared, *binds], "();"):
                yield
                f.out.line("return fw::ok;")
            f.out.line("if (outcome) status = outcome, x = fw::floats{};\nreturn x;")

    def define_functions(self, mask: int | None, rescore_lanes: int) -> None:
        f, score = self.f, self.attending.score
        if mask is None:
            f.out.line("const fw::Absent bias;")
        else:
            with self.function("bias", KEY, f"i64 i{KEY}", [KEY]):
                f.hoist([mask])
                f.out.line(f"x = fw::as_bias({f.vector(mask)});")
        if score is None:
            f.out.line("const fw::Absent rescore;")
        else:
            with self.function("rescore", rescore_lanes, f"i64 i{KEY}, fw::floats plain", [KEY]):
                f.names |= dict.fromkeys(self.kernel.find("score"), "plain")
                f.hoist([score])
                f.out.line(f"x = {f.vector(score)};")

    def epilogue(self) -> None:
        f, kernel = self.f, self.kernel
        f.out.line("if (status) return status;")
        with f.along(WIDTH), f.loops([self.shared], [], [self.shared]):
            for at in kernel.find("logsumexp"):
                f.define(at, f"log_totals[{self.row}]")
            by_column = [at for at in kernel.stores if WIDTH in kernel.axes[at]]
            f.store([at for at in kernel.stores if at not in by_column])
            with f.loops([WIDTH], []):
                for at in kernel.find("attention"):
                    result = f"fw::load(results[{self.row}] + i{WIDTH}, fw::Full{{}})"
                    f.define(
                        at, expression(kernel, Op("cast", kernel.ops[at].dtype, kernel.ops[at].args[:1]), [result])
                    )
                f.store(by_column)


class _InRows(_Attention):
    """A few queries go over their keys where those lie, with the lanes along a key."""

    def __init__(self, attention: AttentionKernel, leaves_long_runs: bool = False) -> None:
        outer = attention.kernel.outer
        # Callers group heads along either axis.
        by_query = not attention.attending.paging and provably_le(outer[GROUP], outer[QUERY])
        shared, self.other = (QUERY, GROUP) if by_query else (GROUP, QUERY)
        self.block, self.leaves_long_runs = row_block(outer[shared]), leaves_long_runs
        super().__init__(attention, shared, self.block)

    def launch(self) -> Launch:
        f, blocks = self.f, {self.shared: self.block}
        f.headers.append("attention.h")
        if not self.attending.paging:
            with f.tasks([BATCH, HEAD, self.other, self.shared], blocks):
                self.attend()
        else:
            with f.tasks([HEAD, QUERY, GROUP], blocks), self.in_sequence(f"i{QUERY}"):
                if self.leaves_long_runs:
                    f.out.line(f"if (own.count > {MAX_QUERIES}) continue;")
                self.attend()
        return self.finish(ELEMENT_COST)

    def attend(self) -> None:
        f, extents, query = self.f, self.kernel.extents, self.attention.op.args[0]
        for name, axis in ("queries", DEPTH), ("terms", KEY), ("scores", KEY):
            rows(f, name, self.block, padded(extents[axis]))
        self.find_spans()
        self.define_keys_and_values()
        self.define_functions(self.attending.mask, rescore_lanes=KEY)
        with f.loops([self.shared], [], [self.shared]), f.along(DEPTH), f.loops([DEPTH], []):
            f.hoist([query])
            padding = f"fw::only(live, {f.vector(query)}, fw::floats{{}})"
            f.out.line(f"fw::store(queries[{self.row}] + i{DEPTH}, {padding}, fw::Full{{}});")
        sizes = f"{f.extent(DEPTH)}, {f.extent(WIDTH)}, {self.scale}"
        f.out.line("queries.count = terms.count = scores.count = results.count;")
        arguments = f"results, log_totals, queries, terms, scores, spans, {sizes}, key, value, bias, rescore"
        f.out.line(f"fw::attend<{self.block}>({arguments});")
        self.epilogue()


class _InTiles(_Attention):
    """Many queries go over copies of their keys, with the lanes along the queries."""

    def __init__(self, attention: AttentionKernel) -> None:
        super().__init__(attention, QUERY, FLASH_QUERIES)

    def launch(self) -> Launch:
        f = self.f
        f.headers.append("flash.h")
        if not self.attending.paging:
            with f.tasks([BATCH, HEAD, GROUP, QUERY], {QUERY: FLASH_QUERIES}):
                self.attend()
        else:
            # There is a task for each token, and the first of a run does the work of all.
            with f.tasks([HEAD, GROUP, QUERY], {QUERY: 1}), self.in_sequence(f"begin{QUERY}"):
                f.out.line(f"if (own.count <= {MAX_QUERIES} || own.first != begin{QUERY}) continue;")
                f.out.line(f"const i64 end{QUERY} = own.first + own.count;")
                self.attend()
        return self.finish(1)

    def attend(self) -> None:
        f, depth, width = self.f, self.kernel.extents[DEPTH], self.kernel.extents[WIDTH]
        f.array("flash", torch.float32, _flash_floats(depth, width))
        self.find_spans()
        self.define_keys_and_values()
        sight = self.attending.sight if self.attention.uses_sight(FLASH_QUERIES, SIGHTED_KEYS) else None
        self.define_functions(self.attending.mask if sight is None else self.attending.partial_mask, QUERY)
        if sight is None:
            f.out.line("const fw::Absent sight;")
        else:
            with self.function("sight", DEPTH, f"i64 i{KEY}", [KEY]):
                f.hoist([sight])
                f.out.line(f"x = fw::all(float({f.names[sight]}));")
        with self.function("query", DEPTH, f"i64, i64 i{DEPTH}", [DEPTH]):
            f.hoist(self.attention.op.args[:1])
            f.out.line(f"x = {f.vector(self.attention.op.args[0])};")
        arguments = f"results, log_totals, spans, {self.scale}, query, key, value, bias, rescore, sight"
        f.out.line(f"((fw::Flash<{depth}, {width}>*)flash)->attend({arguments});")
        self.epilogue()


def _flash_floats(depth: Size, width: Size) -> Size:
    """At least the size of an `fw::Flash`."""
    both = padded(depth) + padded(width)
    return (FLASH_KEYS + FLASH_QUERIES + PANEL) * both + 3 * PANEL * FLASH_KEYS + 2 * FLASH_QUERIES
