"""The shared library that `fusewright export --native` makes."""

import copy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import fusewright
from fusewright import devices
from fusewright.llm import quantize
from fusewright.report.cli import main
from tests.aot.host import Context, Host
from tests.aot.models import Fn, Memo, shift, tiny_bert

# The loader knows a library by its name, so each gets its own.
NAMES = (f"net{number}" for number in count())


@pytest.fixture
def built(tmp_path, capsys):
    """Gives the .fw file, with the host beside it, and what the command printed."""

    def build(model, *args, dynamic_shapes=None, flags=(), name=None):
        path = tmp_path / "a folder" / f"{name or next(NAMES)}.fw"
        torch.export.save(torch.export.export(model, args, dynamic_shapes=dynamic_shapes), tmp_path / "model.pt2")
        status = main(["export", str(tmp_path / "model.pt2"), "-o", str(path), "--native", *map(str, flags)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return path, printed.out

    return build


def assert_same(got, want, **tolerance):
    torch.testing.assert_close(got, [torch.as_tensor(x).cpu() for x in want], **tolerance)


def test_export_builds_the_host_when_asked(tmp_path):
    path, x = tmp_path / f"{next(NAMES)}.fw", torch.randn(3, 20)
    fusewright.export(Fn(lambda x: (x.softmax(-1),)), (x,), path, native=True)
    assert path.with_suffix(".h").exists()
    assert_same(Context(Host(path, path.stem))(x), [x.softmax(-1)])


@pytest.mark.slow
def test_a_quantized_model_stays_packed(built, device):
    dtype, tolerance = (torch.bfloat16, 0.02) if device == "cuda" else (torch.float32, 1e-4)
    layers = torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256)
    model = torch.nn.Sequential(*layers).to(device, dtype).requires_grad_(False)
    quantize(model[0], "int4"), quantize(model[2], "fp8")
    x = torch.randn(40, 256, device=device, dtype=dtype)
    path, printed = built(model, x[:4], dynamic_shapes=[{0: Dim("rows", max=40)}])
    assert "quantized_" in printed and "do not need libtorch" in printed, printed
    loaded, context = fusewright.load(path), Context(Host(path, path.stem))
    assert sum(tensor.nbytes for tensor in loaded.state.values()) < 1.1 * 256 * 512 * 1.5
    for rows in 1, 5, 40:
        assert_same([loaded(x[:rows]).cpu(), *context(x[:rows])], [model(x[:rows])] * 2, rtol=0, atol=tolerance)


@pytest.mark.slow
def test_the_c_example_runs_bert_without_pytorch(built, device):
    dtype, tolerance = (torch.bfloat16, 0.06) if device == "cuda" else (torch.float32, 1e-4)
    model, tokens = tiny_bert().to(device, dtype), torch.arange(240, device=device) % 100
    dims = [{0: Dim("batch", max=4), 1: Dim("length", max=80)}]
    path, printed = built(model, tokens[:160].view(2, 80), dynamic_shapes=dims, name="model")
    assert "do not need libtorch" in printed, printed
    example = Path(__file__).parents[2] / "examples" / "encode.c"
    options = {"cwd": path.parent, "text": True}
    subprocess.check_call(
        ["cc", "-Wall", "-Werror", example, "-I.", "-L.", "-lmodel", "-Wl,-rpath,.", "-oencode"], **options
    )
    libraries = subprocess.check_output(["ldd", "encode"], **options)
    assert "libmodel.so" in libraries and "torch" not in libraries and "python" not in libraries
    for batch, length in (3, 77), (1, 1):
        subprocess.check_call(["./encode", path, str(batch), str(length), "1", "results"], env={}, **options)
        want = torch.cat([x.flatten() for x in model(tokens[: batch * length].view(batch, length)).values()])
        got = torch.frombuffer(bytearray(path.with_name("results").read_bytes()), dtype=dtype)
        assert_same([got], [want], atol=tolerance, rtol=tolerance)
    refused = subprocess.run(["./encode", path, "1", "81"], capture_output=True, **options)
    assert "Dimension 1 of input_ids is 81, which is outside the exported range, 1 to 80" in refused.stderr


def test_contexts_share_weights_and_keep_their_own_caches(built, device):
    model = Memo().to(device)
    path, _ = built(model, torch.randn(1, 16, device=device))
    host, steps = Host(path, path.stem), torch.randn(4, 8, 1, 16, device=device)
    wanted = [[twin(x) for x in sequence] for sequence in steps for twin in [copy.deepcopy(model)]]

    def decode(sequence):
        context = Context(host, torch.cuda.Stream().cuda_stream if device == "cuda" else None)
        return [context(x)[0] for x in sequence]

    steps.sum().item()  # the other streams do not wait for this one
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(decode, steps), wanted, strict=True):
            assert_same(got, want)

    context, x = Context(host), steps[0, 0]
    context(steps[1, 0])
    for name in "cache", "position":
        context.bind(name, None)
    assert_same(context(torch.cat([x[0, :1], x[0]])[None, 1:]), wanted[0][:1])  # misaligned
    for call, message in [
        (lambda: context.bind("absent", x), "no weight or buffer named absent"),
        (lambda: context.bind("cache", x), r"cache has sizes \[1, 16\], where the export needs \[8, 16\]"),
        (lambda: context(x.long()), "x must have the dtype float32"),
        (lambda: context(x.repeat(1, 2)[:, ::2]), "x has strides"),
        (lambda: context(x, x), "takes 1 inputs, and was given 2"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()

    bare = Context(Host(path, path.stem, weights=False))
    with pytest.raises(RuntimeError, match="is not bound"):
        bare(x)
    for name, tensor in model.state_dict().items():
        bare.bind(name, tensor)
    assert_same(bare(x), wanted[0][:1])
    assert model.position == 1 and model.cache[0].any()
    with pytest.raises(RuntimeError, match="x shares its memory with cache"):
        bare(model.cache[:1])

    data = path.read_bytes()
    at = data.index(model.project.bias.cpu().numpy().tobytes())
    for damaged, message in (data[:at], "is truncated"), (data[:at] + b"1234" + data[at + 4 :], "has been altered"):
        path.write_bytes(damaged)
        with pytest.raises(RuntimeError, match=message):
            Host(path, path.stem)


def test_an_output_can_be_the_next_input(built, device):
    x = torch.randn(5, 5, device=device)
    path, _ = built(
        Fn(lambda x, same, k: (x * k + x.t(), same, k + 1)), x, x + 0, 3, dynamic_shapes=[None, None, Dim.DYNAMIC]
    )
    context = Context(Host(path, path.stem))
    y, _, k = context.run(x, x, torch.tensor(2))
    same = y
    for _ in range(3):
        y, same, k = context.run(x, same, k)
    assert_same([*map(context.read, (y, same, k))], [x * 5 + x.t(), x * 2 + x.t(), 6])


@pytest.mark.slow
def test_fallbacks_go_through_shims_or_the_dispatcher(built, device):
    def forward(x, weight, n):
        kept = x[x > 0]
        torch._check((count := n.item()) >= 0)
        return (
            F.conv2d(x[None, None], weight, padding=1).relu(),
            x.sort(descending=True).indices + 1,
            (x.double() @ x.double().t()).float(),
            (x * 2j).conj() * (x + 1j),
            kept.exp(),
            x.new_ones(count) + kept.sum(),
            torch.linalg.matrix_exp(x[:5] / 4),
        )

    x, weight, n = (
        torch.randn(6, 5, device=device),
        torch.randn(2, 1, 3, 3, device=device),
        torch.tensor(3, device=device),
    )
    path, printed = built(Fn(forward), x, weight, n)
    for line in [
        f"aten.convolution.default: through the shim aoti_torch_{device}_convolution",
        f"aten.mm.default: through the shim aoti_torch_{device}_mm_out",
        "aten.mul.Tensor: through the dispatcher",
        "aten.linalg_matrix_exp.default: through the dispatcher, because PyTorch has no shim for it",
    ]:
        assert line in printed
    context = Context(Host(path, path.stem))
    for inputs in (x, weight, n), (x.abs(), weight, n + 60):
        assert_same(context(*inputs), forward(*inputs), atol=5e-3, rtol=5e-3)
    with pytest.raises(RuntimeError, match="is negative, which the model does not allow"):
        context(x, weight, -n)


def test_custom_ops_and_their_layout_checks(built, tmp_path):
    x, library = torch.randn(3, 4), tmp_path / "libcustom.so"
    subprocess.check_call(
        [
            "cc",
            "-shared",
            "-fPIC",
            Path(__file__).with_name("custom.c"),
            "-o",
            library,
            f"-L{torch.__path__[0]}/lib",
            "-ltorch_cpu",
        ]
    )
    mapped = ["--shim", "aot_tests.shift=shift_in_c", "--library", library]
    for flags, way in ((), "the dispatcher, because it is a custom op"), (mapped, "the shim shift_in_c"):
        model = Fn(lambda x: shift(x * 2, 0.5, [0, 1], '"); /*') + 1)
        path, printed = built(model, x, flags=flags)
        assert f"aot_tests.shift.default: through {way}" in printed
        assert_same(Context(Host(path, path.stem))(x), [model(x)])
    path, _ = built(Fn(lambda x: shift(x * 2, 0.5, [0], "lie") + 1), x, flags=mapped)
    with pytest.raises(RuntimeError, match=r"shift returned strides \[1, 3\], but its fake kernel promised \[4, 1\]"):
        Context(Host(path, path.stem))(x)


def test_a_missing_custom_op_is_named(built):
    library = torch.library.Library("aot_passing", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
    path, _ = built(Fn(lambda x: torch.ops.aot_passing.twice(x)), torch.randn(3))
    library._destroy()
    with pytest.raises(RuntimeError, match="aot_passing::twice, which is not registered"):
        Host(path, path.stem)


def test_a_device_with_no_shims_uses_the_dispatcher(built):
    model, x = Memo(), torch.randn(1, 16)
    with devices.use(devices.Plugin, "cpu"):
        path, printed = built(model, x)
    assert "0 kernel steps" in printed and "because cpu has no shims" in printed and "the shim" not in printed
    context = Context(Host(path, path.stem))
    for _ in range(2):
        assert_same(context(x), [model(x)])
