"""Drop what no result, no written input and no effect depends on."""

from fusewright.ir.graph import Graph


def drop_dead_code(graph: Graph) -> None:
    memories = graph.memories()
    live = {view.node for view in graph.returned}
    for node in reversed(graph.nodes):
        if node in live or memories[node].op == "input" or (node.op == "call" and node.fallback.effectful):
            live.add(node)
            live.update(arg.node for arg in node.args)
    # A call that runs overwrites its operands whether or not they are read again, and later passes must see that.
    graph.nodes = [node for node in graph.nodes if node in live or (node.op == "written" and node.args[1].node in live)]
