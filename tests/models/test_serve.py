"""examples/serve.py, against each request run alone by `transformers`."""

import pytest
import torch
import transformers

import fusewright
from examples import serve


def assert_serves_as_transformers_does(model, requests, end_token):
    before = fusewright.stats().fallback_calls
    assert len(list(serve.serve(model, requests, end_token))) == len(requests)
    assert fusewright.stats().fallback_calls > before  # only a compiled step counts its calls
    for request in requests:
        prompt = torch.tensor([request.prompt], device=model.device)
        expected = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=request.max_new_tokens,
            eos_token_id=end_token,
            prefix_allowed_tokens_fn=request.allowed and (lambda row, ids, allowed=request.allowed: allowed),
        )
        assert request.answer == expected[0, prompt.shape[1] :].tolist()


def test_pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained(serve.MODEL, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(serve.MODEL)
    assert_serves_as_transformers_does(model, serve.make_requests(tokenizer, 12), tokenizer.eos_token_id)


def test_random_weights(device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=100, initializer_range=0.3)
    requests = [serve.Request(torch.randint(3, 100, (length,)).tolist(), 9) for length in (70, 1, 17, 33, 5, 64, 2)]
    requests[2].allowed = [31, 63, 64, 99]
    assert_serves_as_transformers_does(transformers.LlamaForCausalLM(config).to(device).eval(), requests, 2)


def test_a_request_that_cannot_fit():
    with pytest.raises(ValueError, match="at most"):
        next(serve.serve(None, [serve.Request([1] * 250, 10)], 2))
