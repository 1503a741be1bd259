"""Every template, and random programs, compile for each card but the H100 and fit its limits. Nothing is run."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fusewright.devices import cuda
from tests.devices import quantized
from tests.emulation.card import MODELS
from tests.emulation.offline import OfflineCard
from tests.fuzz.compare import SCALE, SEED
from tests.fuzz.generator import generate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
    pytest.mark.parametrize("capability", [x for x in MODELS if x != (9, 0)], ids="sm_{0[0]}{0[1]}".format),
]
BF16, F32 = torch.bfloat16, torch.float32


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def chosen_experts(x, experts):
    return torch.bmm(experts[x[:, 0].long()], x[:, :, None])


def written_out(q, k, v):
    return ((q @ k.mT).tanh() * 30).softmax(-1) @ v


def vector_products(x, *weights):
    return [(x @ weight + k).relu() for k, weight in enumerate(weights)]


# For each, the function, the dtype and the shapes of its arguments. Sizes are those that need the most shared memory.
SAMPLES = [
    (lambda x: x.sin() + 1, BF16, [(64, 100)]),
    (lambda *xs: [x.t().contiguous() * k for k, x in enumerate(xs, 2)], F32, [(20 + 4 * k, 2048) for k in range(6)]),
    (lambda x: x.softmax(-1), F32, [(8, 130_000)]),
    (lambda x: x.var(0), F32, [(512, 4096)]),
    (lambda x: x.cumsum(-1), F32, [(2, 200_000)]),
    (lambda x: x.cumsum(0), F32, [(300, 512)]),
    (lambda x, w: F.linear(F.rms_norm(x, [2048]), w), BF16, [(1, 2048), (512, 2048)]),
    (vector_products, BF16, [(1, 512), *[(512, 8192 + 64 * k) for k in range(12)]]),
    (F.linear, BF16, [(16, 1024), (4096, 1024)]),
    (F.linear, BF16, [(32, 1024), (4096, 1024)]),
    (F.linear, F32, [(8, 32768), (64, 32768)]),
    (chosen_experts, BF16, [(64, 256), (4, 256, 256)]),
    (attend, BF16, [(1, 4, 1, 256), (1, 1, 40_000, 256), (1, 1, 40_000, 256)]),
    (attend, BF16, [(1, 4, 4, 64), (1, 1, 1500, 64), (1, 1, 1500, 64)]),
    (attend, BF16, [(1, 8, 512, 128)] * 3),
    (attend, BF16, [(1, 8, 512, 256)] * 3),
    (attend, F32, [(1, 8, 512, 256)] * 3),
    (written_out, BF16, [(1, 2, 200, 64)] * 3),
]
QUANTIZED = [(quantized.int4, 1), (quantized.block_fp8, 16), (quantized.table, 64)]
# The templates that only Hopper has.
HOPPER = {"tiled.cuh"}


def test_every_template(capability):
    card, included = OfflineCard(capability), set()
    for fn, dtype, shapes in SAMPLES:
        for launch in card.compile(fn, *(torch.zeros(shape, dtype=dtype) for shape in shapes)):
            included.update(re.findall(r'#include "(.*)"', launch.source))
    for make, rows in QUANTIZED:
        unpack, tensors = make("cpu", BF16, 1024, 2048)
        x = torch.zeros(rows, 2048, dtype=BF16)
        (launch,) = card.compile(lambda x, *tensors, unpack=unpack: F.linear(x, unpack(*tensors)), x, *tensors)
        assert launch.scheduler.startswith("quantized")
        included.update(re.findall(r'#include "(.*)"', launch.source))
    families = [Path(cuda.__file__).with_name(name) for name in ("loops", "products")]
    templates = {x.name for folder in families for x in folder.glob("*.cuh") if "u32 block" in x.read_text()}
    assert not templates - included - HOPPER


def test_random_programs(capability):
    card, launches = OfflineCard(capability), []
    for number in range(int(6 * SCALE)):
        program = generate(f"{capability}{SEED}{number}")
        if program.expected(0, "cpu") is not None:
            launches += card.compile(program.function(), *program.arguments(0, "cpu"))
    assert launches
