"""The file: old ones open, damaged or foreign ones are refused with the cause, and the commands."""

import hashlib
import json
import os
import platform
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import fusewright
from fusewright import FusewrightError
from fusewright.aot import archive, encoding, weights
from fusewright.aot.decoding import op_named
from fusewright.report.cli import main
from tests.aot.models import Memo, shift


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    class Model(Memo):
        def forward(self, x):
            return shift(super().forward(x), 1.0, [0], "a")

    path = tmp_path_factory.mktemp("saved") / "good.fw"
    fusewright.export(Model(), (torch.randn(1, 16),), path)
    return path


def rewritten(source, target, change, resign=True, **options):
    with zipfile.ZipFile(source) as file:
        members = {name: file.read(name) for name in file.namelist()}
    program, manifest = (json.loads(members.pop(f"{name}.json")) for name in ("program", "manifest"))
    change(members, program, manifest)
    members["program.json"] = json.dumps(program, separators=(",", ":")).encode()
    if resign:
        manifest["sha256"] = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    with zipfile.ZipFile(target, "w", **options) as file:
        for name, data in (*members.items(), ("manifest.json", json.dumps(manifest))):
            file.writestr(name, data)
    return target


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the file holds x86-64 code")
@pytest.mark.parametrize("number", range(1, archive.FORMAT + 1))
def test_a_file_of_each_format_runs_in_a_new_process_with_no_compiler(number):
    """The files are never made again. Their model is `count += 1; sort(relu(x * weight + count))`, for 1 to 8 rows."""
    code = """if True:
        import sys, torch, fusewright
        loaded = fusewright.load(sys.argv[1])
        for count, rows in enumerate((3, 1, 8), 1):
            x = torch.randn(rows, 4) * 3
            assert torch.equal(loaded(x), (x * torch.arange(4.0) + count).relu().sort().values)
        stats = fusewright.stats()
        assert stats.kernel_launches and stats.fallback_calls == 3 and not stats.kernels_compiled + stats.disk_hits
        assert not {"torch._dynamo", "sympy", "cuda.bindings.nvrtc"} & sys.modules.keys()
    """
    command = [sys.executable, "-c", code, Path(__file__).with_name(f"format{number}.fw")]
    subprocess.run(command, env=os.environ | {"PATH": "", "CXX": "absent"}, check=True)


def call(program):
    return next(step for stage in program["programs"][0]["stages"] for step in stage["steps"] if "op" in step)


