"""The memory of one call, and the steps that it takes: which tokens go into each, and where their pages are."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusewright.errors import FusewrightError
from fusewright.llm import schedule
from fusewright.llm.anatomy import Anatomy
from fusewright.llm.programs import Programs
from fusewright.llm.routine import Routine
from fusewright.llm.step import Mailbox, Orders, StepInputs, StepSize, advance


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then those new tokens that the host has read
    slot: int = -1
    cached: int = 0
    pages: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.length = len(self.tokens)  # also counts the tokens of steps that are only queued


class Capacity(NamedTuple):
    slots: int
    pages: int
    width: int  # the most pages of one request
    page_size: int = schedule.PAGE_SIZE
    most_pages: float = math.inf

    @staticmethod
    def for_lengths(anatomy: Anatomy, lengths: Sequence[int]) -> "Capacity":
        """Room for requests of these lengths, all at once."""
        slots, least = schedule.power_of_two(len(lengths)), schedule.pace_of(anatomy.device).least_cache
        longest = min(max(least, *lengths), anatomy.max_positions)
        width = schedule.power_of_two(math.ceil(longest / schedule.PAGE_SIZE))
        needed = sum(math.ceil(length / schedule.PAGE_SIZE) for length in lengths)
        return Capacity(slots, min(schedule.rung_above(max(needed, least // schedule.PAGE_SIZE)), slots * width), width)

    def is_served_by(self, other: "Capacity") -> bool:
        """Each capacity has programs of its own, so one that is somewhat too large is better than a new one."""
        is_alike = other._replace(pages=self.pages, width=self.width) == self
        return is_alike and self.pages <= other.pages <= 4 * self.pages and self.width <= other.width


@dataclass
class _Lane:
    """All that steps of one size share."""

    routine: Routine
    on_device: Orders  # what the device holds, as arrays


class Workspace:
    """One call has it at a time. It is kept for the next call, since a CUDA graph is tied to its addresses."""

    def __init__(self, anatomy: Anatomy, capacity: Capacity, programs: Programs) -> None:
        self.anatomy, self.capacity, self.programs = anatomy, capacity, programs
        slots = capacity.slots + 1
        logits = self.zeros((slots, anatomy.vocabulary), anatomy.logits_dtype)
        self.mailbox = Mailbox(logits, self.zeros((slots,), torch.int32), self.zeros((slots,), torch.int64))
        self.states = [self.zeros((slots, *state.sizes), state.dtype) for state in anatomy.states]
        self.pages = [
            [self.zeros((0, capacity.page_size, *size), each.dtype) for size in each.stored_sizes]
            for each in anatomy.paged
        ]
        self.page_count = 0
        self.free_pages: list[int] = []
        self.table = np.zeros((slots, capacity.width), np.int32)
        self.sampler: Any = None  # the latest that a call used, with its tensors
        self._lanes: dict[StepSize, _Lane] = {}
        self._repeated: Any = None  # the step for which the device already holds its next orders, and its tokens
        self._wishes: Counter[int] = Counter()
        self._grow_to(capacity.pages)

    def zeros(self, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # a later call, outside of that mode, must be able to write to it
            return torch.zeros(sizes, dtype=dtype, device=self.anatomy.device)

    @property
    def nbytes(self) -> int:
        cache = self.page_count * self.capacity.page_size * self.anatomy.bytes_per_token
        return cache + sum(state.nbytes for state in self.states)

    def routines(self) -> list[Routine]:
        return [each.routine for each in (*self._lanes.values(), self.sampler) if each]

    def begin(self, prompt_tokens: int, most_tokens: float = math.inf) -> None:
        """Forget the call before. `most_tokens` limits a step."""
        self.pace, self._repeated = schedule.pace_of(self.anatomy.device), None
        for routine in self.routines():
            routine.runs = 0
        self.free_pages = list(range(self.page_count))[::-1]
        self.mailbox.made.fill_(-1)
        pieces = {*self.pace.pieces, *[self.pace.long_piece] * (prompt_tokens > schedule.LONG_CALL)}
        # A step has room for a token of each request, and for more.
        usable = sorted(piece for piece in pieces if self.capacity.slots < piece <= most_tokens)
        self.pieces = tuple(usable or [2 * self.capacity.slots])

    def prepare_pieces(self) -> None:
        """Compile them all now, so that no running request has to wait for one."""
        for piece in () if self.anatomy.states else self.pieces:
            self._lane(StepSize(self.capacity.slots, piece))

    # Pages

    def reserve(self, request: Request, spare: int = 0) -> bool:
        """Give a request pages for all of its tokens, if so many more are then left. The cache grows if it can."""
        held, needed = len(request.pages), -(-request.length // self.capacity.page_size)
        if needed <= held:
            return True
        self._repeated = None
        if (short := needed - held + spare - len(self.free_pages)) > 0:
            self._grow_to(schedule.rung_above(max(self.page_count + short, 2 * self.page_count)))
            if needed - held + spare > len(self.free_pages):
                return False
        if needed > self.table.shape[1]:
            self.table = np.pad(self.table, ((0, 0), (0, schedule.power_of_two(needed) - self.table.shape[1])))
            self._lanes.clear()
        request.pages += [self.free_pages.pop() for _ in range(needed - held)]
        self.table[request.slot, held:needed] = request.pages[held:]
        return True

    def release(self, request: Request) -> None:
        self.free_pages += request.pages
        request.pages, request.cached, self._repeated = [], 0, None

    def overflow(self, tokens: int) -> FusewrightError:
        room, each = self.page_count * self.capacity.page_size, self.anatomy.bytes_per_token
        return FusewrightError(
            f"{tokens:,} tokens do not fit in the cache, which has room for {room:,} on {self.anatomy.device} "
            f"at {each:,} bytes a token. Use shorter prompts, fewer new tokens or a smaller batch."
        )

    def _grow_to(self, wanted: int) -> None:
        """Or as far towards that as memory allows."""
        old, page_bytes = self.page_count, self.anatomy.bytes_per_token * self.capacity.page_size
        count = int(min(wanted, self.capacity.most_pages))
        if count > old and page_bytes:
            count = min(count, schedule.rung_below(old + schedule.spare_bytes(self.anatomy.device) // page_bytes))
        if count <= old:
            return
        self._lanes.clear()
        for tensors in self.pages:
            for at, pages in enumerate(tensors):  # one by one, so that the old and the new are never both whole
                tensors[at] = self.zeros((count, *pages.shape[1:]), pages.dtype)
                tensors[at][:old] = pages
        self.page_count = count
        self.free_pages[:0] = range(count - 1, old - 1, -1)

    # Steps

    def step(self, requests: Sequence[Request]) -> list[Request]:
        """Queue one step over as much of these requests as fits. Those that are returned have their logits."""
        size, counts = self._share_out(requests)
        taken = [(request, count) for request, count in zip(requests, counts, strict=True) if count]
        lane = self._lane(size)
        if (size, taken) != self._repeated:
            orders = self._orders(size, taken)
            for tensor, old, new in zip(lane.routine.inputs.orders, lane.on_device, orders, strict=True):
                if new is not None and not np.array_equal(old, new):
                    upload(tensor, new)
            lane.on_device = orders
            self._repeated = (size, taken) if size.is_decode and (orders.ids[: len(taken)] < 0).all() else None
        lane.routine()
        if size.is_decode:
            lane.on_device.advance()
        done = []
        for request, count in taken:
            request.cached += count
            if request.cached == request.length:
                request.length += 1
                done.append(request)
        return done

    def _share_out(self, requests: Sequence[Request]) -> tuple[StepSize, list[int]]:
        """The size of the next step, and how many tokens each request has in it."""
        waiting = [request.length - request.cached for request in requests]
        if self.anatomy.states:
            for at, request in enumerate(requests):
                if piece := self._recurrent_piece(request):
                    return StepSize(1, piece[0]), [piece[1] * (other == at) for other in range(len(waiting))]
        elif (total := sum(waiting)) > len(waiting):
            tokens = schedule.first_piece(total, self.pieces, self.pace.step_cost)
            ends = [min(end, tokens) for end in accumulate(waiting, initial=0)]
            return StepSize(self.capacity.slots, tokens), np.diff(ends).tolist()
        rows = self._decode_rows(len(waiting))
        return StepSize(rows, rows), [1] * len(waiting)

    def _recurrent_piece(self, request: Request) -> tuple[int, int] | None:
        """The size of its next step and its tokens in that, or None if it goes on token by token.

        A recurrence can be padded only before it has begun. So the odd tokens go first, and whole pieces follow.
        """
        count, pieces = request.length - request.cached, self.pace.pieces
        if not self.anatomy.pads_states:
            pieces = schedule.RECURRENT_PIECES
        elif request.cached == 0 and count > 1:
            return schedule.last_piece(count, pieces, self.pace.step_cost)
        return max(((piece, piece) for piece in pieces if piece <= count), default=None)

    def _decode_rows(self, count: int) -> int:
        """A row for each slot, or a quarter or a sixteenth as many once that has been enough for long."""
        rows = smaller = self.capacity.slots
        while (smaller := smaller // 4) >= count:
            self._wishes[smaller] += 1
            rows = smaller if self._wishes[smaller] > self.pace.patience else rows
        return rows

    def idle_inputs(self, size: StepSize) -> StepInputs:
        """With the orders of a step that has only padding, and so changes nothing."""
        with torch.inference_mode(False):
            parts = [x if x is None else torch.tensor(x, device=self.anatomy.device) for x in self._orders(size, [])]
        return StepInputs(Orders._make(parts), self.pages, self.states, self.mailbox)

    def _lane(self, size: StepSize) -> _Lane:
        if size not in self._lanes:
            functions = [self.programs.stepper, *[advance] * size.is_decode]
            routine = self.programs.routine(size, functions, self.idle_inputs(size), self.anatomy.device)
            self._lanes[size] = _Lane(routine, self._orders(size, []))
        return self._lanes[size]

    def _orders(self, size: StepSize, taken: Sequence[tuple[Request, int]]) -> Orders:
        ends = [request.cached + count for request, count in taken]
        made = [end - r.prompt_length if end == r.length else -1 for (r, _), end in zip(taken, ends, strict=True)]
        lead = size.tokens - taken[0][1] if self.anatomy.states and taken and not size.is_decode else 0
        ids, starts = [0] * lead, [lead]
        for (request, _), end in zip(taken, ends, strict=True):
            ids += request.tokens[request.cached : end]
            if end > len(request.tokens):
                ids.append(-1 - request.slot)
            starts.append(len(ids))
        slots = _padded([request.slot for request, _ in taken], size.rows, self.capacity.slots)
        positions = (at for request, count in taken for at in range(request.cached, request.cached + count))
        return Orders(
            lengths=_padded(ends, size.rows, 0),
            made=_padded(made, size.rows, -1),
            slots=slots,
            starts=_padded(starts, size.rows + 1, len(ids)),
            table=self.table[slots],
            ids=_padded(ids, size.tokens, 0),
            positions=None if size.is_decode else _padded([0] * lead + list(positions), size.tokens, 0),
        )


def _padded(numbers: list[int], size: int, filler: int) -> Any:
    return np.array(numbers + [filler] * (size - len(numbers)), np.int32)


def upload(target: Tensor, array: Any) -> None:
    """Without waiting for the steps that are queued."""
    source = torch.from_numpy(array)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
