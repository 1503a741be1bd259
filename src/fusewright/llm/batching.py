"""The loop of `generate_batch`. Requests join and leave between steps, and prompts share steps with new tokens."""

import math
import operator
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from fusewright.errors import Unsupported
from fusewright.llm import schedule
from fusewright.llm.anatomy import Anatomy
from fusewright.llm.engine import Engine, Standing
from fusewright.llm.generate import check_prompt, check_tokens, too_long
from fusewright.llm.sampling import NOT_A_NUMBER, Sampler, Sampling, Ticket
from fusewright.llm.workspace import Capacity, Request, Workspace
from fusewright.runtime.inspect.logbook import logger

# What `transformers`' own `generate` makes when it is given no length.
DEFAULT_NEW_TOKENS = 20


@dataclass(eq=False)
class _Job(Request):
    output: Any = field(kw_only=True)
    most_new_tokens: int = field(kw_only=True)


def generate_batch(
    model: Any,
    engine: Engine,
    inputs: Sequence[Sequence[int]],
    generation_config: Any,
    limits: Any,
    record_timestamps: bool,
    progress_bar: bool,
    settings: dict[str, Any],
) -> dict[str, GenerationOutput]:
    """`model` is the jitted one. A request that fails has the reason as its `error`, and the others go on."""
    limits = limits or ContinuousBatchingConfig()
    config, _ = model._prepare_generation_config(generation_config, **settings)
    given = settings.get("max_length") or (generation_config or model.generation_config).max_length
    jobs = []
    for number, prompt in enumerate(inputs):
        try:
            tokens = [*map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
        except TypeError:
            raise TypeError(f"Each prompt must be a list of token ids, but one is {prompt!r:.60}.") from None
        most = max(given - len(tokens), 0) if given else DEFAULT_NEW_TOKENS
        most = most if config.max_new_tokens is None else config.max_new_tokens
        for suffix in (*(f"__child#{child}" for child in range(config.num_return_sequences - 1)), ""):
            output = GenerationOutput(f"req_{number}{suffix}", tokens, timestamps=[] if record_timestamps else None)
            jobs.append(_Job(list(tokens), output=output, most_new_tokens=most))
    if limits.seed is not None:
        torch.manual_seed(limits.seed)

    try:
        standing, sampling = _vetted(model, engine, jobs, config, limits)
        finished = _together(engine, standing, sampling, jobs, config, limits)
    except Unsupported as reason:
        finished = _one_by_one(model, engine, jobs, config, limits, settings, str(reason))
    for job in tqdm(finished, f"Solving {len(jobs)} requests", len(jobs), disable=not progress_bar, unit="request"):
        output = job.output
        output.generated_tokens = job.tokens[job.prompt_length :]
        output.status = RequestStatus.FAILED if output.error else RequestStatus.FINISHED
        output.lifespan = (max(output.lifespan[0], output.created_time), time.perf_counter())
        if output.error:
            logger.error("Request %s failed: %s", output.request_id, output.error)
    return {job.output.request_id: job.output for job in jobs}


def _vetted(model: Any, engine: Engine, jobs: Sequence[_Job], config: Any, limits: Any) -> tuple[Standing, Sampling]:
    if limits.return_logprobs:
        raise Unsupported("it asks for logprobs")
    for name in ("stop_strings", "max_time", "min_length"):
        if getattr(config, name):
            raise Unsupported(f"it has {name}")
    if config.num_beams > 1:
        raise Unsupported("it has beams")
    standing = engine.standing()
    anatomy = standing.anatomy
    if any(job.length + job.most_new_tokens - 1 > anatomy.fixed_rope_length for job in jobs):
        raise Unsupported(f"it may pass {anatomy.fixed_rope_length} tokens, where the model's RoPE changes")
    model._prepare_special_tokens(config, True, device="cpu")
    prompt = torch.zeros(1, 2, dtype=torch.int64, device="cpu")  # any will do for the processors that the sampler has
    processors = model._get_logits_processor(config, 2, prompt, device="cpu", model_kwargs={})
    return standing, Sampling.of(processors, config.do_sample, 2)


def _together(
    engine: Engine, standing: Standing, sampling: Sampling, jobs: Sequence[_Job], config: Any, limits: Any
) -> Iterator[_Job]:
    engine.note("generate_batch")
    anatomy, sound = standing.anatomy, []
    for job in jobs:
        try:
            check_prompt(anatomy, job.tokens)
        except ValueError as error:
            job.output.error = str(error)
        if job.output.error or not job.most_new_tokens:
            yield job
        else:
            sound.append(job)
    if not sound:
        return
    most_running = min(limits.max_requests_per_batch or schedule.pace_of(anatomy.device).most_running, len(sound))
    most_running = min(most_running, limits.max_batch_tokens or most_running)
    lengths = sorted(job.length + min(job.most_new_tokens, schedule.EXPECTED_NEW_TOKENS) for job in sound)
    capacity = _within(Capacity.for_lengths(anatomy, lengths[-most_running:]), anatomy, limits)
    ends = set() if config._eos_token_tensor is None else set(config._eos_token_tensor.tolist())
    with engine.workspace(standing, capacity) as workspace:
        workspace.begin(prompt_tokens := sum(job.length for job in sound), limits.max_batch_tokens or math.inf)
        if prompt_tokens > schedule.LONG_CALL:
            workspace.prepare_pieces()
        yield from _Queue(workspace, Sampler.of(workspace, sampling), sound, most_running, ends).run()


def _within(capacity: Capacity, anatomy: Anatomy, limits: Any) -> Capacity:
    """`num_blocks` caps the cache, in pages of the user's size. Without that, `max_memory_percent` does."""
    if not limits.num_blocks:
        if not (limits.max_memory_percent and anatomy.bytes_per_token):
            return capacity
        room = limits.max_memory_percent * schedule.spare_bytes(anatomy.device)
        most = schedule.rung_below(int(room) // (anatomy.bytes_per_token * capacity.page_size))
        return capacity._replace(pages=min(capacity.pages, most), most_pages=most)
    block = getattr(limits, "page_size", None) or limits.block_size  # its name has changed between versions
    page_size = math.gcd(block, capacity.page_size)
    finer, most = capacity.page_size // page_size, limits.num_blocks * block // page_size
    return Capacity(capacity.slots, min(capacity.pages * finer, most), capacity.width * finer, page_size, most)


class _Queue:
    """Requests start in their order. When pages run out, the latest to have started gives up its own, and waits."""

    def __init__(
        self, workspace: Workspace, sampler: Sampler, jobs: Sequence[_Job], most_running: int, end_tokens: set[int]
    ) -> None:
        self._workspace, self._sampler, self._end_tokens = workspace, sampler, end_tokens
        self._waiting, self._free_slots = deque(jobs), list(range(most_running))[::-1]
        self._running: dict[_Job, None] = {}  # in the order in which they started
        self._queued: deque[tuple[Ticket, Sequence[Any]]] = deque()
        self._finished: list[_Job] = []

    def run(self) -> Iterator[_Job]:
        workspace = self._workspace
        while self._waiting or self._running:
            due = self._due()
            self._admit(due)
            if due and (done := workspace.step(due)):
                self._queued.append((self._sampler.choose(), done))
            self._read(workspace.pace.steps_ahead if due else 0)
            yield from self._finished
            self._finished.clear()

    def _due(self) -> list[_Job]:
        """The running requests that need another step, all with the pages for it."""
        workspace, most = self._workspace, self._workspace.anatomy.max_positions
        while True:
            due = [j for j in self._running if j.length - j.prompt_length < j.most_new_tokens and j.length <= most]
            if all(map(workspace.reserve, due)):
                return due
            if self._queued:
                self._read(0)  # some may have finished, and a request can start again only from tokens that are known
            elif len(self._running) == 1:
                self._finish(due[0], str(workspace.overflow(due[0].length)))
            else:
                self._stop(latest := next(reversed(self._running)))
                self._waiting.appendleft(latest)

    def _admit(self, due: list[_Job]) -> None:
        """Start requests until the next step is full. A page is left for each running one to grow into."""
        workspace, tokens = self._workspace, sum(job.length - job.cached for job in due)
        while self._waiting and self._free_slots and tokens < workspace.pieces[-1]:
            job = self._waiting[0]
            job.slot = self._free_slots[-1]
            if workspace.reserve(job, spare=len(self._running)):
                self._free_slots.pop()
                self._sampler.admit(job.slot, job.tokens)
                self._running[job] = None
                job.output.lifespan = (time.perf_counter(), -1) if job.output.lifespan[0] < 0 else job.output.lifespan
                due.append(job)
                tokens += job.length
            elif self._running:
                return
            else:
                job.output.error = str(workspace.overflow(job.length))
                self._finished.append(job)
            self._waiting.popleft()

    def _read(self, left: int) -> None:
        """Take in the tokens of the oldest steps, until so many are left."""
        anatomy = self._workspace.anatomy
        while len(self._queued) > left:
            ticket, jobs = self._queued.popleft()
            tokens, now = ticket(), time.perf_counter()
            for job in filter(self._running.__contains__, jobs):  # the others ended while this step was queued
                if (token := tokens[job.slot]) < 0:
                    self._finish(job, NOT_A_NUMBER)
                    continue
                job.tokens.append(token)
                if job.output.timestamps is not None:
                    job.output.timestamps.append(now)
                if token in self._end_tokens or len(job.tokens) - job.prompt_length >= job.most_new_tokens:
                    self._finish(job)
                elif len(job.tokens) > anatomy.max_positions:
                    self._finish(job, str(too_long(anatomy, len(job.tokens))))

    def _stop(self, job: _Job) -> None:
        del self._running[job]
        self._workspace.release(job)
        self._free_slots.append(job.slot)

    def _finish(self, job: _Job, error: str | None = None) -> None:
        self._stop(job)
        job.output.error = error
        self._finished.append(job)


def _one_by_one(
    model: Any, engine: Engine, jobs: Sequence[_Job], config: Any, limits: Any, settings: dict[str, Any], reason: str
) -> Iterator[_Job]:
    vocabulary, tokenizer = len(model.get_input_embeddings().weight), settings.get("tokenizer")
    config.update(num_return_sequences=1, cache_implementation=None, max_length=None)
    config.update(return_dict_in_generate=limits.return_logprobs, output_scores=limits.return_logprobs)
    for job in jobs:
        try:
            check_tokens(job.tokens, vocabulary)
        except ValueError as error:
            job.output.error = str(error)
        if job.most_new_tokens and not job.output.error:
            ids, config.max_new_tokens = torch.tensor([job.tokens], device=model.device), job.most_new_tokens
            result = model.generate(ids, config, attention_mask=torch.ones_like(ids), tokenizer=tokenizer)
            if limits.return_logprobs:
                steps = zip(result.scores, result.sequences[0, job.prompt_length :], strict=True)
                job.output.logprobs = [float(scores[0].log_softmax(-1)[token]) for scores, token in steps]
            job.tokens = (result.sequences if limits.return_logprobs else result)[0].tolist()
            if job.output.timestamps is not None:
                job.output.timestamps = [time.perf_counter()] * (len(job.tokens) - job.prompt_length)
        yield job
    engine.note("generate_batch", reason, instead="generate, one request at a time")
