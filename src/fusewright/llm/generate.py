"""The loop of `generate`, for greedy search and sampling. `transformers` has already prepared and checked the call."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from fusewright.errors import FusewrightError, Unsupported
from fusewright.llm import schedule
from fusewright.llm.anatomy import Anatomy
from fusewright.llm.engine import Engine
from fusewright.llm.sampling import NOT_A_NUMBER, Sampler, Sampling, Ticket
from fusewright.llm.stepwise import Processing, fill_cache
from fusewright.llm.survey import default_generator
from fusewright.llm.transcript import Transcript
from fusewright.llm.workspace import Capacity, Request, Workspace

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_UNDERSTOOD = {"attention_mask", "position_ids", "cache_position", "use_cache", "logits_to_keep", *_CACHE_NAMES}


@dataclass
class Generation:
    """One call. Making it raises `Unsupported`, before anything has happened, if the engine cannot serve it."""

    engine: Engine
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    model_kwargs: Mapping[str, Any]

    def __post_init__(self) -> None:
        given = {name: value for name, value in self.model_kwargs.items() if value is not None}
        self.cache = next((given[name] for name in _CACHE_NAMES if name in given), None)
        if getattr(self.cache, "_is_user_defined", False):
            raise Unsupported("it was given a cache")
        if self.config.cache_implementation not in (None, "dynamic", "static"):
            raise Unsupported(f"it asks for a cache that is {self.config.cache_implementation}")
        if others := {name for name in given.keys() - _UNDERSTOOD if not self._says_only_text(name)}:
            raise Unsupported(f"it has {', '.join(sorted(others))}")
        self.rows = self.input_ids.tolist()
        self.prompts = _without_padding(self.rows, given.get("attention_mask"), given.get("position_ids"))
        self.standing = self.engine.standing()
        self.anatomy = anatomy = self.standing.anatomy
        self.transcript = Transcript(self.input_ids, self.criteria, self.config._pad_token_tensor, self.streamer)
        if self.input_ids.shape[1] + self.transcript.most_new_tokens - 1 > anatomy.fixed_rope_length:
            raise Unsupported(f"it may pass {anatomy.fixed_rope_length} tokens, where the model's RoPE changes")
        if self.config.return_dict_in_generate and self.cache is not None and not anatomy.fills_caches:
            raise Unsupported("it returns a cache, and the model's cache holds other things than its attention reads")

    def _says_only_text(self, name: str) -> bool:
        """A model that can also see or hear has such arguments in every call."""
        value = self.model_kwargs[name]
        if name in ("token_type_ids", "mm_token_type_ids"):
            return self.engine.is_multimodal and not value.any()
        return name == "mm_encoder_outputs" and all(each is None for each in value.values())

    def run(self) -> Any:
        for prompt in self.prompts:
            check_prompt(self.anatomy, prompt)
        requests = [Request(prompt, slot) for slot, prompt in enumerate(self.prompts)]
        lengths = [len(prompt) for prompt in self.prompts]
        expected = int(min(self.transcript.most_new_tokens, schedule.EXPECTED_NEW_TOKENS))
        capacity = Capacity.for_lengths(self.anatomy, [length + expected for length in lengths])
        with self.engine.workspace(self.standing, capacity) as workspace:
            workspace.begin(sum(lengths))
            if sampler := self._sampler(workspace):
                ahead = 0 if self.transcript.has_users_criteria else workspace.pace.steps_ahead
                self._loop(workspace, requests, sampler.choose, ahead)
                result = self.transcript.sequences()
            else:
                result = self._run_stepwise(workspace, requests)
        if self.streamer is not None:
            self.streamer.end()
        return result

    def _sampler(self, workspace: Workspace) -> Sampler | None:
        """None if the tokens cannot be chosen by the compiled sampler."""
        # For prompts on another device than the model's, `transformers` draws from the generator of that one.
        is_elsewhere = self.config.do_sample and self.input_ids.device != self.anatomy.device
        sampling = None
        with suppress(Unsupported):
            sampling = Sampling.of(self.processors, self.config.do_sample, self.input_ids.shape[1])
        if sampling is None or is_elsewhere or self.config.return_dict_in_generate:
            return None
        sampler = Sampler.of(workspace, sampling, len(self.rows))
        if sampling.penalty != 1:
            skipped = torch.as_tensor(0 if sampling.unpenalised is None else sampling.unpenalised)
            for slot, count in enumerate(skipped.expand(len(self.rows)).tolist()):
                sampler.admit(slot, self.rows[slot][count:])
        return sampler

    def _run_stepwise(self, workspace: Workspace, requests: Sequence[Request]) -> Any:
        processing = Processing(workspace, self.transcript, self.processors, self.config)
        self._loop(workspace, requests, processing.choose, 0, lambda: processing.scores)
        sequences = self.transcript.sequences()
        if not self.config.return_dict_in_generate:
            return sequences
        if self.cache is not None:
            fill_cache(self.cache, workspace, requests, sequences.shape[1] - 1)
        name = next(field.name for field in fields(GenerateDecoderOnlyOutput) if field.name in _CACHE_NAMES)
        outputs: Any = {"sequences": sequences, "scores": processing.scores, "logits": processing.logits}
        return GenerateDecoderOnlyOutput(**outputs | {name: self.cache})

    def _loop(
        self,
        workspace: Workspace,
        requests: Sequence[Request],
        choose: Callable[[], Ticket],
        ahead: int,
        scores: Callable[[], Any] = lambda: None,
    ) -> None:
        """The device is kept `ahead` steps in front of the tokens that the host has seen."""
        transcript, generator = self.transcript, default_generator(self.anatomy.device)
        rewinds = bool(ahead and self.config.do_sample)
        queued: deque[tuple[Ticket, Any]] = deque()  # with the state of the generator after each draw
        steps, state, obstacle = 0, None, None
        try:
            while not transcript.is_complete:
                while len(queued) <= ahead and steps < transcript.most_new_tokens and not obstacle:
                    if not (obstacle := _advance(workspace, requests)):
                        queued.append((choose(), generator.get_state() if rewinds else None))
                        steps += 1
                if obstacle and not queued:  # it counts only if no sequence had ended before it
                    raise obstacle
                ticket, state = queued.popleft()
                tokens = ticket()[: len(requests)]
                if min(tokens) < 0:
                    raise FusewrightError(NOT_A_NUMBER)
                for request, token in zip(requests, transcript.add(tokens, scores()), strict=True):
                    request.tokens.append(token if 0 <= token < self.anatomy.input_vocabulary else 0)
        finally:
            # Take back the draws past the end, unless other code has drawn since, whose numbers would come again.
            if rewinds and queued and state is not None and torch.equal(generator.get_state(), queued[-1][1]):
                generator.set_state(state)


def _advance(workspace: Workspace, requests: Sequence[Request]) -> Exception | None:
    """Queue the steps that give every request its next logits, or return why there can be none."""
    for request in requests:
        if request.length > workspace.anatomy.max_positions:
            return too_long(workspace.anatomy, request.length)
        if not workspace.reserve(request):
            return workspace.overflow(sum(each.length for each in requests))
    while requests:
        done = set(workspace.step(requests))
        requests = [request for request in requests if request not in done]
    return None


def _without_padding(rows: list[list[int]], mask: Tensor | None, positions: Tensor | None) -> list[list[int]]:
    if not rows or not rows[0]:
        raise Unsupported("it has no prompt")
    width, prompts = len(rows[0]), []
    masks = [[1] * width] * len(rows) if mask is None else mask.tolist()
    for row, kept in zip(rows, masks, strict=True):
        padding = kept.count(0)
        if padding == width or kept != [0] * padding + [1] * (width - padding):
            raise Unsupported("its attention mask is not that of padding on the left")
        prompts.append(row[padding:])
    if positions is not None:
        given = positions.cpu()
        expected = torch.arange(width, device="cpu") - torch.tensor([[width - len(p)] for p in prompts], device="cpu")
        if given.shape[-1] != width or not ((given == expected) | (expected < 0)).all():
            raise Unsupported("it has position_ids of its own")
    return prompts


def check_tokens(prompt: Sequence[int], vocabulary: int) -> None:
    """On a GPU, a token that is out of range would stop the device for the rest of the process."""
    if not prompt:
        raise ValueError("A prompt needs at least one token.")
    for token in (min(prompt), max(prompt)):
        if not isinstance(token, int):
            raise ValueError(f"Token ids are integers, but the prompt has {token!r}.")
        if not 0 <= token < vocabulary:
            raise ValueError(f"The token id {token!r} is outside the model's vocabulary, of 0 to {vocabulary - 1}.")


def check_prompt(anatomy: Anatomy, prompt: Sequence[int]) -> None:
    check_tokens(prompt, anatomy.input_vocabulary)
    if len(prompt) > anatomy.max_positions:
        raise too_long(anatomy, len(prompt))


def too_long(anatomy: Anatomy, length: int) -> ValueError:
    return ValueError(
        f"A sequence of {length:,} tokens does not fit, because the model has only {anatomy.max_positions:,} "
        "positions. Use a shorter prompt or fewer new tokens."
    )