CHANGES = {
    "has format 99, and this version": lambda m, p, manifest: manifest.update(format=99),
    "instruction sets avx9000, which": lambda m, p, _: p["devices"][0]["target"]["features"].append("avx9000"),
    "for the architecture sparc": lambda m, p, _: p["devices"][0]["target"].update(architecture="sparc"),
    "op absent::shift, which is not registered": lambda m, p, _: call(p).update(op="absent.shift.default"),
    "but the op that is registered is": lambda m, p, _: call(p).update(schema="aot_tests::shift(Tensor x) -> Tensor"),
    "declared with 70368744177664 bytes": lambda m, p, _: p["state"][0].update(sizes=[1 << 40, 16], strides=[16, 1]),
    "not valid safetensors": lambda m, p, _: m.update({"weights/0.safetensors": struct.pack("<Q", 1 << 60) + b"{}"}),
    "does not follow the .fw format": lambda m, p, _: p["programs"][0]["memories"][0].update(sizes=["print(1)"]),
    "is not an integer": lambda m, p, _: call(p).update(writes=["0; print(1)"]),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_file_that_cannot_run_here_names_the_cause(good, tmp_path, message):
    with pytest.raises(FusewrightError, match=message):
        fusewright.load(rewritten(good, tmp_path / "bad.fw", CHANGES[message]))


def stages(program):
    return program["programs"][0]["stages"]


def output(program):
    return program["programs"][0]["outputs"][0]["tensor"]


def memory(program, number):
    return program["programs"][0]["memories"][number]


OUT_OF_BOUNDS = {
    "far output": (lambda p: output(p).update(offset=1 << 40), "output 0 reaches from byte 4398046511104"),
    "output before its memory": (lambda p: output(p).update(offset=-1), "output 0 reaches from byte -4"),
    "long output": (lambda p: output(p).update(sizes=["rows", 17]), "output 0 reaches"),
    "output that grows": (lambda p: output(p).update(strides=[1 << 30, 1]), "output 0 reaches"),
    "operand": (lambda p: call(p)["args"][0]["tensor"].update(offset=1), "an operand in memory"),
    "long input": (lambda p: memory(p, p["programs"][0]["inputs"][0]).update(sizes=[99, 16]), "of a memory that has"),
    "wide weight": (lambda p: memory(p, p["programs"][0]["state"][0][1]).update(dtype="float64"), "reaches"),
    "negative size": (lambda p: memory(p, -1).update(sizes=[-1, 16]), "negative size"),
    "place in the arena": (lambda p: stages(p)[0]["offsets"][0].__setitem__(1, 1 << 40), "in its arena, reaches"),
    "small arena": (lambda p: stages(p)[0]["arenas"][0].__setitem__(1, 16), "in its arena, reaches"),
    "pointer": (lambda p: p["kernels"][0][0]["launches"][0]["pointers"].append(99), "a memory that its step lacks"),
}


@pytest.fixture(scope="module")
def symbolic(tmp_path_factory):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return shift((x * self.bias).softmax(-1).sum(0) + x, 1.0, [0], "a") + 1

    path, shapes = tmp_path_factory.mktemp("saved") / "symbolic.fw", ({0: torch.export.Dim("rows", min=1, max=8)},)
    fusewright.export(Model(16, 16), (torch.randn(3, 16),), path, dynamic_shapes=shapes)
    return path


@pytest.mark.parametrize("kind", OUT_OF_BOUNDS)
def test_offsets_and_extents_are_checked_at_load(symbolic, tmp_path, kind):
    def change(members, program, manifest):
        program["sizes"]["rows"] = ["add", next(iter(program["symbols"])), 0]
        OUT_OF_BOUNDS[kind][0](program)

    with pytest.raises(FusewrightError, match=f"damaged or has been altered: .*{OUT_OF_BOUNDS[kind][1]}"):
        fusewright.load(rewritten(symbolic, tmp_path / "bad.fw", change))


def test_an_offset_is_checked_where_sizes_depend_on_data(tmp_path):
    fusewright.export(lambda x: x[x > 0] + 1, (x := torch.randn(9),), tmp_path / "good.fw")
    assert torch.equal(fusewright.load(tmp_path / "good.fw")(x), x[x > 0] + 1)
    bad = rewritten(tmp_path / "good.fw", tmp_path / "bad.fw", lambda m, p, _: output(p).update(offset=1 << 40))
    with pytest.raises(FusewrightError, match="output 0 reaches"):
        fusewright.load(bad)


def test_buffers_of_every_dtype_come_back(tmp_path):
    dtypes = {x for x in vars(torch).values() if isinstance(x, torch.dtype) and not str(x).startswith("torch.q")}
    model = torch.nn.Module()
    for dtype in dtypes:
        model.register_buffer(f"of_{str(dtype)[6:]}", torch.randint(2, (3, 32), dtype=torch.uint8).view(dtype)[::2])
    model.forward = lambda x: sum(x + buffer.view(torch.uint8) for buffer in model.buffers())
    fusewright.export(model, (x := torch.randn(32),), tmp_path / "model.fw")
    loaded = fusewright.load(tmp_path / "model.fw")
    torch.testing.assert_close(loaded(x), model(x))
    assert {name: x.dtype for name, x in loaded.state.items()} == {n: x.dtype for n, x in model.named_buffers()}


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "name_of", lambda dtype: "float3")
    with pytest.raises(FusewrightError, match="cannot be exported, because its file could not be loaded.*float3"):
        fusewright.export(lambda x: x + 1, (torch.randn(4),), tmp_path / "model.fw")
    assert not list(tmp_path.iterdir())


