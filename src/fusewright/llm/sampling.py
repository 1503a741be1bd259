"""Chooses tokens on the device, as `transformers`' processors and `torch.multinomial` would."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from fusewright.compat import allocator
from fusewright.errors import Unsupported
from fusewright.llm import schedule
from fusewright.llm.step import Mailbox
from fusewright.llm.workspace import Workspace, upload

# Top-k looks at this many of the best tokens at least, so that most values of k share one program, and ties are seen.
LEAST_CANDIDATES = 64
# More than the steps that can be queued at once.
OUTBOX_ROWS = 8
_NEVER = 2**31 - 1
# The processors that `choose` stands for, in the order in which it applies them.
_PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)


@dataclass
class Sampling:
    do_sample: bool
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    penalty: float = 1.0
    unpenalised: Any = None  # how many tokens at the start of the prompts: one number, or one for each
    allowed_from: dict[int, int] = field(default_factory=dict)  # for a token, how many new tokens must come before it

    @staticmethod
    def of(processors: Sequence[Any], do_sample: bool, width: int) -> "Sampling":
        """`width` is the length of the padded prompts. Raises `Unsupported` for processors that must really run."""
        sampling, remaining = Sampling(bool(do_sample)), iter(_PROCESSORS)
        for processor in processors:
            is_plain = getattr(processor, "filter_value", -math.inf) == -math.inf
            if type(processor) not in remaining or not is_plain or getattr(processor, "min_tokens_to_keep", 1) != 1:
                raise Unsupported(f"it has a {type(processor).__name__}")
            sampling._take(processor, width)
        return sampling

    def _take(self, processor: Any, width: int) -> None:
        match processor:
            case transformers.RepetitionPenaltyLogitsProcessor():
                self.penalty, self.unpenalised = processor.penalty, processor.prompt_ignore_length
            case transformers.MinLengthLogitsProcessor():
                self._forbid(processor.eos_token_id, processor.min_length - width)
            case transformers.MinNewTokensLengthLogitsProcessor():
                self._forbid(processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens - width)
            case transformers.SuppressTokensLogitsProcessor():
                self._forbid(processor.suppress_tokens, _NEVER)
            case transformers.SuppressTokensAtBeginLogitsProcessor() if processor.begin_index == width:
                self._forbid(processor.begin_suppress_tokens, 1)
            case transformers.TemperatureLogitsWarper():
                self.temperature = processor.temperature
            case transformers.TopKLogitsWarper():
                self.top_k = processor.top_k
            case transformers.TopPLogitsWarper():
                self.top_p = processor.top_p
            case transformers.MinPLogitsWarper():
                self.min_p = processor.min_p
            case _:
                raise Unsupported(f"it has a {type(processor).__name__}")

    def _forbid(self, tokens: Tensor, count: int) -> None:
        for token in tokens.flatten().tolist():
            self.allowed_from[int(token)] = min(max(self.allowed_from.get(token, 0), count), _NEVER)

    def candidates(self, vocabulary: int) -> int:
        """How many of the best tokens must be put in order."""
        if self.do_sample and self.top_k is not None and self.top_k < vocabulary:
            return min(max(schedule.power_of_two(self.top_k + 1), LEAST_CANDIDATES), vocabulary)
        return vocabulary if self.do_sample and self.top_p < 1 else 0


class ChoiceInputs(NamedTuple):
    """Settings are tensors wherever they can be, so that changing one compiles nothing."""

    mailbox: Mailbox
    chosen: Tensor  # a row for each turn, with a token for each slot; -1 if its probabilities are not numbers
    turn: Tensor  # counts the choices of this call
    numbers: Tensor  # the penalty, the temperature, 1 - top_p, min_p and top_k - 1
    allowed_from: Tensor | None
    seen: Tensor | None  # for each slot and token, whether the penalty applies
    noise: Tensor | None  # exponential: one for each token of the vocabulary, or for each candidate
    candidates: int


def choose(inputs: ChoiceInputs) -> None:
    """A token for every slot. Only those whose request has just got its logits keep it."""
    slots, mailbox = inputs.chosen.shape[1], inputs.mailbox
    scores, made, penalty = mailbox.logits[:slots], mailbox.made[:slots], inputs.numbers[0]
    if inputs.seen is not None:
        scores = scores.float()
        scores = torch.where(inputs.seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    if inputs.allowed_from is not None:
        scores = scores.masked_fill(made.clamp(min=0)[:, None] < inputs.allowed_from, -math.inf)
    if inputs.noise is None:
        tokens = chosen = scores.argmax(-1)
    else:
        tokens, is_valid = _draw(scores, inputs.noise, inputs.numbers, inputs.candidates)
        chosen = torch.where(is_valid, tokens, -1)
    is_due = made >= 0
    if inputs.seen is not None:
        at = tokens[:, None]
        inputs.seen.scatter_(1, at, inputs.seen.gather(1, at) | is_due[:, None])
    inputs.chosen[inputs.turn % OUTBOX_ROWS] = chosen
    inputs.turn.add_(1)
    mailbox.tokens[:slots] = torch.where(is_due, tokens, mailbox.tokens[:slots])
    made.fill_(-1)


def _draw(scores: Tensor, noise: Tensor, numbers: Tensor, candidates: int) -> tuple[Tensor, Tensor]:
    """`torch.multinomial` takes the token with the largest ratio of its probability to exponential noise."""
    _, temperature, tail, min_p, last_rank = numbers
    # The weights are the probabilities over the largest one, which is what min-p is compared with.
    if candidates:
        is_by_token = noise.shape == scores.shape
        scores, tokens = scores.topk(candidates)
        scores = scores.float()
        noise = noise.gather(-1, tokens) if is_by_token else noise
        least = scores[:, last_rank.long().clamp(0, candidates - 1)[None]]
        weights = (scores / temperature - scores[:, :1] / temperature).exp().masked_fill(scores < least, 0)
        below = weights.flip(-1).cumsum(-1).flip(-1)
        is_first = torch.arange(candidates, device=scores.device) == 0
        weights = weights.masked_fill((below <= tail * below[:, :1]) & ~is_first, 0)
    else:
        scores = scores.float() / temperature
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
    best, winners = (weights.masked_fill(weights < min_p, 0) / noise).max(-1)
    return tokens.gather(-1, winners[:, None])[:, 0] if candidates else winners, ~best.isnan()


# Waits for a step, and gives its tokens.
Ticket = Callable[[], list[int]]


class _Outbox:
    """Rows in the host's memory, into which the device writes the tokens of its steps in turn.

    A copy after each step would leave the GPU idle for as long as the whole choice takes.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            on_gpu = device.type == "cuda"
            on_host = torch.zeros(OUTBOX_ROWS, slots, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
            self.rows = allocator.mapped(on_host, device) if on_gpu else on_host
        self._array, self._events = on_host.numpy(), [torch.cuda.Event() for _ in range(OUTBOX_ROWS * on_gpu)]
        self._stream = torch.cuda.current_stream() if on_gpu else None

    def ticket(self, turn: int) -> Ticket:
        """For the step that has just been queued."""
        row = turn % OUTBOX_ROWS
        if self._events:
            self._events[row].record(self._stream)
        return partial(self._read, row)

    def _read(self, row: int) -> list[int]:
        if self._events:
            self._events[row].synchronize()
        return self._array[row].tolist()


class Sampler:
    """The tensors and the program for one kind of choice. A workspace keeps the latest for its next call."""

    def __init__(self, workspace: Workspace, kind: tuple[int, int, bool, bool]) -> None:
        (candidates, draws, penalises, forbids), zeros = kind, workspace.zeros
        slots, vocabulary = workspace.capacity.slots, workspace.anatomy.vocabulary
        self._kind, self._allowed_from = kind, dict[int, int]()
        self._noise: Tensor | None = None
        self._call: tuple[Sampling, int | None] = Sampling(do_sample=False), None
        self._outbox = _Outbox(slots, workspace.anatomy.device)
        self._inputs = ChoiceInputs(
            workspace.mailbox,
            chosen=self._outbox.rows,
            turn=zeros((1,), torch.int64),
            numbers=zeros((5,), torch.float32),
            allowed_from=zeros((vocabulary,), torch.int32) if forbids else None,
            seen=zeros((slots, vocabulary), torch.bool) if penalises else None,
            noise=zeros((slots, draws), torch.float32).fill_(1) if draws else None,
            candidates=candidates,
        )
        self.routine = workspace.programs.routine(kind, [choose], self._inputs, workspace.anatomy.device)

    @staticmethod
    def of(workspace: Workspace, sampling: Sampling, rows: int | None = None) -> "Sampler":
        """With `rows`, it draws from the generator exactly as `torch.multinomial` does for so many rows."""
        vocabulary = workspace.anatomy.vocabulary
        candidates = sampling.candidates(vocabulary)
        draws = ((rows is None and candidates) or vocabulary) if sampling.do_sample else 0
        kind = candidates, draws, sampling.penalty != 1, bool(sampling.allowed_from)
        if workspace.sampler is None or workspace.sampler._kind != kind:
            workspace.sampler = Sampler(workspace, kind)
        workspace.sampler._call = sampling, rows
        return workspace.sampler

    def _begin(self, sampling: Sampling, rows: int | None) -> None:
        """This waits until the first choice, when the device is busy with the prompt."""
        inputs, vocabulary = self._inputs, self._inputs.mailbox.logits.shape[1]
        self._noise = None if inputs.noise is None else inputs.noise[:rows]
        inputs.turn.zero_()
        last_rank = (sampling.top_k or vocabulary) - 1
        numbers = [sampling.penalty, sampling.temperature, 1 - sampling.top_p, sampling.min_p, last_rank]
        upload(inputs.numbers, np.array(numbers, np.float32))
        if inputs.allowed_from is not None and sampling.allowed_from != self._allowed_from:
            allowed_from = np.zeros(vocabulary, np.int32)
            for token, count in sampling.allowed_from.items():
                if 0 <= token < vocabulary:
                    allowed_from[token] = count
            upload(inputs.allowed_from, allowed_from)
            self._allowed_from = sampling.allowed_from

    def admit(self, slot: int, penalised: Sequence[int]) -> None:
        if (seen := self._inputs.seen) is not None:
            row = np.zeros(seen.shape[1], bool)
            row[[token for token in penalised if 0 <= token < len(row)]] = True
            upload(seen[slot], row)

    def choose(self) -> Ticket:
        if not self.routine.runs:
            self._begin(*self._call)
        if self._noise is not None:
            self._noise.exponential_()
        self.routine()
        return self._outbox.ticket(self.routine.runs - 1)


NOT_A_NUMBER = "A token cannot be sampled, because the model's logits hold NaN or every token is forbidden."
