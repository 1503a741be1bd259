"""`generate` and `generate_batch` as users call them, with sampling, and a prompt of another length each time."""

import random
import statistics
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import accuracy, measure, peers, spec
from benchmarks.architectures import MODEL_MODULES, build_model, random_tokens
from benchmarks.spec import Cell, Metric, Row, Settings, Suite, Workload
from benchmarks.trial import Trial

SAMPLING = {"do_sample": True, "top_k": 50, "top_p": 0.9}
WARM_UP_LENGTHS, WARM_UP_TOKENS = (20, 75, 300), 6
# Each round's prompts are this much longer than the workload's length, or a few tokens more.
OFFSETS = (5, -44, 41, -22, 19, -9, 62)
# After the warm-up, none of these should have to wait for a compilation.
UNSEEN_LENGTHS = (1, 7, 140, 1000, 2500, 4096)
# The requests of `generate_batch`: how many, the range of their lengths, and the new tokens of each.
BATCH, BATCH_LENGTHS, BATCH_TOKENS = 256, (100, 1024), 512


class GenerateTrial(Trial):
    """The first token is a call for one token. A token is the further time of a call for more, over their number."""

    rows = 1

    def __init__(self, name: str, peer: str, settings: Settings, length: int = 512) -> None:
        from transformers import CompileConfig

        self.peer, self.settings, self.length = peer, settings, length
        self.model = self.compiled = build_model(name, settings)
        if settings.quantize:
            from fusewright.llm import quantize

            quantize(self.model, settings.quantize, head=not settings.cuda)
        self.model.generation_config.eos_token_id = None  # every peer must make the same number of tokens
        self.model.generation_config.pad_token_id = 0
        self.figures: dict[str, list[float]] = defaultdict(list)
        self.tokenizer = _numbers_as_words(self.model.config.vocab_size)
        self.how: dict[str, Any] = {}
        self.seconds(8, 2)  # loads the libraries that every peer needs
        if peer == "jit":
            self.compiled = peers.wrap(self.model, peer, settings)
        elif peer != "eager":  # `torch.compile` needs a static cache, and one size of it for all calls
            config = CompileConfig(**peers.compile_arguments(peer, settings))
            config._compile_all_devices = True  # without it, generate() compiles nothing on CPU
            room = length + max(OFFSETS) + settings.new_tokens + WARM_UP_TOKENS
            self.how = {"compile_config": config, "cache_implementation": "static", "max_cache_len": room}

    def prompt(self, length: int) -> dict[str, Tensor]:
        ids = random_tokens(self.model, self.rows, length)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def seconds(self, length: int, tokens: int, **more: Any) -> float:
        arguments = self.prompt(length) | SAMPLING | self.how | more
        return measure.wall_seconds(partial(self.compiled.generate, **arguments, max_new_tokens=tokens), self.settings)

    def call(self) -> Any:
        return self.seconds(self.length, WARM_UP_TOKENS)

    def first_call(self) -> Cell:
        return {"first_call_s": sum(self.seconds(length, WARM_UP_TOKENS) for length in WARM_UP_LENGTHS)}

    def warm_up(self) -> None:
        """A very long prompt needs a larger cache, and the CPU has a third size of piece. Both are other programs."""
        if self.length > max(UNSEEN_LENGTHS) or not self.settings.cuda:
            self.call()

    def sample(self, round_index: int) -> float:
        from transformers import TextIteratorStreamer

        length, tokens = self.length + OFFSETS[round_index], self.settings.new_tokens
        first = self.seconds(length, 1)
        streamed = self.seconds(length + 1, 1 + tokens, streamer=TextIteratorStreamer(self.tokenizer, skip_prompt=True))
        self.figures["first_token_ms"].append(1e3 * first)
        self.figures["streamed_ms"].append(1e3 * (streamed - first) / tokens)
        return 1e3 * (self.seconds(length + 2, 1 + tokens) - first) / tokens

    def observe(self) -> Cell:
        cell: Cell = {name: statistics.median(figures) for name, figures in self.figures.items()}
        if self.peer == "jit":
            import fusewright

            cell["way"] = fusewright.last_run(self.compiled.generate).remark
        if self.peer == "jit" and self.settings.cuda and self.rows == 1 and self.length < max(UNSEEN_LENGTHS):
            cell["late_wait_s"] = max(self.seconds(length, 2) - self.seconds(length, 2) for length in UNSEEN_LENGTHS)
        return cell

    def check(self) -> Cell:
        """The logits of a few steps on a fixed continuation: sampled tokens would part ways at the first near tie."""

        def force(tokens: Tensor, scores: Tensor) -> Tensor:
            forced = torch.full_like(scores, -torch.inf)
            forced[:, tokens.shape[1]] = 0
            return forced

        arguments = self.prompt(70) | {"max_new_tokens": WARM_UP_TOKENS, "logits_processor": [force]}
        arguments |= {"output_logits": True, "return_dict_in_generate": True}
        actual = torch.stack(self.compiled.generate(**arguments, **self.how).logits)
        eager = torch.stack(self.model.generate(**arguments).logits)
        if self.settings.dtype not in accuracy.NARROW:
            return accuracy.judge(actual, eager)
        with accuracy.in_float32():
            reference = torch.stack(self.model.generate(**arguments).logits)
        return accuracy.judge(actual, eager, reference)


