"""What `jit` returns for a model that can generate, and how it follows changes to the model."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import peft
import pytest
import torch

import fusewright
from fusewright.llm.methods import engine_of
from tests.llm.models import assert_generates_alike, prompts, tiny

ARGUMENTS = prompts(30) | {"max_new_tokens": 10}


@pytest.mark.slow
def test_jit_does_not_import_transformers():
    code = "import sys, torch, fusewright; fusewright.jit(torch.nn.ReLU()); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_model_is_left_as_it_was():
    model = tiny()
    attributes, config = {name: dict(vars(each)) for name, each in model.named_modules()}, model.config.to_dict()
    jitted = fusewright.jit(model)
    assert_generates_alike(model, jitted, **ARGUMENTS)
    assert isinstance(jitted, type(model)) and type(jitted).__name__ == type(model).__name__
    assert model.config.to_dict() == config and model.config._attn_implementation != "fusewright"
    assert all(vars(each).keys() == attributes[name].keys() for name, each in model.named_modules())


def test_a_setting_of_generate_in_the_models_config_is_still_an_error():
    jitted = fusewright.jit(tiny())
    jitted.config.top_k = 3
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        jitted.generate(**ARGUMENTS)


def test_an_older_transformers_gets_only_a_jitted_forward(monkeypatch):
    model = tiny()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    jitted = fusewright.jit(model)
    assert engine_of(jitted) is None and hasattr(jitted, "is_compiled")


def test_copies_generate_on_an_engine_of_their_own():
    jitted = fusewright.jit(mode="default")(tiny())
    for other in (copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted)), fusewright.jit(jitted)):
        assert engine_of(other) not in (None, engine_of(jitted))


@pytest.mark.slow
def test_changed_weights_and_modules_take_effect():
    model = tiny()
    jitted = fusewright.jit(model, strict=True)
    results = [assert_generates_alike(model, jitted, **ARGUMENTS)[0]]
    for change in (
        lambda: model.lm_head.weight.data.neg_(),
        lambda: setattr(model.model.layers[0].self_attn, "v_proj", torch.nn.Linear(64, 32, bias=False)),
        lambda: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
    ):
        change()
        results.append(assert_generates_alike(model, jitted, **ARGUMENTS)[0])
        assert not torch.equal(*results[-2:])


def test_the_cache_is_freed_with_the_model():
    jitted = fusewright.jit(tiny())
    jitted.generate(**ARGUMENTS)
    ((_, workspace),) = engine_of(jitted)._idle
    tensors = [weakref.ref(workspace.pages[0][0]), weakref.ref(jitted.lm_head.weight)]
    del workspace, jitted
    gc.collect()
    assert [tensor() for tensor in tensors] == [None, None]


@pytest.mark.slow
def test_adapters():
    def lora():
        return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)

    model = peft.get_peft_model(tiny(), lora())
    model.add_adapter("other", lora())
    jitted = fusewright.jit(model.eval(), strict=True)
    first, _ = assert_generates_alike(model, jitted, **ARGUMENTS)
    ((_, workspace),) = engine_of(jitted)._idle
    jitted.generate(**ARGUMENTS)
    assert engine_of(jitted)._idle[0][1] is workspace  # a call itself changes nothing in the model
    jitted.set_adapter("other")
    second, _ = assert_generates_alike(model, jitted, **ARGUMENTS)
    with jitted.disable_adapter():
        plain, _ = assert_generates_alike(model, jitted, **ARGUMENTS)
    assert first.tolist() != second.tolist() != plain.tolist()
    (result,) = jitted.generate_batch(ARGUMENTS["input_ids"].tolist(), max_new_tokens=10).values()
    assert result.generated_tokens == second[0, 30:].tolist()


@pytest.mark.filterwarnings("ignore")
def test_a_learned_prompt_goes_through_transformers_loop():
    model = peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    assert_generates_alike(model, fusewright.jit(model), "transformers' loop", **prompts(5), max_new_tokens=3)
