"""What the forward pass saves, what the backward pass recomputes, and when it lets go."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewright
from fusewright import compat
from fusewright.frontend import decompositions, training
from fusewright.program import release
from tests.frontend.door import assert_door_matches_eager

F = torch.nn.functional


def compiled(function):
    return torch.compile(function, backend="fusewright", fullgraph=True)


def saved_by(function, *args):
    """The result, and the tensors that it keeps for the backward pass, besides the arguments."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        result = function(*args)
    own = {x.untyped_storage().data_ptr() for x in args}
    return result, [x for x in saved if x.untyped_storage().data_ptr() not in own]


def leaf(*sizes, **settings):
    return torch.randn(sizes, **settings).requires_grad_()


@pytest.mark.usefixtures("checked")
def test_an_activation_is_recomputed():
    def gelu_by_hand(x, weight):
        y = x @ weight
        return (0.5 * y * (1 + torch.tanh(0.8 * (y + 0.04 * y**3)))).sum()

    args = leaf(6, 4), leaf(4, 8)
    assert [x.shape for x in saved_by(compiled(gelu_by_hand), *args)[1]] == [(6, 8)]
    assert_door_matches_eager(gelu_by_hand, args)


@pytest.mark.parametrize("padded", [False, True])
def test_a_cross_entropy_keeps_only_its_narrow_logits(gpu, programs, monkeypatch, padded):
    def loss(x, weight, labels):
        with torch.autocast(gpu, torch.bfloat16):
            return F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), labels)

    monkeypatch.setattr(decompositions, "PADDED_DEVICES", {gpu} if padded else set())
    x, weight = leaf(2, 64, 128, device=gpu), (torch.randn(131, 128, device=gpu) / 8).requires_grad_()
    labels = torch.randint(131, (128,), device=gpu).index_fill(0, torch.tensor([3], device=gpu), -100)
    got, want = compiled(loss)(x, weight, labels), loss(x, weight, labels)
    gradients = [torch.autograd.grad(each, (x, weight)) for each in (got, want)]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=2e-4)
    for program in programs:  # the logits in one pass, and their gradient in the other
        wide = [memory for memory in program.memories if memory.layout.sizes[-1:] in ((131,), (136,))]
        assert {(x.dtype, x.layout.sizes[-1]) for x in wide} == {(torch.bfloat16, 136 if padded else 131)}
    assert not any(kernel.inner for kernel in type(programs)(programs[1:]).kernels() if not kernel.find("matmul"))


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("bias", [(), (131,), (130, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_padding_changes_no_product(device, programs, monkeypatch, bias, transposed):
    def product(a, b, bias):
        return torch.addmm(bias, a.t() if transposed else a, b, beta=2).view(-1)

    monkeypatch.setattr(decompositions, "PADDED_DEVICES", {device})
    shapes = (129, 130) if transposed else (130, 129), (129, 131), bias
    args = [torch.randint(-1, 2, shape, device=device).half().requires_grad_() for shape in shapes]
    results = [function(*args) for function in (compiled(product), product)]
    weights = torch.randint_like(results[0], -1, 2)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, args, weights)) for y in results), rtol=0, atol=0)
    assert any(136 in memory.layout.sizes for memory in programs[0].memories)


LOSSES = {
    "weighted": lambda x, y: F.cross_entropy(x[:, :, 0], y[:, 0], x[0, :, 0].detach().exp(), ignore_index=2),
    "unreduced": lambda x, y: F.cross_entropy(x[:, :, 0], y[:, 0], reduction="none", ignore_index=2),
    "smoothed": lambda x, y: F.cross_entropy(x[:, :, 0], y[:, 0], reduction="sum", label_smoothing=0.1),
    "by_pixel": lambda x, y: F.cross_entropy(x, y, ignore_index=1),
    "unbatched": lambda x, y: F.nll_loss(x[0, :, 0], y[0, 0]),
    "picked": lambda x, y: x.log_softmax(1).gather(1, y[:, None]),
    "norms": lambda x, y: F.group_norm(x, 2, x[0, :, 0], x[1, :, 0]) + F.rms_norm(x, (3,), x[0, 0]),
    "activations": lambda x, y: F.elu(x) + F.hardswish(x) + F.relu6(x) + F.softplus(x) + F.mish(x) + F.logsigmoid(x),
}


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_layers(name, trains, programs):
    args = torch.randn(5, 20, 3, dtype=torch.float64, requires_grad=trains), torch.randint(4, (5, 3))
    assert_door_matches_eager(LOSSES[name], args)
    assert not programs.calls() or (name, trains) == ("unbatched", False)


@pytest.mark.parametrize("trains", [False, True])
def test_a_label_out_of_range_is_an_error(trains):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(F.cross_entropy)(torch.randn(2, 40, requires_grad=trains), torch.tensor([1, 40]))