class ExpertsTrial(GenerateTrial):
    """Also finds the bytes that a decode step must read, with only those experts that some row chooses."""

    def __init__(self, name: str, rows: int, peer: str, settings: Settings) -> None:
        self.rows = rows
        super().__init__(name, peer, settings)

    def sample(self, round_index: int) -> float:
        """A streamer takes only one row."""
        length, tokens = self.length + OFFSETS[round_index], self.settings.new_tokens
        first = self.seconds(length, 1)
        self.figures["first_token_ms"].append(1e3 * first)
        return 1e3 * (self.seconds(length, 1 + tokens) - first) / tokens

    def step_bytes(self) -> float:
        """The choices are those of eager, for the last tokens of a text that the peer has generated."""
        model, config, tokens = self.model, self.model.config, self.settings.new_tokens
        text = self.compiled.generate(**self.prompt(self.length), **SAMPLING, **self.how, max_new_tokens=tokens)
        chosen: list[float] = []

        def count(module: Any, args: Any) -> None:
            steps = args[1].unflatten(0, (self.rows, -1))[:, -tokens:].unbind(1)
            share = statistics.mean(step.unique().numel() for step in steps) / module.num_experts
            chosen.append((1 - share) * sum(weight.nbytes for weight in module.parameters()))

        with ExitStack() as hooks:
            for path, module in model.named_modules():
                if path.endswith(".experts"):
                    hooks.enter_context(module.register_forward_pre_hook(count))
            model(text, logits_to_keep=1, use_cache=False)
        unread = sum(chosen) + (0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes)
        head = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        of_a_token = 2 * config.num_hidden_layers * config.num_key_value_heads * head * self.settings.dtype.itemsize
        cache = self.rows * (self.length + tokens / 2) * of_a_token
        return sum(weight.nbytes for weight in model.parameters()) - unread + cache

    def observe(self) -> Cell:
        return super().observe() | {"floor_ms": 1e3 * self.step_bytes() / measure.copy_bandwidth(self.settings)}


class BatchTrial(GenerateTrial):
    """Each round has other requests. The peer `eager` is the `generate_batch` of `transformers`."""

    def batch_seconds(self, seed: int, tokens: int) -> float:
        from transformers import GenerationConfig

        lengths = random.Random(seed).choices(range(BATCH_LENGTHS[0], BATCH_LENGTHS[1] + 1), k=BATCH)
        prompts = [random_tokens(self.model, 1, length)[0].tolist() for length in lengths]
        config = GenerationConfig(**SAMPLING, max_new_tokens=tokens, pad_token_id=0)
        results: dict[str, Any] = {}

        def serve() -> None:
            results.update(self.compiled.generate_batch(prompts, config, progress_bar=False))

        seconds = measure.wall_seconds(serve, self.settings)
        assert [len(result.generated_tokens) for result in results.values()] == [tokens] * BATCH
        return seconds

    def first_call(self) -> Cell:
        return {"first_call_s": self.batch_seconds(-1, BATCH_TOKENS)}

    def sample(self, round_index: int) -> float:
        return 1e3 * self.batch_seconds(round_index, BATCH_TOKENS) / (BATCH * BATCH_TOKENS)

    def observe(self) -> Cell:
        return {}


def _numbers_as_words(vocabulary: int) -> Any:
    """A real tokenizer for the streamer, with nothing to download."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({str(token): token for token in range(vocabulary)}, unk_token="0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def add_rates(rows: dict[str, Row]) -> None:
    for row in rows.values():
        for cell in row.values():
            if "time" in cell:
                cell["tokens_a_second"] = 1e3 / cell["time"]


def suite(settings: Settings) -> Suite:
    workloads = [
        Workload(name, partial(GenerateTrial, name), gigabytes, default)
        for name, gigabytes, default in [
            ("llama-3.2-1b", 5, settings.cuda),
            ("qwen3-0.6b", 4, settings.cuda),
            ("gemma-3-1b", 5, settings.cuda),
            ("llama-3.1-8b", 22, False),
            ("qwen3.5-0.8b", 5, False),
            ("gpt-oss-20b", 50, False),
            ("smollm2-135m", 2, not settings.cuda),
        ]
    ]
    workloads += [
        Workload("long-context", partial(GenerateTrial, "llama-3.1-8b", length=16000), 28, False),
        Workload("batch", partial(BatchTrial, "qwen3-0.6b"), 70, False),
        Workload("qwen3-30b-a3b", partial(ExpertsTrial, "qwen3-30b-a3b", 1), 70, False),
        Workload("qwen3-30b-a3b-batch-16", partial(ExpertsTrial, "qwen3-30b-a3b", 16), 75, False),
        Workload("qwen3-moe-64", partial(ExpertsTrial, "qwen3-moe-64", 1), 3, False),
    ]
    metrics = [
        Metric("time", "ms a token", spec.RIVALS),
        Metric("streamed_ms", "ms a token with a streamer", spec.RIVALS),
        Metric("floor_ms", "ms that reading the chosen experts and all else once would take"),
        Metric("tokens_a_second", "tokens a second"),
        Metric("first_token_ms", "ms to the first token", spec.RIVALS),
        Metric("first_call_s", "warm-up, s", spec.INDUCTOR),
        spec.WARM_FIRST_CALL,
        Metric("late_wait_s", "the longest that a prompt of a new length waited after the warm-up, s"),
        spec.ERROR_RATIO,
    ]
    rival = "reduce-overhead" if settings.cuda else "inductor"
    return Suite(
        workloads,
        ("eager", rival, "jit"),
        metrics,
        rounds=len(OFFSETS),
        enough_seconds=15,
        derive=add_rates,
        preload=MODEL_MODULES,
    )
