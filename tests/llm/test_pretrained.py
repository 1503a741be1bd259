"""Real models and real text, in the ways that the README and the examples show."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

import fusewright
from examples import serve
from tests.llm.models import assert_generates_alike, assert_ran_compiled

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"


@cache
def load(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, fusewright.jit(model, strict=True), transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("name", [serve.MODEL, GPT2])
def test_the_same_tokens_from_the_same_seed(name):
    model, jitted, tokenizer = load(name)
    prompt = tokenizer("The quickest way to learn a language is", return_tensors="pt")
    assert_generates_alike(model, jitted, **prompt, max_new_tokens=16)
    sampled = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "max_new_tokens": 40}
    ids, _ = assert_generates_alike(model, jitted, **prompt, **sampled, stop_strings=[".", ","], tokenizer=tokenizer)
    assert re.search("[.,]", tokenizer.decode(ids[0, -1]))
    assert not {"aten.sort", "aten.topk"} & {each.name for each in fusewright.last_run(jitted).fallbacks}


def test_a_pipeline():
    model, jitted, tokenizer = load(GPT2)
    texts = []
    for each in (model, jitted):
        generate = transformers.pipeline("text-generation", each, tokenizer=tokenizer, device="cpu")
        torch.manual_seed(0)
        texts.append(generate("Once upon a time", max_new_tokens=12))
    assert texts[0] == texts[1]
    assert_ran_compiled(jitted)


def test_the_serving_example():
    model, jitted, tokenizer = load(serve.MODEL)
    answers = serve.answer(jitted, tokenizer, serve.QUESTIONS[:2], 10)
    assert_ran_compiled(jitted)
    assert "Paris" in answers[0]
    for question, text in zip(serve.QUESTIONS, answers, strict=False):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        alone = model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
        assert text == tokenizer.decode(alone, skip_special_tokens=True)


def test_the_first_example_of_the_readme(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    exec(re.search(r"```py\n(.*?)```", readme, re.DOTALL)[1], scope := {})
    assert_ran_compiled(scope["model"])
    assert len(capsys.readouterr().out.split()) > 5