@pytest.mark.usefixtures("checked")
def test_a_checkpoint_saves_nothing_and_repeats_its_dropout(device):
    def block(x, weight):
        return F.dropout(torch.tanh(x @ weight), 0.5) @ weight

    def model(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False).sum()

    args, gradients = (leaf(6, 8, device=device), leaf(8, 8, device=device)), []
    for function in (model, compiled(model)):
        torch.manual_seed(1)
        loss, saved = saved_by(function, *args)
        assert not any(x.is_floating_point() and x.numel() for x in saved)
        gradients.append(torch.autograd.grad(loss, args))
    torch.testing.assert_close(*gradients)


def test_a_large_dropout_mask_is_saved_as_bits(target, monkeypatch):
    def model(x):
        return torch.native_dropout(x, 0.5, True)[0]

    monkeypatch.setattr(decompositions, "MIN_PACKED_MASK", 1)
    y, saved = saved_by(compiled(model), x := leaf(5, 48, device=target))
    assert [mask.nbytes for mask in saved] == [5 * 48 // 8]
    torch.testing.assert_close(torch.autograd.grad(y, x, x.detach())[0], y, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_trains_under_replay(backend):
    def model(x, weight):
        for _ in range(3):
            x = F.scaled_dot_product_attention(*(x @ weight).chunk(3, -1), is_causal=True).tanh()
        return x.float().square().sum()

    program, captures = compiled(model), fusewright.stats().graph_captures
    args = [(torch.randn(shape, device="cuda") / 8).half().requires_grad_() for shape in ((2, 2, 64, 64), (64, 192))]
    exact = torch.autograd.grad(model(*(x.double() for x in args)), args)

    def errors(function):
        gradients = torch.autograd.grad(function(*args), args)
        return torch.stack([(x.float() - y.float()).norm() for x, y in zip(gradients, exact, strict=True)])

    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
        eagers = errors(model)
        for _ in range(8):
            assert (errors(program) <= 2 * eagers).all()
    assert fusewright.stats().graph_captures > captures


@pytest.mark.parametrize("kept", [False, True])
def test_saved_tensors_are_freed_as_the_backward_pass_goes(monkeypatch, kept):
    alive, storages = [], []

    @torch.library.custom_op(f"training::spy{int(kept)}", mutates_args=())
    def spy(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(storage() is not None for storage in storages))
        return x.clone()

    spy.register_fake(torch.empty_like)
    spy.register_autograd(lambda context, gradient: spy(gradient))

    def model(x, weight):
        for _ in range(3):
            x = spy(x).sin() @ weight
        return x.sum()

    monkeypatch.setattr(training, "MIN_RELEASED_BYTES", 1)
    monkeypatch.setattr(release, "MIN_FREED_BYTES", 1)
    args = leaf(70, 8, dtype=torch.float64), leaf(8, 8, dtype=torch.float64)
    loss, saved = saved_by(compiled(model), *args)
    storages += [weakref.ref(x.untyped_storage()) for x in saved]
    del saved, alive[:]
    gradients = torch.autograd.grad(loss, args, retain_graph=kept)
    assert alive[0] == alive[2] == len(storages) if kept else alive[0] > alive[1] > alive[2]
    torch.testing.assert_close(gradients, torch.autograd.grad(loss if kept else model(*args), args))


@pytest.mark.parametrize("holder", ["nobody", "the graph", "a hook", "the caller"])
def test_the_gradient_of_the_logits_takes_their_memory(holder, programs, monkeypatch):
    def model(x, weight, labels):
        logits = x @ weight
        return F.cross_entropy(logits, labels), logits if holder == "the caller" else None

    held, alone, is_alone = [], [], compat.owns_memory_alone
    monkeypatch.setattr(compat, "owns_memory_alone", lambda x: alone.append(is_alone(x)) or alone[-1])
    args, labels = (leaf(200, 8), leaf(8, 500)), torch.randint(500, (200,))
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x.detach()) or held[-1], lambda x: x)
    with hooks if holder == "a hook" else nullcontext():
        loss, logits = compiled(model)(*args, labels)
    want = torch.autograd.grad(model(*args, labels)[0], args)
    for _ in range(2 if holder == "the graph" else 1):
        torch.testing.assert_close(torch.autograd.grad(loss, args, retain_graph=holder == "the graph"), want)
    for kept in (x for x in (*held, logits) if x is not None and x.shape == (200, 500)):
        torch.testing.assert_close(kept, args[0] @ args[1])
    assert alone == {"nobody": [True], "the graph": [False, False], "a hook": [False], "the caller": []}[holder]
    large = [memory for memory in programs[-1].memories if memory.layout.numel == 200 * 500]
    assert len(large) == 1 + (holder == "the caller")


def test_the_gradient_of_a_rotation_is_one_kernel(programs):
    def rotate(x, cos, sin):
        return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin

    assert_door_matches_eager(rotate, (leaf(5, 16), torch.randn(16), torch.randn(16)))
    assert len(programs.kernels()) == 2
