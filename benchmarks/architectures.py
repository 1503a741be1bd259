"""Unmodified `transformers` models at published sizes, with random weights, so that nothing is downloaded."""

import gc
from typing import Any

import torch

from benchmarks.spec import Settings


def _decoder(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int, **rest: Any) -> dict:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    } | rest


# A name, to the model type and what differs from that type's default configuration.
DECODERS = {
    "llama-3.2-1b": ("llama", _decoder(2048, 8192, 16, 32, 8, 128256)),
    "llama-3.1-8b": (
        "llama",
        _decoder(4096, 14336, 32, 32, 8, 128256, tie_word_embeddings=False, max_position_embeddings=131072),
    ),
    "qwen3-0.6b": ("qwen3", _decoder(1024, 3072, 28, 16, 8, 151936, head_dim=128)),
    "smollm2-135m": ("llama", _decoder(576, 1536, 30, 9, 3, 49152)),
    "gpt2": ("gpt2", {}),
    "phi-3-mini": ("phi3", _decoder(3072, 8192, 32, 32, 32, 32064, tie_word_embeddings=False)),
    "gemma-3-1b": ("gemma3_text", _decoder(1152, 6912, 26, 4, 1, 262144, head_dim=256, sliding_window=512)),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        _decoder(2048, 6144, 48, 32, 4, 151936, head_dim=128, tie_word_embeddings=False)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    ),
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        _decoder(1024, 3584, 24, 8, 2, 248320, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16),
    ),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}),
    # For the CPU: 64 experts, and 0.4 billion parameters.
    "qwen3-moe-64": (
        "qwen3_moe",
        _decoder(1024, 3072, 4, 16, 4, 32000, num_experts=64, num_experts_per_tok=8, moe_intermediate_size=512),
    ),
    # Few layers and experts: each near tie between two experts is a chance that rounding alone changes the result.
    "qwen3-moe-small": (
        "qwen3_moe",
        _decoder(1024, 3072, 4, 16, 4, 32000, num_experts=16, num_experts_per_tok=2, moe_intermediate_size=768),
    ),
}
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_WHISPER_LARGE = {"d_model": 1280, "num_mel_bins": 128, "encoder_layers": 32, "encoder_ffn_dim": 5120}
_WHISPER_LARGE |= {"encoder_attention_heads": 20, "decoder_attention_heads": 20, "decoder_layers": 1}
_RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
ENCODERS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert-base": ("bert", {}),
    "albert-base": ("albert", _BASE),
    "deberta-v3-base": ("deberta-v2", _BASE | _RELATIVE | {"share_att_key": True, "position_biased_input": False}),
    "modernbert-base": ("modernbert", {}),
    "t5-small": ("t5", {}),
    "vit-base": ("vit", {}),
    "dinov2-base": ("dinov2", {}),
    "swin-tiny": ("swin", {}),
    "segformer-b0": ("segformer", {}),
    "resnet-50": ("resnet", {}),
    "convnext-tiny": ("convnext", {}),
    "mobilenet-v2": ("mobilenet_v2", {}),
    "yolos-base": ("yolos", {}),
    "detr-resnet-50": ("detr", {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}}),
    "whisper-large": ("whisper", _WHISPER_LARGE),
    "wav2vec2-base": ("wav2vec2", {}),
    "audio-spectrogram-transformer": ("audio-spectrogram-transformer", {}),
}

MODEL_MODULES = (
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.generation.utils",
)
# A name, to the `diffusers` class and what differs from its default configuration.
DENOISERS = {
    "unet": (
        "UNet2DConditionModel",
        {
            "block_out_channels": (320, 640),
            "layers_per_block": 1,
            "cross_attention_dim": 768,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        },
    ),
    "vae": (
        "AutoencoderKL",
        {
            "block_out_channels": (128, 256, 512, 512),
            "layers_per_block": 2,
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
        },
    ),
    "dit": ("DiTTransformer2DModel", {"num_attention_heads": 12, "attention_head_dim": 64, "num_layers": 6}),
}


def build_denoiser(name: str, settings: Settings) -> Any:
    import diffusers

    kind, sizes = DENOISERS[name]
    with torch.device(settings.device):
        model = getattr(diffusers, kind)(**sizes)
    return torch.nn.Module.to(model, settings.device, settings.dtype).eval()


def _pack_experts(model: Any) -> None:
    """Random MXFP4 codes and scales, in the form in which `from_pretrained` leaves a checkpoint's."""
    from fusewright.llm.quantized.formats import MXFP4_GROUP, MXFP4_MAGNITUDES
    from fusewright.llm.quantized.layers import install, is_experts
    from fusewright.llm.quantized.weights import QuantizedWeight

    place = {"device": model.device}
    table = torch.tensor([sign * x for sign in (1, -1) for x in MXFP4_MAGNITUDES], dtype=model.dtype, **place)
    for module in filter(is_experts, list(model.modules())):
        for name in ("gate_up_proj", "down_proj"):
            experts, width, outputs = getattr(module, name).shape
            codes = torch.randint(256, (experts, outputs, width // 2), dtype=torch.uint8, **place).view(torch.int32)
            scales = torch.randint(-8, -6, (experts, outputs, width // MXFP4_GROUP), **place).to(model.dtype).exp2()
            install(module, name, QuantizedWeight("table", width, model.dtype, codes, scales, table=table))


def build_model(name: str, settings: Settings) -> Any:
    # The parent process only lists workloads, and would spend seconds on this import.
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    model_type, sizes = (DECODERS | ENCODERS)[name]
    if settings.layers and not hasattr(AutoConfig.for_model(model_type), "depths"):
        sizes = sizes | {"num_hidden_layers": settings.layers}
    factory = AutoModelForCausalLM if name in DECODERS else AutoModel
    with torch.device(settings.device):
        model = factory.from_config(AutoConfig.for_model(model_type, **sizes), dtype=settings.dtype)
    if model_type == "gpt_oss":
        _pack_experts(model)
    # Biases start as zeros and norm weights as ones, which would hide a kernel that ignores them.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    # Later tensors would otherwise land in the memory of an untied weight, and keep all of it reserved.
    gc.collect()
    torch.cuda.empty_cache()
    return model.eval()


def random_tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)