def test_an_op_may_gain_parameters_with_defaults():
    library = torch.library.Library("aot_growing", "DEF")
    library.define("pad(Tensor(a!) x, int n, float? fill=None, *, bool edge=False) -> ()")
    for saved in "Tensor(a!) x, int n", "Tensor(a!) x, int n, float? fill=None":
        assert op_named("aot_growing.pad.default", f"aot_growing::pad({saved}) -> ()")
    for saved in "Tensor(a!) x", "Tensor x, int n", "Tensor(a!) x, int n, float? fill=1.":
        with pytest.raises(FusewrightError, match="but the op that is registered is"):
            op_named("aot_growing.pad.default", f"aot_growing::pad({saved}) -> ()")


def test_another_gpu_architecture_is_named(gpu, tmp_path):
    fusewright.export(lambda x: x + 1, (torch.randn(4, device=gpu),), tmp_path / "good.fw")
    older = {"architecture": "sm_75"}
    path = rewritten(tmp_path / "good.fw", tmp_path / "bad.fw", lambda m, p, _: p["devices"][0].update(target=older))
    with pytest.raises(FusewrightError, match=r"architecture sm_75, and \S+ here has sm_"):
        fusewright.load(path)


def test_damage_is_found(good, tmp_path):
    data, bad = good.read_bytes(), tmp_path / "bad.fw"
    directory = data.index(b"PK\x01\x02")
    for damaged, message in [
        (data[: len(data) // 2], "is truncated"),
        (b"", "is truncated"),
        (data[:900] + bytes([data[900] ^ 1]) + data[901:], "'weights/0.safetensors' cannot be read"),
        (data[: directory + 20] + struct.pack("<2I", 1 << 31, 1 << 31) + data[directory + 28 :], "declares 2147483648"),
    ]:
        bad.write_bytes(damaged)
        with pytest.raises(FusewrightError, match=message):
            fusewright.load(bad)
    for change, message in [
        (lambda m, p, _: m.update({"weights/0.safetensors": b"other"}), "SHA-256 of 'weights/0.safetensors'"),
        (lambda m, p, _: p.update(producer="me"), "SHA-256 of 'program.json'"),
        (lambda m, p, _: m.pop("binaries/0"), "'binaries/0' has been removed"),
    ]:
        with pytest.raises(FusewrightError, match=message):
            fusewright.load(rewritten(good, bad, change, resign=False))
    with pytest.raises(FusewrightError, match="is compressed"):
        fusewright.load(rewritten(good, bad, lambda *_: None, compression=zipfile.ZIP_DEFLATED))


def test_no_name_in_the_archive_becomes_a_path(good, tmp_path, monkeypatch):
    def rename(members, program, manifest):
        program["binaries"][0]["member"] = "../escaped"
        members["../escaped"] = members.pop("binaries/0")

    (folder := tmp_path / "inner").mkdir()
    monkeypatch.chdir(folder)
    assert fusewright.load(rewritten(good, folder / "odd.fw", rename))(torch.randn(1, 16)).shape == (16,)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inner", "odd.fw"]


def test_a_failed_export_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    (path := tmp_path / "model.fw").write_bytes(b"old")
    monkeypatch.setattr(weights, "members", full_disk)
    with pytest.raises(OSError, match="no space left"):
        fusewright.export(Memo(), (torch.randn(1, 16),), path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_the_commands(tmp_path, capsys):
    model, source = Memo(), tmp_path / "my model.pt2"
    torch.export.save(torch.export.export(model, (torch.randn(1, 16),)), source)
    assert main(["export", str(source)]) == 0
    torch.testing.assert_close(fusewright.load(source.with_suffix(".fw"))(x := torch.randn(1, 16)), model(x))
    printed = capsys.readouterr().out
    assert "input x: float32[1, 16] on cpu" in printed and "cache: float32[8, 16] on cpu, written" in printed
    assert main(["inspect", str(source.with_suffix(".fw"))]) == 0 and capsys.readouterr().out == printed
    for arguments, message in [
        (["inspect", source], "must first be compiled"),
        (["export", source, "-o", source], "is the model itself"),
        (["export", __file__, "-o", tmp_path / "x.fw"], "not a file from torch.export.save"),
        (["export", source, "--import", "absent_module"], "absent_module"),
    ]:
        assert main([*map(str, arguments)]) == 1 and message in capsys.readouterr().err
