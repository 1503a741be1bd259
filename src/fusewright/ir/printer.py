"""A graph as text."""

from fusewright.ir.graph import Fallback, Graph, Node, Operand, View


def print_graph(graph: Graph, sources: bool = False) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph.nodes)}

    def view(arg: View) -> str:
        dtype = "" if arg.dtype == arg.node.dtype else f":{_dtype(arg)}"
        return names[arg.node] + dtype + ("" if arg.layout.same_elements(arg.node.layout) else str(arg.layout))

    lines = []
    for node in graph.nodes:
        attr = node.attr.op if isinstance(node.attr, Fallback) else node.attr
        parts = [*map(view, node.args), *([] if attr is None else [str(attr)])]
        kind = "" if node.op == "call" else f": {_dtype(node)}{node.layout}"
        note = f"  # {node.source}" if sources and node.source else ""
        lines.append(f"{names[node]}{kind} = {node.op}({', '.join(parts)}){note}")
    outputs = (view(graph.returned[x.position]) if isinstance(x, Operand) else repr(x) for x in graph.outputs)
    return "\n".join([*lines, f"return {', '.join(outputs)}"])


def _dtype(item: Node | View) -> str:
    return str(item.dtype).removeprefix("torch.")
