"""The toolchain and the launcher. What needs the driver runs only where there is a GPU."""

import ctypes
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from fusewright import compat
from fusewright.devices.bound import BoundLaunch, BoundLaunches, Outline, Slot
from fusewright.devices.cuda.driver import launcher, nvrtc
from fusewright.devices.cuda.driver.card import Card
from fusewright.errors import ToolchainError
from fusewright.fusion.geometry import Grid, TensorMap
from tests.emulation.handwritten import kernel_source, load

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STEP = "fw::launch_dependents(); fw::wait_for_previous_kernel(); x[i] = x[i] * scale + shift;"


def test_importing_does_not_import_the_bindings():
    # PyTorch's CUDA builds import some of the bindings themselves.
    check = (
        "import sys, torch; before = set(sys.modules); import fusewright.devices.cuda.driver.card;"
        "assert not [name for name in set(sys.modules) - before if name.startswith('cuda.bindings')]"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_identity_covers_the_target_and_the_headers(monkeypatch):
    identities = [nvrtc.Compiler(capability).identity for capability in [(8, 0), (9, 0), (9, 0)]]
    monkeypatch.setattr(nvrtc, "read_headers", lambda: {"types.cuh": b""})
    assert identities[0] != identities[1] == identities[2] != nvrtc.Compiler((9, 0)).identity
    assert "sm_90a" in identities[1]


def test_errors_say_what_to_do(monkeypatch):
    with pytest.raises(ToolchainError, match="(?s)broken for sm_80.*undefined"):
        nvrtc.Compiler((8, 0)).compile("int f() { return missing; }", "broken")
    with pytest.raises(ToolchainError, match="sm_80 .* or later"):
        nvrtc.Compiler((7, 5))
    with pytest.raises(ToolchainError, match="newer CUDA"):
        nvrtc.Compiler((99, 0))

    def not_found(*args):
        raise RuntimeError("no such library")

    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", SimpleNamespace(cuInit=not_found))
    with pytest.raises(ToolchainError, match="Install a driver"):
        Card(0)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", SimpleNamespace(nvrtcVersion=not_found))
    with pytest.raises(ToolchainError, match="pip install .?nvidia-cuda-nvrtc"):
        nvrtc.Compiler((9, 0))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(ToolchainError, match="pip install 'cuda-bindings"):
        nvrtc.Compiler((9, 0))


def test_the_bindings_read_what_the_launcher_packs(monkeypatch):
    api, seen = nvrtc.bindings("driver"), []

    def record(config, handle, parameters, extra):
        attributes, config, parameters = {}, api.CUlaunchConfig(_ptr=config.value), parameters.value
        # `config.attrs` knows only lists that were set through it. Its pointer follows the stream.
        start = ctypes.c_uint64.from_address(config.hStream.getPtr() + 8).value
        for position in range(config.numAttrs):
            attribute = api.CUlaunchAttribute(_ptr=start + 72 * position)
            value, name = attribute.value, attribute.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_")
            cluster = (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z)
            attributes[name] = cluster if "CLUSTER" in name else value.programmaticStreamSerializationAllowed
        argument = struct.unpack("QQq", ctypes.string_at(ctypes.c_uint64.from_address(parameters).value, 24))
        assert config.gridDimY == config.gridDimZ == config.blockDimY == config.blockDimZ == 1
        seen.append(
            (config.gridDimX, config.blockDimX, config.sharedMemBytes, int(config.hStream), argument, attributes)
        )
        return 0

    monkeypatch.setattr(compat, "current_raw_stream", lambda index: 2**40 + index)
    driver = SimpleNamespace(cuCtxGetCurrent=lambda: (0, 5))
    monkeypatch.setattr(launcher, "library", lambda: SimpleNamespace(cuLaunchKernelEx=record))
    launch = BoundLaunch(launcher.CudaFunction("f", 1), ((1, 8), (0, 0)), (-3,), Grid(6, 64, 1, 512), first=False)
    launches = [launch._replace(geometry=Grid(0, 1), first=True), launch, launch._replace(geometry=Grid(6, 64, 2, 512))]
    context = SimpleNamespace(api=driver, index=3, handle=5)
    launcher.launcher(context, launches, dependent_launch=True)(1000, 2000)
    common = (6, 64, 512, 2**40 + 3, (2008, 1000, -3))
    assert seen == [(*common, {}), (*common, {"CLUSTER_DIMENSION": (2, 1, 1), "PROGRAMMATIC_STREAM_SERIALIZATION": 1})]
    early = launch._replace(values=(), geometry=Grid(6, 64, starts_early=True))
    overlaps = {"PROGRAMMATIC_STREAM_SERIALIZATION": 1}
    for first, on_hopper, flag, attributes in (
        (True, True, 0, overlaps),
        (False, True, 1, overlaps),
        (True, False, 1, {}),
    ):
        launcher.launcher(context, [early._replace(first=first)], on_hopper)(1000, 2000)
        assert seen[-1][-2:] == ((2008, 1000, flag), attributes)
    # A value of -1 is a value like any other.
    launcher.launcher(context, [launch._replace(values=(-1,), first=True)], True)(1000, 2000)
    assert seen[-1][-2:] == ((2008, 1000, -1), {})


def test_tensor_maps_follow_the_values_on_their_boundary(monkeypatch):
    arguments = []

    def record(config, handle, parameters, extra):
        arguments.append(ctypes.string_at(ctypes.c_uint64.from_address(parameters.value).value, 64 + 2 * 128))

    monkeypatch.setattr(compat, "current_raw_stream", lambda index: 0)
    monkeypatch.setattr(launcher, "library", lambda: SimpleNamespace(cuLaunchKernelEx=record))
    monkeypatch.setattr(launcher, "encode", lambda address, spec: struct.pack("2q112x", address, spec.offset))
    maps = TensorMap(1, 8, *[1] * 8), TensorMap(0, 16, *[1] * 8)
    launch = BoundLaunch(launcher.CudaFunction("f", 1), ((0, 4), (1, 0)), (7,), Grid(1, 32, maps=maps), first=True)
    context = SimpleNamespace(api=SimpleNamespace(cuCtxGetCurrent=lambda: (0, 5)), index=0, handle=5)
    launcher.launcher(context, [launch, launch._replace(pointers=((2, 0), (0, 0)))], True)(100, 200, 300)
    unpacked = [struct.unpack("3q40x2q112x2q112x", argument) for argument in arguments]
    assert unpacked == [(104, 200, 7, 200, 8, 104, 16), (300, 100, 7, 100, 8, 300, 16)]


def test_launches_of_one_outline_get_each_binding_s_numbers(monkeypatch):
    seen = []

    def record(config, handle, parameters, extra):
        argument = ctypes.string_at(ctypes.c_uint64.from_address(parameters.value).value, 24)
        seen.append((ctypes.c_uint32.from_address(config.value).value, *struct.unpack("3q", argument)))

    monkeypatch.setattr(compat, "current_raw_stream", lambda index: 0)
    monkeypatch.setattr(launcher, "library", lambda: SimpleNamespace(cuLaunchKernelEx=record))
    context = SimpleNamespace(api=SimpleNamespace(cuCtxGetCurrent=lambda: (0, 5)), index=0, handle=5)
    function = launcher.CudaFunction("f", 1)
    outline = Outline([Slot(function, ((0, 1), (1 + at % 2, 0)), at // 2, at == 0) for at in range(3)])
    for blocks, offset in (4, 16), (0, 32), (9, 48):
        launches = BoundLaunches(outline, [((7,), Grid(blocks, 32)), ((offset,), Grid(2, 32))], (0, offset))
        seen.clear()
        launcher.launcher(context, launches, False)(1000, 2000, 3000)
        expected = [(x.geometry.blocks, 1000 + offset, 1000 * (1 + x.pointers[1][0]), *x.values) for x in launches]
        assert seen == [each for each in expected if each[0]] and len(seen) == (3 if blocks else 1)


def two_steps(card):
    """A launcher that turns 256 integers x into (2x + 1) * 3 - 5."""
    function = load(card, kernel_source(STEP, {"x": torch.zeros(1, dtype=torch.int64)}, ["scale", "shift"]))
    launch = BoundLaunch(function, ((0, 0),), (2, 1), Grid(2, 128, 1, card.shared_memory), first=True)
    return card.launcher([launch, launch._replace(values=(3, -5), first=False)])


@needs_gpu
@pytest.mark.parametrize("index", range(min(torch.cuda.device_count(), 2)))
def test_new_threads_load_and_launch(index):
    card = Card(index)
    rows = card.allocator(4 * 256 * 8)((4, 256), (256, 1), torch.int64).fill_(1)
    assert rows.device.index == index
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(two_steps, card).result()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [row.data_ptr() for row in rows]))
    assert (rows == 4).all()


@needs_gpu
def test_a_capture_takes_launches_and_survives_loading():
    card, x = Card(0), torch.ones(256, dtype=torch.int64, device="cuda:0")
    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        pool.submit(two_steps, card).result()(x.data_ptr())
        two_steps(card)(x.data_ptr())
    assert (x == 1).all()
    graph.replay()
    assert (x == 22).all()
