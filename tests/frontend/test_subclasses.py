"""torchao's quantised weights at both doors."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torchao import quantization

import fusewright
from fusewright import FusewrightWarning
from tests.frontend.door import steps_of

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.filterwarnings("ignore:.*Deprecation")]
CONFIGS = {
    "int8 weights": lambda: quantization.Int8WeightOnlyConfig(version=2),
    "int4 weights": lambda: quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "float8 weights": quantization.Float8WeightOnlyConfig,
    "int8 activations": lambda: quantization.Int8DynamicActivationInt8WeightConfig(version=2),
}
DOORS = {"compile": torch.compile(backend="fusewright", fullgraph=True), "jit": fusewright.jit(strict=True)}


def quantised(config, device="cpu"):
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU()).to(device).eval()
    quantization.quantize_(model, CONFIGS[config]())
    assert type(model[0].weight) not in (torch.Tensor, nn.Parameter)
    return model


def assert_compiles(compiled, model, device="cpu"):
    for _ in range(3):
        x = torch.randn(24, 64, device=device)
        got, kernels, _ = steps_of(compiled, x)
        torch.testing.assert_close(got, model(x), rtol=1e-4, atol=1e-4)
    assert kernels


@torch.no_grad()
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("config", CONFIGS)
def test_quantised_weights_are_compiled(device, config, door):
    model = quantised(config, device)
    if (device, config, door) == ("cuda", "int8 activations", "jit"):
        # There torchao prints the activations to a string and then calls `out_dtype`, so no recording would hold.
        x = torch.randn(24, 64, device=device)
        with pytest.warns(FusewrightWarning, match="out_dtype"):
            torch.testing.assert_close(fusewright.jit(model)(x), model(x))
    else:
        assert_compiles(DOORS[door](model), model, device)


@torch.no_grad()
@pytest.mark.parametrize("config", [name for name in CONFIGS if name.endswith("weights")])
def test_weights_alone_are_unpacked_inside_the_product(config):
    model = quantised(config)
    report = fusewright.explain(model, torch.randn(2, 64))
    assert [kernel.scheduler for kernel in report.kernels] == ["quantized_product"] and not report.fallbacks


@torch.no_grad()
def test_jit_notices_every_change_to_a_quantised_weight():
    model = quantised("int8 weights")
    jitted = DOORS["jit"](model)
    assert_compiles(jitted, model)
    model[0].weight.scale.mul_(2)
    assert_compiles(jitted, model)
    old = model[0].weight.scale
    model[0].weight.scale = old * 3
    assert_compiles(jitted, model)
    data = weakref.ref(model[0].weight.qdata)
    model[0].weight = quantised("int4 weights")[0].weight
    gc.collect()
    assert data() is None
    assert_compiles(jitted, model)


def test_jit_runs_eagerly_for_a_subclass_that_is_an_argument_or_a_result():
    pair = TwoTensor(torch.randn(5), torch.randn(5))
    for function, x in ((lambda x: x * 2, pair), (lambda x: x * pair, torch.full((5,), 2.0))):
        jitted = fusewright.jit(function)
        with pytest.warns(FusewrightWarning, match="TwoTensor") as caught:
            for _ in range(4):
                pair.b.add_(1)
                torch.testing.assert_close(jitted(x).b, pair.b * 2)
        assert len(caught) == 1
