"""What each of the manual's tables shows."""

from collections.abc import Sequence
from typing import NamedTuple


class Column(NamedTuple):
    """A peer's figure, or with `rivals` the least of theirs over it. `suffix` is added to the row's workload."""

    title: str
    peer: str
    metric: str = "time"
    rivals: Sequence[str] = ()
    suffix: str = ""


class Table(NamedTuple):
    """`rows` gives each label's workload, without the `prefix`. By default all workloads with that prefix are rows.

    With `has_mean`, a last row gives the geometric mean of each ratio.
    """

    prefix: str
    heading: str
    columns: Sequence[Column]
    rows: dict[str, str] | None = None
    has_mean: bool = False


def _against(ours: str, *rivals: str, metric: str = "time", suffix: str = "", lead: str = "") -> list[Column]:
    figures = [Column(f"{lead}`{peer}`", peer, metric, suffix=suffix) for peer in (*rivals, ours)]
    return [*figures, Column("Ratio", ours, metric, rivals, suffix)]


_DECODERS = {
    "Llama-3.2-1B": "llama-3.2-1b",
    "Qwen3-0.6B": "qwen3-0.6b",
    "Gemma 3 1B": "gemma-3-1b",
    "Llama-3.1-8B": "llama-3.1-8b",
}
_MODELS = {
    "Llama-3.2-1B decode, batch 1": "llama-3.2-1b-decode-1",
    "Llama-3.2-1B decode, batch 16": "llama-3.2-1b-decode-16",
    "Qwen3-0.6B decode, batch 1": "qwen3-0.6b-decode-1",
    "BERT-base 1×128": "bert-base-1x128",
    "BERT-base 64×512": "bert-base-64x512",
    "ViT-base, batch 32": "vit-base-32",
    "ResNet-50, batch 32": "resnet-50-32",
}
MODEL_RIVALS = ("eager", "reduce-overhead", "max-autotune")
_ATTENTION = {
    "`flex_attention`, causal with a soft-cap": "flex-capped",
    "`flex_attention`, a window of 1,024": "flex-window",
    "`flex_attention`, documents of 700": "flex-documents",
    "written out, causal with a soft-cap": "written-capped",
}
_CAUSAL = {"`scaled_dot_product_attention`, causal": "causal"}
_TOKENS = [Column("ms a token", "jit"), Column("ms to the first", "jit", "first_token_ms")]
_INDUCTOR_TOKENS = [
    Column("Inductor: ms a token", "reduce-overhead"),
    Column("ms to the first", "reduce-overhead", "first_token_ms"),
]
_STARTS = {"Cold: ": "first_call_s", "Warm: ": "warm_first_call_s"}
_SHARE = "Share of copy bandwidth, %"

