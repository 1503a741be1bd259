"""`generate` on the engine, against `transformers`' own."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import fusewright
from fusewright import devices
from fusewright.frontend.jit.function import JitFunction
from fusewright.llm import schedule
from tests.emulation import graphs
from tests.llm.models import VOCABULARY, assert_generates_alike, assert_ran_compiled, prompts, tiny

SAMPLED = {"do_sample": True, "max_new_tokens": 20}


class Collector:
    def __init__(self, fails_at=None, error=RuntimeError):
        self.events, self.fails_at, self.error = [], fails_at, error

    def put(self, tokens):
        if len(self.events) == self.fails_at:
            raise self.error("from the streamer")
        self.events.append((tokens.tolist(), tokens.dtype, tokens.device))

    def end(self):
        self.events.append("end")


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": 50},
        {"max_length": 33},
        {"max_new_tokens": 20, "cache_implementation": "static"},
        {"max_new_tokens": 20, "use_cache": False},
        {"max_new_tokens": 20, "repetition_penalty": 1.5},
        {"max_new_tokens": 20, "suppress_tokens": list(range(80)), "begin_suppress_tokens": list(range(80, 150))},
        {"max_new_tokens": 20, "eos_token_id": list(range(100)), "min_new_tokens": 7},
        {"max_new_tokens": 20, "eos_token_id": list(range(100)), "min_length": 36},
        SAMPLED,
        SAMPLED | {"temperature": 2.5, "top_k": 7},
        SAMPLED | {"temperature": 0.7, "top_p": 0.6},
        SAMPLED | {"top_p": 0.0},
        SAMPLED | {"top_k": 0},
        SAMPLED | {"top_k": 0, "top_p": 0.8},
        SAMPLED | {"top_k": 0, "min_p": 0.2},
        SAMPLED | {"top_k": 1000, "min_p": 0.05},
        SAMPLED | {"top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.3},
        SAMPLED | {"eos_token_id": list(range(20, 40))},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_arguments(llama, device, arguments):
    assert_generates_alike(*llama, **prompts(30, device=device), **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_new_tokens": 12, "repetition_penalty": 2.0, "suppress_tokens": [5]},
        SAMPLED | {"eos_token_id": list(range(20, 60)), "pad_token_id": 3},
        SAMPLED | {"eos_token_id": list(range(20, 60)), "pad_token_id": None},
    ],
)
def test_padded_batches(llama, device, arguments):
    assert_generates_alike(*llama, **prompts(70, 1, 33, device=device), **arguments)


@pytest.mark.slow
def test_a_long_prompt_whose_products_write_to_the_cache():
    model = tiny(hidden_size=512, head_dim=64, num_key_value_heads=4, initializer_range=0.05)
    jitted = fusewright.jit(model, strict=True)
    assert_generates_alike(model, jitted, **prompts(500), max_new_tokens=8)
    writers = [kernel for kernel in fusewright.last_run(jitted).kernels if "fusewright.attention_inplace" in kernel.ops]
    assert "row" not in {kernel.scheduler for kernel in writers if "mm" in kernel.ops}


def test_several_sequences_for_each_prompt(llama, device):
    assert_generates_alike(*llama, **prompts(9, 4, device=device), **SAMPLED, num_return_sequences=2)


def test_without_running_ahead(llama, device, set_pace):
    set_pace(steps_ahead=0)
    assert_generates_alike(*llama, **prompts(30, device=device), **SAMPLED, eos_token_id=list(range(20, 40)))


def test_a_streamer_hears_the_same(llama, device):
    heard = []
    for model in llama:
        torch.manual_seed(1)
        streamer = Collector()
        model.generate(**prompts(5, 9, 2, device=device), **SAMPLED, eos_token_id=list(range(40)), streamer=streamer)
        heard.append(streamer.events)
    assert heard[0] == heard[1]


def test_a_users_processors_and_criteria_run_between_steps(llama, device):
    calls = []

    def processor(ids, scores):
        calls.append(ids.tolist())
        return scores + torch.rand(VOCABULARY, device=device) + ids.sum(1, keepdim=True) % 3

    def criterion(ids, scores, **named):
        return ids[:, -1] % 5 == 0

    arguments = prompts(8, 3, 6, device=device) | SAMPLED | {"stopping_criteria": [criterion]}
    assert_generates_alike(*llama, **arguments, logits_processor=[processor], no_repeat_ngram_size=2)
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    assert_generates_alike(*llama, **arguments, eos_token_id=4)


def test_scores_logits_and_a_cache_that_can_be_passed_back(llama, device):
    model, jitted = llama
    inputs = prompts(70, 12, 5, device=device)
    wanted = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    actual, expected = assert_generates_alike(model, jitted, **inputs, **SAMPLED, **wanted, eos_token_id=[7, 8, 9, 10])
    assert actual.keys() == expected.keys()
    torch.testing.assert_close((actual.scores, actual.logits), (expected.scores, expected.logits), atol=1e-3, rtol=0)

    name = next(name for name in ("cache", "past_key_values") if name in actual)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, len(actual.scores)), value=1)
    continued = [
        model.generate(each.sequences, attention_mask=mask, max_new_tokens=5, **{name: each[name]})
        for each in (actual, expected)
    ]
    assert torch.equal(*continued)


def test_the_cache_grows(device, set_pace, monkeypatch):
    set_pace(least_cache=64)
    monkeypatch.setattr(schedule, "EXPECTED_NEW_TOKENS", 4)
    model = tiny("llama", device)
    assert_generates_alike(model, fusewright.jit(model), **prompts(30, device=device), max_new_tokens=60)


def test_a_request_that_cannot_fit(llama, device, monkeypatch):
    model, jitted = llama
    jitted.generate(**prompts(3, 3, 3, device=device), max_new_tokens=1)  # so that the next call needs another cache
    with monkeypatch.context() as patch:
        patch.setattr(schedule, "spare_bytes", lambda device: 0)
        with pytest.raises(fusewright.FusewrightError, match="do not fit in the cache"):
            jitted.generate(**prompts(5000, device=device), max_new_tokens=5)
    assert_generates_alike(model, jitted, **prompts(30, device=device), **SAMPLED)


@pytest.mark.parametrize("token", [VOCABULARY, -1])
def test_a_token_outside_the_vocabulary(llama, device, token):
    with pytest.raises(ValueError, match=f"token id {token} is outside"):
        llama[1].generate(torch.tensor([[4, token, 5]], device=device), max_new_tokens=3)
    assert_generates_alike(*llama, **prompts(30, device=device), **SAMPLED)


def test_logits_that_cannot_be_sampled(llama, device):
    with pytest.raises(RuntimeError, match="cannot be sampled"):
        llama[1].generate(**prompts(30, device=device), **SAMPLED, suppress_tokens=list(range(VOCABULARY)))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_the_call_after_an_interrupted_one(llama, device, error):
    with pytest.raises(error, match="from the streamer"):
        llama[1].generate(**prompts(20, device=device), **SAMPLED, streamer=Collector(4, error))
    assert_generates_alike(*llama, **prompts(30, device=device), **SAMPLED)


def test_threads(llama, device):
    model, jitted = llama
    requests = [prompts(length, device=device) | {"max_new_tokens": 40} for length in range(10, 16)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda request: jitted.generate(**request).tolist(), requests))
    assert results == [model.generate(**request).tolist() for request in requests]


def test_a_streamer_may_generate(llama, device):
    model, jitted = llama

    class Nested(Collector):
        def put(self, tokens):
            jitted.generate(**prompts(4, device=device), max_new_tokens=2)

    arguments = prompts(30, device=device) | {"max_new_tokens": 6}
    assert torch.equal(jitted.generate(**arguments, streamer=Nested()), model.generate(**arguments))


def test_inference_mode(llama, device):
    with torch.inference_mode():
        assert_generates_alike(*llama, **prompts(30, device=device), **SAMPLED)
    assert_generates_alike(*llama, **prompts(30, device=device), **SAMPLED)


def test_later_calls_compile_and_record_nothing(llama, device, caplog):
    jitted = llama[1]
    jitted.generate(**prompts(30, device=device), **SAMPLED)
    before = fusewright.stats()
    with caplog.at_level(logging.INFO, "fusewright"):
        jitted.generate(**prompts(17, device=device), **SAMPLED, top_k=20, top_p=0.5, temperature=0.3)
    assert caplog.messages == ["LlamaForCausalLM.generate ran on Fusewright's engine."]
    assert fusewright.stats().kernels_compiled == before.kernels_compiled
    assert fusewright.stats().kernel_launches > before.kernel_launches
    assert_ran_compiled(jitted)


def test_later_steps_replay_one_graph(replaying, monkeypatch):
    place, calls, call = replaying, [], JitFunction.__call__
    for name in ("__enter__", "__exit__"):  # the stand-in's dispatch mode would make jit run eagerly
        monkeypatch.setattr(graphs._Tape, name, lambda *args: None)
    if place == "cpu":  # without that mode it cannot record PyTorch's ops
        vars(devices.device_for(torch.device(place))).update(vars(graphs.ReplayingCpu(has_pool=False)))
    model = tiny("llama", place)
    jitted, arguments = fusewright.jit(model, strict=True), prompts(30, device=place) | SAMPLED
    assert_generates_alike(model, jitted, **arguments)
    monkeypatch.setattr(JitFunction, "__call__", lambda *args: calls.append(call(*args)))
    assert_generates_alike(model, jitted, **arguments, top_k=9)
    assert len(calls) <= 1  # the prompt, if it has calls of PyTorch's ops

    old = model.lm_head.weight.data
    model.lm_head.weight.data = -old
    assert_generates_alike(model, jitted, **arguments)


def test_reports(llama, device):
    jitted, arguments = llama[1], prompts(30, device=device) | {"max_new_tokens": 4}
    report = fusewright.explain(jitted.generate, **arguments)
    assert report.remark == "LlamaForCausalLM.generate ran on Fusewright's engine."
    assert {1, 3, 4} <= {kernel.launches for kernel in report.kernels}  # for the prompt, the later tokens, the choices
    for subject in (jitted, jitted.generate):
        latest = fusewright.last_run(subject)
        assert latest.remark == report.remark
        assert {kernel.name for kernel in latest.kernels} == {kernel.name for kernel in report.kernels}


@pytest.mark.slow
def test_a_profile(llama, device):
    report = fusewright.profile(llama[1].generate, **prompts(30, device=device), max_new_tokens=4)
    assert report.seconds > 0 and report.kernels and all(kernel.seconds > 0 for kernel in report.kernels)


@pytest.mark.filterwarnings("ignore::fusewright.FusewrightWarning")
@pytest.mark.slow
def test_what_goes_through_transformers_loop(device):
    model = tiny("llama", device)
    jitted, inputs = fusewright.jit(model), prompts(6, 4, device=device) | {"max_new_tokens": 3}
    assert_generates_alike(model, jitted, "beams", **inputs, num_beams=2)
    assert_generates_alike(model, jitted, "output_hidden_states", **inputs, output_hidden_states=True)
    assert_generates_alike(model, jitted, "mask", **inputs | {"attention_mask": inputs["attention_mask"].flip(1)})
    assert_generates_alike(model, jitted, "position_ids", **inputs, position_ids=2 * inputs["attention_mask"].cumsum(1))
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    assert_generates_alike(model, jitted, "inputs_embeds", inputs_embeds=embeddings, max_new_tokens=3)

    name = "cache" if hasattr(transformers.generation.GenerateDecoderOnlyOutput, "cache") else "past_key_values"
    cache = transformers.DynamicCache(config=model.config)
    assert torch.equal(jitted.generate(**inputs, **{name: cache}), model.generate(**inputs))
    assert cache.get_seq_length() == 8

    shapes = []
    with model.model.layers[0].register_forward_hook(lambda module, args, output: shapes.append(args[0].shape)):
        assert_generates_alike(model, jitted, "hooks", **inputs)
    assert shapes[:3] == shapes[3:]
