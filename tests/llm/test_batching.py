"""`generate_batch`, against each request run alone by `transformers`' `generate`."""

import inspect

import pytest
import torch
import transformers

from fusewright.llm import schedule
from fusewright.llm.methods import engine_of
from tests.llm.models import VOCABULARY, assert_ran_compiled, prompts

BATCH = [prompts(length)["input_ids"][0].tolist() for length in (70, 1, 17, 33, 5, 64, 2, 130, 40)]


def limits(pages=None, **named):
    size = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    return transformers.ContinuousBatchingConfig(max_requests_per_batch=4, num_blocks=pages, **{size: 64}, **named)


def alone(model, prompt, config):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, config, attention_mask=torch.ones_like(ids))[0, len(prompt) :].tolist()


def assert_each_is_as_alone(model, jitted, config, limits, batch=BATCH):
    results = jitted.generate_batch(batch, config, limits)
    assert list(results) == [f"req_{number}" for number in range(len(batch))]
    for prompt, result in zip(batch, results.values(), strict=True):
        assert result.is_finished() and result.error is None and result.prompt_ids == prompt
        assert result.generated_tokens == alone(model, prompt, config)


def test_the_signature_is_that_of_transformers(llama):
    ours, theirs = (inspect.signature(model.generate_batch).parameters.values() for model in llama)
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]
    assert llama[1].generate_batch([]) == {}
    with pytest.raises(TypeError, match="a list of token ids, but one is 'Hello'"):
        llama[1].generate_batch(["Hello"])


@pytest.mark.parametrize("more", [{}, {"repetition_penalty": 1.4, "min_new_tokens": 3}])
def test_requests_join_and_leave(llama, more):
    config = transformers.GenerationConfig(max_new_tokens=25, eos_token_id=list(range(10, 20)), **more)
    assert_each_is_as_alone(*llama, config, limits())
    assert_ran_compiled(llama[1])


def test_steps_shrink_with_the_batch(llama, set_pace):
    set_pace(patience=2)
    config = transformers.GenerationConfig(max_new_tokens=10)
    assert_each_is_as_alone(*llama, config, limits(), BATCH[:5])
    ((_, workspace),) = engine_of(llama[1])._idle
    assert workspace._lanes[1, 1].routine.runs


def test_requests_wait_and_start_again_when_pages_run_out(llama, monkeypatch):
    from fusewright.llm.workspace import Workspace

    releases, release = [], Workspace.release
    monkeypatch.setattr(Workspace, "release", lambda *args: releases.append(release(*args)))
    config = transformers.GenerationConfig(max_new_tokens=110, repetition_penalty=1.2)
    assert_each_is_as_alone(*llama, config, limits(pages=4), BATCH[:5])
    assert len(releases) > 5


def test_a_bad_request_fails_alone(llama):
    model, jitted = llama
    config = transformers.GenerationConfig(max_new_tokens=8, repetition_penalty=1.2)
    batch = [[4, VOCABULARY], BATCH[0], [], [5] * 300, [6] * 253, BATCH[2]]
    results = list(jitted.generate_batch(batch, config, limits(pages=4)).values())
    for at, cause in [(0, "vocabulary"), (2, "at least one token"), (3, "do not fit"), (4, "do not fit")]:
        assert cause in results[at].error and results[at].status.name == "FAILED"
    for at in (1, 5):
        assert results[at].generated_tokens == alone(model, batch[at], config)


def test_a_share_of_the_memory_limits_the_cache(llama, monkeypatch):
    monkeypatch.setattr(schedule, "spare_bytes", lambda device: 8 * 64 * 512)  # eight pages
    (result,) = llama[1].generate_batch([[5] * 300], None, limits(max_memory_percent=0.5), max_new_tokens=1).values()
    assert "room for 256" in result.error


def test_sampling_timestamps_and_the_progress_bar(llama, capsys):
    model, jitted = llama
    config = transformers.GenerationConfig(max_new_tokens=1, do_sample=True, top_k=3, num_return_sequences=400)
    results = jitted.generate_batch(BATCH[4:5], config, limits(), record_timestamps=True, progress_bar=True)
    assert "400/400" in capsys.readouterr().err and list(results)[-2:] == ["req_0__child#398", "req_0"]
    assert all(len(result.timestamps) == 1 for result in results.values())
    logits, tokens = model(torch.tensor(BATCH[4:5], device=model.device)).logits[0, -1].topk(3)
    drawn = [result.generated_tokens[0] for result in results.values()]
    shares = [drawn.count(token) / 400 for token in tokens.tolist()]
    assert sum(shares) == pytest.approx(1) and shares == pytest.approx(logits.softmax(0).tolist(), abs=0.08)


def test_other_processors_run_one_request_at_a_time(llama):
    config = transformers.GenerationConfig(max_new_tokens=6, no_repeat_ngram_size=1)
    assert_each_is_as_alone(*llama, config, limits(return_logprobs=True), BATCH[1:3])
    assert "one request at a time" in engine_of(llama[1]).route