TABLES = {
    "headline": Table("cuda/generate/", "Model", [*_TOKENS, *_INDUCTOR_TOKENS], _DECODERS),
    "generate": Table(
        "cuda/generate/",
        "Model",
        [*_TOKENS, Column("ms a token with a streamer", "jit", "streamed_ms"), *_INDUCTOR_TOKENS],
        _DECODERS
        | {"Llama-3.1-8B after 16,000 tokens": "long-context"}
        | {f"Llama-3.1-8B in {scheme}": f"llama-3.1-8b/{scheme}" for scheme in ("int4", "int8", "fp8")}
        | {"Qwen3.5-0.8B": "qwen3.5-0.8b", "gpt-oss-20b with MXFP4 experts": "gpt-oss-20b"}
        | {"Qwen3-30B-A3B": "qwen3-30b-a3b", "Qwen3-30B-A3B, batch 16": "qwen3-30b-a3b-batch-16"},
    ),
    "warm-up": Table(
        "cuda/generate/",
        "Model",
        [
            Column("Warm-up, cold", "jit", "first_call_s"),
            Column("With a filled cache folder", "jit", "warm_first_call_s"),
            Column("Longest later wait", "jit", "late_wait_s"),
        ],
        {"Llama-3.2-1B": "llama-3.2-1b"},
    ),
    "batch": Table(
        "cuda/generate/", "Model", [Column("New tokens a second", "jit", "tokens_a_second")], {"Qwen3-0.6B": "batch"}
    ),
    "generate-cpu": Table(
        "cpu/generate/",
        "Model",
        [
            *_against("jit", "eager", lead="A token: "),
            *_against("jit", "eager", metric="first_token_ms", lead="The first: "),
        ],
    ),
    "models": Table(
        "cuda/models/",
        "Model",
        [
            *_against("jit", *MODEL_RIVALS),
            Column("Launches", "jit", "launches"),
            Column("Peak MB: Inductor", "reduce-overhead", "peak_mb"),
            Column("`jit`", "jit", "peak_mb"),
        ],
        _MODELS,
    ),
    "start": Table(
        "cuda/models/",
        "Model",
        [x for lead, metric in _STARTS.items() for x in _against("jit", "reduce-overhead", metric=metric, lead=lead)],
        {label: name for label, name in _MODELS.items() if name.endswith(("decode-1", "1x128"))},
    ),
    "sweep": Table(
        "cuda/sweep/", "Workload", _against("fusewright", "eager", "inductor", "reduce-overhead"), has_mean=True
    ),
    "training": Table(
        "cuda/sweep/train-",
        "Model",
        [
            *_against("fusewright", "eager", "inductor"),
            Column("Peak MB in tensors: `inductor`", "inductor", "allocated_mb"),
            Column("`fusewright`", "fusewright", "allocated_mb"),
        ],
    ),
    "shapes": Table(
        "cuda/shapes/",
        "Workload",
        [
            *_against("jit", "eager", lead="Total s: "),
            *_against("jit", "eager", metric="later_ms", lead="Later calls, ms: "),
            Column("`fusewright`", "fusewright", "later_ms"),
            *_against("jit", "eager", metric="small_ms", lead="A small new shape, ms: ")[:2],
        ],
        {"5,000 random shapes": "bert-5000-random"},
    ),
    "overhead": Table(
        "",
        "Device",
        [Column(f"`{peer}`", peer) for peer in ("eager", "dynamo", "inductor", "fusewright", "jit")],
        {"GPU": "cuda/overhead/add", "CPU": "cpu/overhead/add"},
    ),
    "fusions": Table(
        "cuda/fusions/",
        "Fusion",
        [*_against("fusewright", "eager", "max-autotune"), Column(_SHARE, "fusewright", "bandwidth_share")],
    ),
    "fusions-cpu": Table("cpu/fusions/", "Fusion", _against("fusewright", "eager", "inductor")),
    "products": Table("cuda/products/", "Product", _against("jit", "eager", "max-autotune")),
    "quantized": Table(
        "cuda/quantized/",
        "Weight",
        [Column(title, "jit", suffix=f"-{title.split()[0]}") for title in ("1 row", "16 rows", "512 rows")],
        {"int4, groups of 128": "int4", "int8": "int8", "FP8, blocks of 128×128": "block_fp8"},
    ),
    "attention": Table(
        "cuda/attention/",
        "Work",
        [
            Column("cuDNN", "eager"),
            *_against("fusewright", "inductor"),
            *_against("fusewright", "inductor", suffix="-backward", lead="With the backward pass: "),
        ],
        _CAUSAL | _ATTENTION,
    ),
    "attention-sizes": Table(
        "cuda/attention/",
        "Work",
        [
            Column(title, "fusewright", suffix=suffix + backward)
            for size, suffix in {"Heads of 64": "-head-64", "16,384 tokens": "-16k"}.items()
            for title, backward in {size: "", "With the backward pass": "-backward"}.items()
        ],
        _CAUSAL | _ATTENTION,
    ),
    "attention-cpu": Table(
        "cpu/attention/",
        "Work",
        _against("fusewright", "inductor"),
        {label: name for label, name in _ATTENTION.items() if name.startswith("flex")},
    ),
    "serving": Table("cuda/serving/", "Op", [Column("µs", "jit"), Column(_SHARE, "jit", "bandwidth_share")]),
    "export": Table(
        "cuda/export/",
        "Model",
        [
            Column("A call, over `jit`'s", "export", "over_jit"),
            Column("Export, s: AOTInductor", "aot-inductor", "export_s"),
            Column("Ours", "export", "export_s"),
            Column("Loading, s", "export", "load_s"),
            Column("A cold compile, s", "jit", "first_call_s"),
        ],
    ),
}
