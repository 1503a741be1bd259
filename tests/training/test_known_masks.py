"""With gradients, attention loses a mask that provably hides nothing or just the future, and keeps any other."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusewright.frontend import known_masks, training
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("checked")


@pytest.fixture
def calls(monkeypatch):
    """For each attention that autograd gets: whether it has a mask, is causal, and has grouped heads."""
    found = []

    def watched(module):
        known_masks.drop_known_masks(module)
        for owner in module.modules():
            for node in owner.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
                has_mask = len(node.args) > 3 or node.kwargs.get("attn_mask") is not None
                found.append((has_mask, *(node.kwargs.get(name, False) for name in ("is_causal", "enable_gqa"))))

    monkeypatch.setattr(training, "drop_known_masks", watched)
    return found


def causal(at):
    return at[:, None] >= at


def changed_in_place(at):
    mask = causal(at)
    mask[1] = True
    return mask


def changed_through_data(at):
    mask = causal(at)
    mask.data[:, 1].fill_(True)
    return mask


KEPT, GONE, CAUSAL = (True, False, False), (False, False, True), (False, True, True)
MASKS = {
    "causal": (causal, CAUSAL),
    "additive": (lambda at: torch.where(causal(at), 0.0, -torch.inf), CAUSAL),
    "all_true": (lambda at: (at >= 0)[:, None].expand(-1, len(at)), GONE),
    "window": (lambda at: causal(at) & (at[:, None] - at < 3), KEPT),
    "one_row": (lambda at: at[:1, None] >= at, KEPT),
    "changed_in_place": (changed_in_place, KEPT),
    "changed_through_data": (changed_through_data, KEPT),
}


def repeated(x):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, 2, length, size).reshape(batch, 2 * heads, length, size)


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask, scale=0.3)


def assert_trains_like_eager(function, dynamic=False):
    compiled = torch.compile(function, backend="fusewright", fullgraph=True, dynamic=dynamic)
    for length in (7, 10)[: 1 + dynamic]:
        args = [torch.randn(3, heads, length, 8, requires_grad=True) for heads in (4, 2, 2)]

        def observed(function, args=args):
            y = function(*args)
            return [x.contiguous() for x in (y, *torch.autograd.grad(y.square().sum(), args))]

        assert_same(observed(compiled), observed(function), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MASKS)
def test_masks(name, calls):
    make, wanted = MASKS[name]
    assert_trains_like_eager(lambda q, k, v: attend(q, k, v, make(torch.arange(q.shape[2]))))
    assert calls == [wanted]


def test_in_a_checkpoint_at_any_length(calls):
    def function(q, k, v):
        return checkpoint(attend, q, k, v, causal(torch.arange(q.shape[2])), use_reentrant=False)

    assert_trains_like_eager(function, dynamic=True)
    assert [call[:2] for call in calls] == [CAUSAL[:2]]


def test_a_mask_from_outside_stays(calls):
    mask = torch.ones(7, 7, dtype=torch.bool)
    assert_trains_like_eager(lambda q, k, v: attend(q, k, v, mask))
    assert calls == [KEPT]


def test_keys_that_change_after_they_were_repeated_stay_repeated(calls):
    def function(q, k, v):
        keys = repeated(own := k.clone())
        own.mul_(2)
        return F.scaled_dot_product_attention(q + own.mean(), keys, repeated(v), causal(torch.arange(7)))

    assert_trains_like_eager(function)
    assert calls == [(False, True, False)]


def test_the_mask_that_transformers_makes_for_tracing_goes(calls):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=50))
    tokens = torch.randint(50, (2, 9))

    def gradients(forward):
        return torch.autograd.grad(forward(tokens, labels=tokens, use_cache=False).loss, [*model.parameters()])

    torch.testing.assert_close(gradients(torch.compile(model, backend="fusewright")), gradients(model))
    assert calls == [CAUSAL]
