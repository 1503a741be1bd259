"""Graph replay: real graphs on a GPU, and elsewhere their stand-in."""

import threading

import pytest
import torch

import fusewright
from tests.support import compiled_trace

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.usefixtures("replaying")
PLACE = "cuda" if torch.cuda.is_available() else "cpu"


def layers(x, weight):
    for _ in range(6):
        x = (x @ weight).softmax(-1).logcumsumexp(-1) + x
    return x


def compile_layers(fn=layers, **options):
    x, weight = torch.randn(80, 256, device=PLACE), torch.randn(256, 256, device=PLACE) / 16
    return compiled_trace(fn, x, weight, options=options)[0].run, x, weight


def captures():
    return fusewright.stats().graph_captures


def test_inputs_move_and_outputs_last():
    run, x, weight = compile_layers()
    before, inputs = captures(), [torch.randn_like(x) for _ in range(10)]
    outputs = [run(x, weight)[0] for x in inputs]
    assert captures() == before + 1
    torch.testing.assert_close(outputs, [layers(x, weight) for x in inputs], rtol=1e-3, atol=1e-3)


def test_weights_are_read_live():
    run, x, weight = compile_layers()
    for _ in range(5):
        run(x, weight)
    for changed in (weight.mul_(2), weight * 0.5):
        torch.testing.assert_close(run(x, changed)[0], layers(x, changed), rtol=1e-3, atol=1e-3)


def test_graphs_can_be_turned_off():
    run, x, weight = compile_layers(cuda_graphs=False)
    before = captures()
    for _ in range(6):
        run(x, weight)
    assert captures() == before


def test_writes_happen_once_a_call():
    def counting(x, weight):
        x.add_(1)
        return layers(x, weight)

    run, x, weight = compile_layers(counting)
    before = captures()
    x.zero_()
    for _ in range(8):
        run(x, weight)
    assert captures() == before + 1
    assert (x == 8).all()


def test_random_ops_draw_what_eager_draws():
    def noisy(x, weight):
        return layers(layers(x, weight) + torch.rand_like(x), weight)

    run, x, weight = compile_layers(noisy)
    before, results = captures(), []
    for fn in (noisy, lambda *args: run(*args)[0]):
        torch.manual_seed(1)
        results.append([fn(x, weight) for _ in range(12)])
    assert captures() > before
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_an_op_that_waits_for_the_device_is_not_recorded():
    def waiting(x, weight):
        return torch.histc(layers(x, weight), 8).sum()  # histc reads the range of its input back

    run, x, weight = compile_layers(waiting)
    assert all(run(x, weight)[0] == x.numel() for _ in range(15))


@needs_gpu
def test_inside_the_users_graph():
    run, x, weight = compile_layers()
    for _ in range(5):
        run(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (result,) = run(x, weight)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, layers(x, weight), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=needs_gpu)])
def test_threads(own_streams):
    run, x, weight = compile_layers()
    inputs = [torch.randn_like(x) for _ in range(8)]
    expected, results = [layers(x, weight) for x in inputs], {}
    backend = torch.get_device_module(PLACE)
    backend.synchronize()

    def work(number):
        with backend.stream(backend.Stream() if own_streams else None):
            results[number] = [run(inputs[number], weight)[0] for _ in range(20)]
            torch.rand(4, device=PLACE)
            if PLACE == "cuda":
                torch.cuda.current_stream().synchronize()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, want in enumerate(expected):
        torch.testing.assert_close(results[number], [want] * 20, rtol=1e-3, atol=1e-3)


@needs_gpu
def test_a_disturbed_capture_fails_no_call(monkeypatch):
    from fusewright.devices.cuda.driver.graphs import StreamGraphs

    capture, disturbed = StreamGraphs.capture, []

    def synchronize():
        with pytest.raises(RuntimeError):
            torch.cuda.synchronize()
        disturbed.append(True)

    def disturbed_capture(self, work):
        def spoiled():
            (thread := threading.Thread(target=synchronize)).start()
            thread.join()
            work()

        return capture(self, spoiled)

    monkeypatch.setattr(StreamGraphs, "capture", disturbed_capture)
    run, x, weight = compile_layers()
    for _ in range(12):
        torch.testing.assert_close(run(x, weight)[0], layers(x, weight), rtol=1e-3, atol=1e-3)
    assert disturbed


@needs_gpu
def test_memory_is_bounded_under_new_shapes(fresh_dynamo):
    compiled = torch.compile(layers, backend="fusewright", dynamic=True, options={"signature_cache_size": 4})
    weight, reserved, before = torch.randn(256, 256, device="cuda") / 16, [], captures()
    for rows in range(200, 140, -1):
        for _ in range(6):
            compiled(torch.randn(rows, 256, device="cuda"), weight)
        reserved.append(torch.cuda.memory_reserved())
    assert captures() >= before + 50
    assert reserved[-1] <= reserved[10]
