"""Rules applied once to symbolic sizes hold for other sizes."""

import pytest
import torch

from fusewright.frontend import fx
from fusewright.ir import interpreter
from fusewright.ir.verifier import verify
from fusewright.lower.driver import lower

F = torch.nn.functional


def positions(x, dim):
    return torch.arange(x.shape[dim]).flip(0)


PROGRAMS = {
    "sizes_as_numbers": lambda x: (x * x.shape[0] / x.shape[2] + x.shape[3], x.clamp(max=x.shape[0])),
    "creation": lambda x: (torch.arange(2, x.shape[2] * 3, 2), x.new_full(x.shape[2:], 3), torch.eye(x.shape[2])),
    "reductions": lambda x: (x.mean((0, 2)), x.var(3), x.argmax(), x.min(2).indices, x.logsumexp(0), x.norm(dim=2)),
    "norms": lambda x: (x.softmax(2), F.layer_norm(x, x.shape[3:]), F.group_norm(x, 2, x[0, :, 0, 0].clone())),
    "joins": lambda x: (torch.cat([x, x[:, :, 1:]], 2), torch.stack([x, -x], 3), x.repeat(2, 1, 1, 3)),
    "pads": lambda x: [F.pad(x, (1, 2, -1, 2), mode) for mode in ("constant", "reflect", "replicate")],
    "symbolic_pad": lambda x: F.pad(x, (0, -x.shape[3] % 4)),
    "moves": lambda x: (x.roll(7, 2), x.roll(-1, 3), x.roll(2), x.flip(0, 3), x.tril(), x.triu(x.shape[0] - 3)),
    "reads": lambda x: (x[:, :, positions(x, 2)], x.index_select(3, positions(x, 3)), x.gather(3, x.argmax(3, True))),
    "writes": lambda x: (x.index_copy(2, positions(x, 2), x), x.scatter_add(3, x.argmax(3, True), x)),
    "slices": lambda x: (x.slice_scatter(-x[:, :, 1:-1:2], 2, 1, -1, 2), x.select_scatter(x[0], 0, -1)),
    "pools": lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    "upsampling": lambda x: (F.interpolate(x, size=(2 * x.shape[2], 2 * x.shape[3])), F.interpolate(x, size=(5, 13))),
    "products": lambda x: torch.addmm(x[0, 0, 0, 0], x[0, 0], x[0, 1].t()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_graph_serves_other_sizes(name, fresh_dynamo):
    graphs = []

    def backend(module, inputs):
        examples = [fx.example(node) for node in module.graph.find_nodes(op="placeholder")]
        graph = lower(fx.record(module, examples, False).trace)
        verify(graph)
        graphs.append(graph)
        return lambda *args: interpreter.interpret(graph, args)

    compiled = torch.compile(PROGRAMS[name], backend=backend, dynamic=True, fullgraph=True)
    for sizes in ((3, 4, 9, 7), (5, 4, 6, 10), (2, 4, 12, 13)):
        x = torch.randn(sizes)
        torch.testing.assert_close(compiled(x), PROGRAMS[name](x))
    assert [node.attr.reason for graph in graphs for node in graph.nodes if node.op == "call"] == []
    assert len(graphs) == 1
