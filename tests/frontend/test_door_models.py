"""Small `transformers` models with symbolic sizes, at the `torch.compile` door."""

import pytest
import torch

from fusewright.errors import FusewrightWarning
from tests.fuzz.checking_device import CheckingDevice
from tests.support import assert_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings(f"error::{FusewrightWarning.__module__}.FusewrightWarning")
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 50}
SHAPES = ((3, 7), (2, 12), (5, 3))


@pytest.fixture(autouse=True)
def checked(fresh_dynamo):
    with CheckingDevice().installed(), torch.no_grad():
        yield


def padded_batch(batch, length):
    return torch.randint(50, (batch, length)), (torch.arange(length) < torch.randint(1, length, (batch, 1))).long()


def compile_dynamic(model):
    return torch.compile(model.eval(), backend="fusewright", dynamic=True, fullgraph=True)


def test_bert_with_a_mask():
    compiled = compile_dynamic(model := transformers.BertModel(transformers.BertConfig(**SMALL)))
    for shape in SHAPES:
        args = padded_batch(*shape)
        assert_same(compiled(*args).to_tuple(), model(*args).to_tuple())


def test_llama_with_a_growing_cache():
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=2)
    compiled = compile_dynamic(model := transformers.LlamaForCausalLM(config))
    ours, theirs = transformers.DynamicCache(config=config), transformers.DynamicCache(config=config)
    for length in (5, 1, 1, 1):
        ids = torch.randint(50, (3, length))
        assert_same(compiled(ids, past_key_values=ours).logits, model(ids, past_key_values=theirs).logits)
    assert_same(ours.layers[0].keys, theirs.layers[0].keys)


def test_t5():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    compiled = compile_dynamic(model := transformers.T5Model(config))
    for batch, length in SHAPES:
        args = *padded_batch(batch, length), torch.randint(50, (batch, length + 2))
        assert_same(compiled(*args, use_cache=False)[0], model(*args, use_cache=False)[0])
