"""Several methods side by side in one graph, so that they are quantized as one model.

Each stored tensor is there once. Whatever is done to a weight or to a buffer is then done for all.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx, nn

from etbackend import _compat
from etbackend._ir import graphs, meta, tensors
from etbackend.fx import attributes
from etbackend.quantization import twins


class Ends(NamedTuple):
    inputs: list[fx.Node]
    results: list[Any]


class Joint:
    """The modules that it is made of stay as they are."""

    def __init__(self, modules: Mapping[str, fx.GraphModule]) -> None:
        self.originals = modules
        graph, root = fx.Graph(), nn.Module()
        copies: dict[fx.Node, fx.Node] = {}
        stored: dict[object, fx.Node] = {}
        for method, module in modules.items():
            for node in module.graph.find_nodes(op="placeholder"):
                copy = copies[node] = graph.node_copy(node)
                copy.target, copy.meta[meta.METHOD] = copy.name, method
        for module in modules.values():
            for node, tensor in graphs.tensor_attributes(module).items():
                if (key := tensors.identity(tensor)) not in stored:
                    stored[key] = graph.node_copy(node)
                    stored[key].target = name = attributes.free_name(root, str(node.target))
                    attributes.install(root, name, tensor)
                copies[node] = stored[key]
        results = []
        for method, module in modules.items():
            for node in (node for node in module.graph.nodes if node.op == "call_function"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta[meta.METHOD] = method
            results += fx.map_arg(graphs.results(module.graph), copies.__getitem__)
        graph.output(tuple(results))
        self.module = fx.GraphModule(root, graph)
        twins.mark(graph)

    def ends(self) -> dict[str, Ends]:
        graph, found = self.module.graph, {}
        inputs, results = iter(graph.find_nodes(op="placeholder")), iter(graphs.results(graph))
        for method, original in self.originals.items():
            found[method] = Ends(
                [next(inputs) for _ in original.graph.find_nodes(op="placeholder")],
                [next(results) for _ in graphs.results(original.graph)],
            )
        return found

    def split(self) -> dict[str, fx.GraphModule]:
        """Return each method as it now is, to be called as its original is."""
        return {method: self._one(method, ends) for method, ends in self.ends().items()}

    def _one(self, method: str, ends: Ends) -> fx.GraphModule:
        original, nodes = self.originals[method], list(self.module.graph.nodes)
        needed = {node for node in nodes if node.meta.get(meta.METHOD) == method}
        needed |= {result for result in ends.results if isinstance(result, fx.Node)}
        for node in filter(needed.__contains__, reversed(nodes)):
            needed.update(node.all_input_nodes)
        graph = _compat.graph_called_like(original.graph)
        inputs = zip(ends.inputs, original.graph.find_nodes(op="placeholder"), strict=True)
        copies = {node: graph.node_copy(like) for node, like in inputs}
        for node in (node for node in nodes if node in needed and node not in copies):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        output = graph.output(tuple(fx.map_arg(ends.results, copies.__getitem__)))
        output.meta = dict(original.graph.output_node().meta)
        module = fx.GraphModule(self.module, graph)
        module.meta = dict(original.meta)
        return module
