"""Whole models: one decode step with a static cache, or one forward pass of an encoder."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure, spec
from benchmarks.architectures import MODEL_MODULES, build_denoiser, build_model, random_tokens
from benchmarks.spec import Cell, Metric, Settings, Suite, Workload
from benchmarks.trial import Trial

CACHE_LENGTH = 1024
CACHED_TOKENS = 512


class ModelTrial(Trial):
    def __init__(self, peer: str, settings: Settings, fn: Any, inputs: list[Tensor], calls: int = 32) -> None:
        self.calls_a_round = calls if settings.cuda else calls // 8
        super().__init__(peer, settings, fn, inputs)

    def observe(self) -> Cell:
        return super().observe() | {"peak_mb": measure.peak_megabytes(self.warm_up, self.settings)}


class EncoderTrial(ModelTrial):
    def __init__(self, name: str, batch: int, length: int | None, padded: bool, peer: str, settings: Settings) -> None:
        model = build_model(name, settings)
        if length is None:
            inputs = [torch.randn(batch, 3, 224, 224, device=settings.device, dtype=settings.dtype)]
        else:
            inputs = [random_tokens(model, batch, length)]
        if padded:
            lengths = torch.linspace(length, length // 2, batch, device=settings.device)
            inputs.append((torch.arange(length, device=settings.device) < lengths[:, None]).long())

        def forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            result = model(*inputs)
            return result.last_hidden_state, result.pooler_output

        super().__init__(peer, settings, forward, inputs)


class DenoiserTrial(ModelTrial):
    def __init__(self, name: str, batch: int, peer: str, settings: Settings) -> None:
        model, on_device = build_denoiser(name, settings), {"device": settings.device}
        latents = torch.randn(batch, 4, 32, 32, dtype=settings.dtype, **on_device)
        text = torch.randn(batch, 77, 768, dtype=settings.dtype, **on_device)
        condition = text if name == "unet" else torch.randint(1000, (batch,), **on_device)
        inputs = [latents, torch.full((batch,), 500, **on_device), condition]
        super().__init__(peer, settings, lambda *inputs: model(*inputs).sample, inputs)


class DecodeTrial(ModelTrial):
    """Each step advances the cache. Every round starts from the same position and takes as many steps for all peers."""

    def __init__(self, name: str, batch: int, peer: str, settings: Settings) -> None:
        from transformers import StaticCache

        model = build_model(name, settings)
        cache = StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)
        # The argument was renamed within transformers 5.
        keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        state = {keyword: cache, "use_cache": True}
        model(random_tokens(model, batch, CACHED_TOKENS), logits_to_keep=1, **state)
        if hasattr(model.config, "num_experts_per_tok"):
            model.set_experts_implementation("batched_mm")  # the form that suits a few tokens, and that can be traced

        self.layers = cache.layers
        self.position = cache.layers[0].cumulative_length.clone()

        def step(tokens: Tensor) -> Tensor:
            return model(tokens, **state).logits

        super().__init__(peer, settings, step, [random_tokens(model, batch, 1)])

    def rewind(self) -> None:
        for layer in self.layers:
            layer.cumulative_length.copy_(self.position)  # in place, because compiled code holds the address

    def run_in_float32(self) -> Any:
        for layer in self.layers:
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return super().run_in_float32()


def suite(settings: Settings) -> Suite:
    def decode(name: str, batch: int, gigabytes: float, default: bool = False) -> Workload:
        return Workload(f"{name}-decode-{batch}", partial(DecodeTrial, name, batch), gigabytes, default)

    def encode(name: str, batch: int, length: int | None, gigabytes: float, padded: bool = False) -> Workload:
        label = f"{name}-{batch}" + (f"x{length}" if length else "") + ("-padded" if padded else "")
        build = partial(EncoderTrial, name, batch, length, padded)
        return Workload(label, build, gigabytes, default=settings.cuda and not padded)

    workloads = [
        decode("llama-3.2-1b", 1, 3.8, default=settings.cuda),
        decode("llama-3.2-1b", 16, 5.2, default=settings.cuda),
        decode("qwen3-0.6b", 1, 2.2, default=settings.cuda),
        encode("bert-base", 1, 128, 0.5),
        encode("bert-base", 64, 512, 2.5),
        encode("vit-base", 32, None, 0.7),
        encode("resnet-50", 32, None, 1.0),
        decode("smollm2-135m", 1, 0.6, default=not settings.cuda),
        decode("gpt2", 1, 0.6),
        decode("phi-3-mini", 1, 9.2),
        decode("qwen3-moe-small", 1, 1.0),
        encode("bert-base", 16, 256, 1.0, padded=True),
        Workload("unet-2", partial(DenoiserTrial, "unet", 2), 1.0, default=False),
        Workload("dit-8", partial(DenoiserTrial, "dit", 8), 0.7, default=False),
    ]
    metrics = [
        Metric("time", "wall ms a call", spec.RIVALS),
        spec.FIRST_CALL,
        spec.WARM_FIRST_CALL,
        Metric("over_dynamo", "first call: added to Dynamo's own time, %"),
        Metric("launches", "launches a call"),
        Metric("peak_mb", "peak memory, MB", spec.INDUCTOR),
        spec.ERROR_RATIO,
    ]
    rival = "reduce-overhead" if settings.cuda else "inductor"
    peers = ("eager", "dynamo", rival, *spec.OURS)
    return Suite(workloads, peers, metrics, rounds=9, enough_seconds=1.0, untimed=["dynamo"], preload=MODEL_MODULES)
