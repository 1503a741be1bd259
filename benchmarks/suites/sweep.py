"""Public architectures of many kinds, in inference and in training. None of them should lose by switching to us.

All peers go through `torch.compile`. Shrinking divides the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from benchmarks import spec
from benchmarks.architectures import MODEL_MODULES, build_denoiser, build_model, random_tokens
from benchmarks.kernel_trial import random_floats, shrink_factor
from benchmarks.spec import Metric, Settings, Suite, Workload
from benchmarks.suites import training
from benchmarks.suites.models import DenoiserTrial, ModelTrial

# From a model, a batch size and the settings, to a function of one tensor and that tensor.
Use = Callable[[Any, int, Settings], tuple[Callable[[Tensor], Tensor], Tensor]]


def prefill(length: int) -> Use:
    def use(model: Any, batch: int, settings: Settings) -> Any:
        return lambda x: model(x, use_cache=False, logits_to_keep=1).logits, random_tokens(model, batch, length)

    return use


def text(length: int) -> Use:
    return lambda model, batch, settings: (lambda x: model(x).last_hidden_state, random_tokens(model, batch, length))


def translation(model: Any, batch: int, settings: Settings) -> Any:
    def forward(x: Tensor) -> Tensor:
        return model(x, decoder_input_ids=x[:, :128], use_cache=False).last_hidden_state

    return forward, random_tokens(model, batch, 512)


def signal(*sizes: int, part: str = "") -> Use:
    """For images and sound. `part` names the submodule to call."""

    def use(model: Any, batch: int, settings: Settings) -> Any:
        module = model.get_submodule(part)
        return lambda x: module(x).last_hidden_state, *random_floats((batch, *sizes))(settings)

    return use


_IMAGE = signal(3, 224, 224)
# The model, its use, the batch, and the gigabytes of one peer.
INFERENCE: dict[str, tuple[str, Use, int, float]] = {
    "llama-3.2-1b-prefill-512": ("llama-3.2-1b", prefill(512), 1, 3.5),
    "llama-3.2-1b-prefill-8192": ("llama-3.2-1b", prefill(8192), 1, 6),
    "qwen3-0.6b-prefill-2048": ("qwen3-0.6b", prefill(2048), 1, 2.5),
    "gemma-3-1b-prefill-2048": ("gemma-3-1b", prefill(2048), 1, 4),
    "phi-3-mini-prefill-2048": ("phi-3-mini", prefill(2048), 1, 9),
    "gpt2-prefill-1024": ("gpt2", prefill(1024), 8, 1.5),
    "bert-base": ("bert-base", text(512), 64, 2.5),
    "albert-base": ("albert-base", text(256), 32, 1),
    "deberta-v3-base": ("deberta-v3-base", text(256), 32, 2),
    "modernbert-base": ("modernbert-base", text(1024), 8, 1.5),
    "t5-small": ("t5-small", translation, 32, 2),
    "vit-base": ("vit-base", _IMAGE, 32, 1),
    "dinov2-base": ("dinov2-base", _IMAGE, 32, 1),
    "swin-tiny": ("swin-tiny", _IMAGE, 32, 1),
    "segformer-b0": ("segformer-b0", signal(3, 512, 512), 16, 1.5),
    "resnet-50": ("resnet-50", _IMAGE, 32, 1),
    "convnext-tiny": ("convnext-tiny", _IMAGE, 32, 1),
    "mobilenet-v2": ("mobilenet-v2", _IMAGE, 64, 1.5),
    "yolos-base": ("yolos-base", signal(3, 512, 864), 4, 1),
    "detr-resnet-50": ("detr-resnet-50", signal(3, 640, 640), 8, 1.5),
    "whisper-large-encoder": ("whisper-large", signal(128, 3000, part="encoder"), 4, 3),
    "wav2vec2-base": ("wav2vec2-base", signal(160000), 8, 2.5),
    "audio-spectrogram-transformer": ("audio-spectrogram-transformer", signal(1024, 128), 8, 1),
}


def infer(name: str, use: Use, batch: int, peer: str, settings: Settings) -> ModelTrial:
    forward, x = use(build_model(name, settings), batch, settings)
    return ModelTrial(peer, settings, forward, [x], calls=8)


def decode_latents(batch: int, peer: str, settings: Settings) -> ModelTrial:
    model, latents = build_denoiser("vae", settings), random_floats((batch, 4, 32, 32))(settings)
    return ModelTrial(peer, settings, lambda x: model.decode(x).sample, [*latents], calls=8)


def suite(settings: Settings) -> Suite:
    def shrunk(batch: int) -> int:
        return max(1, batch // shrink_factor(settings))

    workloads = [
        *(
            Workload(label, partial(infer, name, use, shrunk(batch)), gigabytes)
            for label, (name, use, batch, gigabytes) in INFERENCE.items()
        ),
        Workload("unet", partial(DenoiserTrial, "unet", shrunk(8)), 1.5),
        Workload("dit", partial(DenoiserTrial, "dit", shrunk(32)), 1),
        Workload("vae-decoder", partial(decode_latents, shrunk(4)), 3),
        *training.workloads(settings, "train-"),
    ]
    metrics = [
        Metric("time", "wall ms a call", spec.RIVALS),
        spec.FIRST_CALL,
        Metric("peak_mb", "peak memory, MB", spec.INDUCTOR),
        Metric("allocated_mb", "training: peak memory in tensors, MB", spec.INDUCTOR),
        spec.ERROR_RATIO,
    ]
    return Suite(workloads, ("eager", "inductor", "fusewright"), metrics, 5, enough_seconds=0.5, preload=MODEL_MODULES)
