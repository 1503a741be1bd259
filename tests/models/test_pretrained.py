"""Pretrained models, unmodified, through `torch.compile`. The weights come from Hugging Face."""

import pytest
import torch
import transformers

import fusewright
from fusewright.frontend import dynamo
from fusewright.program.program import CallStep

pytestmark = pytest.mark.slow
LIBRARY_OPS = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product", "scaled_dot_product")


@pytest.fixture
def fallbacks(monkeypatch, fresh_dynamo):
    """The names of the fallback ops of every program that is compiled, library kernels aside."""
    found, compile_trace = set(), dynamo.Compiled

    def spying(*args):
        compiled = compile_trace(*args)
        steps = (step for stage in compiled.program.stages for step in stage.steps if isinstance(step, CallStep))
        found.update(
            step.fallback.op.__name__ for step in steps if not step.fallback.op.__name__.startswith(LIBRARY_OPS)
        )
        return compiled

    monkeypatch.setattr(dynamo, "Compiled", spying)
    before = fusewright.stats().kernel_launches
    yield found
    assert fusewright.stats().kernel_launches > before


@pytest.mark.filterwarnings("error::fusewright.FusewrightWarning")
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_greedy_tokens(name, fallbacks):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The tallest mountain on Earth is", return_tensors="pt")
    settings = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(**prompt, **settings)
    model.forward = torch.compile(model.forward, backend="fusewright")
    assert model.generate(**prompt, **settings).tolist() == expected.tolist()
    assert not fallbacks


def text():
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[1, 11:] = 0
    return {"input_ids": torch.randint(1000, 9000, (2, 16)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def answer():
    return {"decoder_input_ids": torch.randint(1000, 9000, (2, 5)), "use_cache": False}


@pytest.mark.filterwarnings("error::fusewright.FusewrightWarning")
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("google-bert/bert-base-uncased", text),
        ("google/vit-base-patch16-224", image),
        ("microsoft/resnet-50", image),
        ("google-t5/t5-small", lambda: text() | answer()),
        ("openai/whisper-tiny", lambda: {"input_features": torch.randn(2, 80, 3000)} | answer()),
    ],
)
def test_outputs(name, inputs, fallbacks):
    model, arguments = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval(), inputs()
    with torch.no_grad():
        expected = model(**arguments)
        got = torch.compile(model, backend="fusewright")(**arguments)
    assert got.keys() == expected.keys()
    for key, want in expected.items():
        assert (got[key] - want).norm() <= 1e-4 * want.norm(), key
    assert not fallbacks
