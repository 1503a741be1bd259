"""One step: the model's own `forward` over the new tokens of several requests. This is what is compiled."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.llm.anatomy import CarriedState
from fusewright.llm.attention import StepCache
from fusewright.llm.slots import write_slots


class StepSize(NamedTuple):
    """A step is padded to one of a few sizes. With as many tokens as rows, each request has one token."""

    rows: int
    tokens: int

    @property
    def is_decode(self) -> bool:
        return self.rows == self.tokens


class Orders(NamedTuple):
    """What the host tells a step, in int32. The host has them as arrays, and the step as tensors."""

    lengths: Any  # for each row, its request's tokens, with those of this step
    made: Any  # how many tokens the request has generated, or -1 if this step does not reach the end of its input
    slots: Any
    starts: Any  # of each row's tokens, and then their end
    table: Any
    ids: Any  # `-1 - slot` stands for the token that the sampler has left in that slot
    positions: Any  # None in a decode step, which has them from the lengths

    def advance(self) -> None:
        """Turn the orders of a decode step into those of the next one, which then needs no copy from the host."""
        lengths, made, live = self.lengths, self.made, self.starts[1:] - self.starts[:-1]
        lengths += live
        made += live


class Mailbox(NamedTuple):
    """Where the model and the sampler meet. Each request has a slot, and padding rows share one more at the end."""

    logits: Tensor
    made: Tensor  # as in `Orders`; the sampler sets it back to -1
    tokens: Tensor  # the latest that was chosen


class StepInputs(NamedTuple):
    orders: Orders
    pages: list[list[Tensor]]
    states: list[Tensor]  # by slot
    mailbox: Mailbox


def advance(inputs: StepInputs) -> None:
    """Follows a decode step, as a program of its own. A kernel may read early only what its program does not write."""
    inputs.orders.advance()


class Stepper(torch.nn.Module):
    """Calls a view of a model. It is a module so that `jit` watches the view, and all that is in it."""

    def adopt(self, view: Any, carried: tuple[CarriedState, ...], caps: bool) -> None:
        parameters = inspect.signature(view.forward).parameters
        self.view, self.carried, self.caps = view, carried, caps
        self.cache_name = next(name for name in ("cache", "past_key_values", "cache_params") if name in parameters)
        self.optional = tuple(name for name in ("position_ids", "logits_to_keep") if name in parameters)

    def forward(self, inputs: StepInputs) -> None:
        orders, mailbox = inputs.orders, inputs.mailbox
        slots = orders.slots.long()
        mailbox.logits[slots] = self.logits(inputs, StepCache)
        mailbox.made[slots] = orders.made

    def logits(self, inputs: StepInputs, make_cache: Callable[..., StepCache]) -> Tensor:
        """After the last token of each row."""
        orders = inputs.orders
        ids, slots = orders.ids.long(), orders.slots.long()
        ids = torch.where(ids < 0, inputs.mailbox.tokens[(-1 - ids).clamp(min=0)], ids)
        # A recurrent layer takes each row for one sequence, so a model that has any gets one prompt at a time.
        if orders.positions is None:
            ids, positions, last = ids[:, None], (orders.lengths.long() - 1).clamp(min=0)[:, None], None
        else:
            ids, positions, last = ids[None], orders.positions.long()[None], (orders.starts[1:].long() - 1).clamp(min=0)

        cache = make_cache(self.view.config, inputs.pages, (orders.table, orders.lengths, orders.starts), self.caps)
        for state, stored in zip(self.carried, inputs.states, strict=True):
            is_new = (positions[:, 0] == 0).view(-1, *[1] * len(state.sizes))
            state.write(cache, stored[slots].masked_fill(is_new, 0))
        if self.carried and orders.positions is not None:
            at = torch.arange(len(orders.ids), device=ids.device)
            cache.is_padding = (at < orders.starts[0]) | (at >= orders.starts[1])
        optional = {"position_ids": positions, "logits_to_keep": 0 if last is None else last}
        named = {self.cache_name: cache} | {name: optional[name] for name in self.optional}
        with cache.answering():
            logits = self.view(input_ids=ids, use_cache=True, return_dict=True, **named).logits
        for state, stored in zip(self.carried, inputs.states, strict=True):
            write_slots(stored, slots, state.read(cache))
        if last is None:
            return logits[:, 0]
        return logits[0] if "logits_to_keep" in self.optional else logits[0, last]
