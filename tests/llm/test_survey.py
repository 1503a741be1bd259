"""Which models the engine takes. Each gives `transformers`' tokens, whichever way it goes."""

from contextlib import nullcontext

import pytest
import torch
import transformers

import fusewright
from fusewright.errors import Unsupported
from fusewright.llm import survey
from fusewright.llm.methods import engine_of
from fusewright.llm.view import private_view
from tests.llm.models import FAMILIES, SIZES, assert_generates_alike, prompts, tiny

pytestmark = pytest.mark.filterwarnings("ignore::fusewright.FusewrightWarning")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, device, set_pace):
    """Past the window, across pages, with a prompt in pieces, and on from the cache that is returned."""
    set_pace(pieces=(32,))
    model = tiny(family, device)
    jitted, inputs = fusewright.jit(model, strict=True), prompts(50, 11, device=device)
    assert_generates_alike(model, jitted, **inputs, max_new_tokens=30, do_sample=True, top_p=0.9)
    results = assert_generates_alike(model, jitted, **inputs, max_new_tokens=20, return_dict_in_generate=True)

    name = next(name for name in ("cache", "past_key_values") if name in results[1])
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 20), value=1)
    continued = [model.generate(r.sequences, attention_mask=mask, max_new_tokens=5, **{name: r[name]}) for r in results]
    assert torch.equal(*continued)

    batch = [row[-length:] for row, length in zip(inputs["input_ids"].tolist(), (50, 11), strict=True)]
    outputs = jitted.generate_batch(batch, max_new_tokens=20).values()
    assert [output.generated_tokens for output in outputs] == results[1].sequences[:, 50:].tolist()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 40,
                "rope_parameters": {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [6.0] * 8},
            },
        ),
    ],
)
@pytest.mark.slow
def test_a_rope_that_depends_on_the_length(family, changes):
    model = tiny(family, **changes)
    jitted = fusewright.jit(model)
    assert_generates_alike(model, jitted, **prompts(30), max_new_tokens=11)
    assert_generates_alike(model, jitted, "RoPE", **prompts(30), max_new_tokens=20)
    assert_generates_alike(model, jitted, **prompts(30), max_new_tokens=11)
    batch = [prompts(length)["input_ids"] for length in (5, 45)]
    outputs = jitted.generate_batch([ids[0] for ids in batch], max_new_tokens=6).values()
    expected = [model.generate(ids, max_new_tokens=6)[0, -6:].tolist() for ids in batch]
    assert [output.generated_tokens for output in outputs] == expected


@pytest.mark.slow
def test_the_end_of_a_table_of_positions():
    model = tiny("gpt2", max_position_embeddings=32)
    jitted = fusewright.jit(model)
    result, _ = assert_generates_alike(model, jitted, **prompts(30), max_new_tokens=3)
    assert_generates_alike(model, jitted, **prompts(30), max_new_tokens=99, eos_token_id=int(result[0, -1]))
    with pytest.raises(ValueError, match="only 32 positions"):
        jitted.generate(**prompts(30), max_new_tokens=4)


class Counting(transformers.models.llama.modeling_llama.LlamaMLP):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (self.calls > 0)


class CountingInABuffer(transformers.models.llama.modeling_llama.LlamaMLP):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) * self.calls.add_(1)


class MixingTokens(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) + x.cumsum(1)


@pytest.mark.parametrize(
    ("kind", "because"), [(Counting, "attributes"), (CountingInABuffer, "buffers"), (MixingTokens, "differed")]
)
def test_a_model_that_is_no_function_of_each_token_and_its_cache(kind, because):
    models = [tiny(), tiny()]
    for model in models:
        torch.manual_seed(0)
        model.model.layers[0].mlp = kind(model.config)
    assert_generates_alike(models[0], fusewright.jit(models[1]), because, **prompts(6), max_new_tokens=4)


@pytest.mark.parametrize("is_faithful", [True, False])
def test_float32_decides_where_rounding_hides_the_answer(is_faithful, monkeypatch):
    monkeypatch.setattr(survey, "NARROW_TOLERANCE", -1)
    model = tiny().bfloat16()
    if not is_faithful:
        model.model.layers[0].mlp = MixingTokens(model.config).bfloat16()
    with torch.no_grad(), nullcontext() if is_faithful else pytest.raises(Unsupported, match="differed"):
        assert survey.survey(model, private_view(model)).logits_dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "changes", "because"),
    [
        ("bloom", {}, "paged cache"),
        ("llama4_text", {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 128}, "mask"),
        ("t5", {"d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}, "transformers' loop"),
    ],
)
def test_other_kinds_of_attention(family, changes, because):
    model = tiny(family, **changes)
    assert_generates_alike(model, fusewright.jit(model), because, **prompts(12), max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(("bias", "steps"), [(False, 1), (True, 2 + 5)])
def test_a_recurrence_is_padded_only_if_that_leaves_no_trace(bias, steps):
    model = tiny("lfm2", conv_bias=bias)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    jitted = fusewright.jit(model, strict=True)
    assert_generates_alike(model, jitted, **prompts(21), max_new_tokens=6)
    ((_, workspace),) = engine_of(jitted)._idle
    assert sum(lane.routine.runs for lane in workspace._lanes.values()) == steps + 5


@pytest.mark.slow
def test_a_recurrence_that_cannot_go_on_from_its_state():
    sizes = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
    model = tiny("jamba", **sizes, use_mamba_kernels=False).bfloat16()
    with pytest.raises(Unsupported, match="ignores its recurrent state"), torch.no_grad():
        engine_of(fusewright.jit(model)).standing()


@pytest.mark.slow
def test_a_model_that_can_see_takes_the_engine_for_text_alone():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | FAMILIES["gemma3_text"],
        vision_config=vision | {"image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
        image_token_index=159,
    )
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), prompts(12, vocabulary=150)["input_ids"]
    jitted, arguments = fusewright.jit(model), {"input_ids": ids, "max_new_tokens": 2}
    assert_generates_alike(model, jitted, **arguments, token_type_ids=torch.zeros_like(ids))
    ids[0, 3:7] = 159
    image = {"pixel_values": torch.ones(1, 3, 16, 16), "token_type_ids": (ids == 159).long()}
    assert_generates_alike(model, jitted, "transformers' loop", **arguments, **image)


def test_dropout():
    model = tiny("gpt2").train()
    assert_generates_alike(model, fusewright.jit(model), "model.eval()", **prompts(6), max_new_tokens=2)
