"""What a plug-in can say about a device, and how one is found."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusewright import FusewrightError, LayoutError, devices
from fusewright.devices import Code, Plugin, Refusal
from tests.support import assert_matches_eager, compiled_trace

CPU = torch.device("cpu")


def plugin(**fields):
    return devices.use(type("Made", (Plugin,), fields), "cpu")


def install(folder, package, **entry_points):
    (metadata := folder / f"{package}-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = [f"{name} = {value}" for name, value in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[fusewright.devices]", *lines]))


def reasons(function, *args):
    stages = compiled_trace(function, *args)[0].program.stages
    return [step.fallback.reason for stage in stages for step in stage.steps if hasattr(step, "fallback")]


class Negating(Plugin):
    """Its only kernel negates contiguous floats."""

    primitives, dtypes, alignment = ["neg"], [torch.float32], 64

    def __init__(self, device):
        super().__init__(device)
        self.schedulers, self.told_aligned = [self.negation], []

    def negation(self, kernel, sizes):
        if [op.kind for op in kernel.ops] != ["load", "neg", "store"] or len(kernel.outer) > 1:
            return Refusal("it is no plain negation")
        return Code("negate", str(kernel.buffers[0].aligned), kernel.outer)

    def load(self, binary, name):
        def negate(addresses, values, grid):
            self.told_aligned.append(binary == b"True")
            source, target = ((ctypes.c_float * values[0]).from_address(address) for address in addresses)
            target[:] = [-x for x in source]

        return negate


@torch.library.custom_op("plugins::shifted", mutates_args=())
def shifted(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x[:4], x])[4:]  # 16 bytes past a new tensor's address


shifted.register_fake(torch.empty_like)


def test_with_no_code_generator_all_ops_are_fallbacks():
    with devices.use(Plugin, "cpu"):
        assert_matches_eager(lambda x: (x.sin() + 1).t().add_(x.sum()), torch.randn(3, 3), kernels=0, fallbacks=4)
        assert devices.plugin_for(CPU).dispatches_fallbacks
    assert not devices.plugin_for(CPU).dispatches_fallbacks


def test_what_its_schedulers_do_not_generate_is_left_to_pytorch():
    def function(x):
        return -x.exp(), -x.double()

    with devices.use(Negating, "cpu"):
        assert_matches_eager(function, torch.randn(9), kernels=1, fallbacks=3, schedulers=["negation"])
        lacking = [reason.removeprefix("its device does not generate ") for reason in reasons(function, torch.ones(9))]
        assert lacking == ["exp", "torch.float64", "torch.float64"]
        with pytest.raises(FusewrightError, match=r"Negating failed: .*test_plugins.py:\d+.*it is no plain negation"):
            assert_matches_eager(lambda x: -(-x).neg(), torch.randn(9))


def test_borrowed_schedulers_take_what_its_own_do_not():
    class Mixed(Negating):
        borrows = "cpu"

    with devices.use(Mixed, "cpu"):
        x, y = torch.randn(9), torch.randn(40, 50)
        assert_matches_eager(lambda x, y: (-x, y.softmax(-1)), x, y, schedulers=["negation", "row"])


def test_ops_that_it_always_leaves_to_pytorch():
    with plugin(borrows="cpu", fallback_ops=[torch.ops.aten.sin, "aten::mul"]):
        assert_matches_eager(lambda x: x.sin().mul_(2) + 1, torch.randn(9), kernels=1, fallbacks=2)
        assert reasons(torch.sin, torch.randn(9)) == ["its device always leaves it to PyTorch"]


def test_its_heuristics():
    with plugin(borrows="cpu", splits=lambda *_: 4, generates_product=lambda self, batch, m, n, k, dtype: n != 40):
        assert_matches_eager(torch.sum, torch.randn(512), kernels=2)
        assert_matches_eager(torch.mm, torch.randn(1, 8), torch.randn(8, 40), kernels=0, fallbacks=1)


def test_its_alignment_holds_for_inputs_and_for_results_of_fallbacks():
    with devices.use(Negating, "cpu"):
        x = torch.randn(40)
        compiled, _ = compiled_trace(torch.neg, x[:16])
        for start in (0, 4, 16):
            torch.testing.assert_close(compiled.run(x[start : start + 16])[0], -x[start : start + 16])
        assert devices.plugin_for(CPU).told_aligned == [True, False, True]
        custom = torch.compile(lambda x: -shifted(x), backend="fusewright")
        with pytest.raises(LayoutError, match="offset of 16 bytes, but its fake kernel promised 64-byte alignment"):
            custom(x)


def test_its_exemptions_from_layout_checks():
    class Lenient(Negating):
        skip_layout_checks = [shifted]

    with devices.use(Lenient, "cpu"):
        x = torch.randn(40)
        torch.testing.assert_close(torch.compile(lambda x: -shifted(x), backend="fusewright")(x), -x)
        assert devices.plugin_for(CPU).told_aligned == [True]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"alignment": 48}, "alignment must be a power of two from 1 to 256, not 48"),
        ({"alignment": 8, "borrows": "cpu"}, "from 16 to 256"),
        ({"borrows": "rocm"}, "borrows must be"),
        ({"fallback_ops": "aten::sin"}, "fallback_ops must be a list"),
        ({"fallback_ops": ["sin"]}, "'sin' does not name an op"),
        ({"schedulers": [lambda kernel, sizes: None]}, "must return a Code or a Refusal"),
        ({"schedulers": [lambda kernel, sizes: Code("copy", "")]}, "must define load"),
    ],
)
def test_a_broken_plugin_is_named(fields, message):
    with plugin(**fields), pytest.raises(FusewrightError, match=f"plug-in .*Made failed: .*{message}"):
        assert_matches_eager(torch.clone, torch.randn(9))


def test_entry_points(tmp_path, monkeypatch):
    (tmp_path / "good_plugin.py").write_text("import fusewright.devices as d\nclass P(d.Plugin): alignment = 32")
    install(tmp_path, "acme", cpu="good_plugin:P", xla="no_such_module:P", ipu="math:sqrt", hpu="good_plugin:P")
    install(tmp_path, "rival", hpu="good_plugin:P")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(devices, "_plugins", {})
    assert devices.plugin_for(CPU).alignment == 16 and "good_plugin" not in sys.modules
    with devices.use("CPU", "cpu"):
        assert devices.plugin_for(CPU).alignment == 32
    for kind, message in {
        "xla": r"xla = no_such_module:P \(of acme\) failed: ModuleNotFoundError",
        "ipu": r"ipu = math:sqrt \(of acme\) failed: TypeError",
        "hpu": r"Several device plug-ins have one name: .*\(of (acme|rival)\) and .*\(of (acme|rival)\)",
    }.items():
        with pytest.raises(FusewrightError, match=message):
            devices.plugin_for(torch.device(kind))
    with pytest.raises(ValueError, match="No device plug-in 'npu' is installed. The installed ones are: cpu, hpu"):
        devices.use("npu", "cpu")


def test_a_privateuse1_device(tmp_path):
    install(tmp_path, "toy", toy="__main__:Toy")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    script = Path(__file__).with_name("private_device.py")
    subprocess.run([sys.executable, "-P", script], check=True, env=os.environ | {"PYTHONPATH": paths})
