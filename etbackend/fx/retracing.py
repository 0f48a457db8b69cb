"""Recompute the constants that a pass may have folded, to learn what they were made from."""

import warnings

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node, Tracer

from etbackend import _compat
from etbackend._ir.attributes import named_tensors
from etbackend._ir.quantization import operator_name
from etbackend._ir.tensors import example
from etbackend.fx.attributes import fetch, share_copy
from etbackend.fx.quantized import stored
from etbackend.fx.strays import register_stray_tensors


def constant_expressions(graph_module: GraphModule, model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return each value that `model` computes from its own tensors alone, with its main source.

    The main source is the largest one. A model that cannot be traced again gives nothing.
    """
    tensors = named_tensors(model)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            return _evaluate(_trace(graph_module, model), tensors)
    except Exception:  # The model's own code runs here, and may raise anything.
        return []


def _trace(graph_module: GraphModule, model: nn.Module) -> GraphModule:
    # Tracers compute with plain tensors on the spot, and only record what they do with buffers.
    twin = share_copy(model)
    register_stray_tensors(twin)
    inputs = [node.meta.get("val") for node in graph_module.graph.find_nodes(op="placeholder")]
    if all(value is None for value in inputs):
        tracer = Tracer()
        tracer.proxy_buffer_attributes = True
        return GraphModule(twin, tracer.trace(twin))
    args, kwargs = [example(value, is_zero=True) for value in inputs], {}
    if spec := _compat.input_spec(graph_module):
        args, kwargs = spec.unflatten(args)
    return torch.export.export(twin, tuple(args), kwargs).module()


@torch.no_grad()
def _evaluate(module: GraphModule, tensors: dict[str, Tensor]) -> list[tuple[str, Tensor]]:
    interpreter = Interpreter(module)
    sources: dict[Node, list[str]] = {}
    found = []
    for node in module.graph.nodes:
        if stored(module, node) is not None:
            sources[node] = [node.target] if node.target in tensors else []
            interpreter.env[node] = fetch(module, node.target)
        elif _is_pure(node) and all(operand in sources for operand in node.all_input_nodes):
            sources[node] = [name for operand in node.all_input_nodes for name in sources[operand]]
            sources[node] = sorted(sources[node], key=lambda name: -tensors[name].numel())[:1]
            value = interpreter.env[node] = interpreter.run_node(node)
            if sources[node] and isinstance(value, Tensor):
                found.append((sources[node][0], value))
    return found


def _is_pure(node: Node) -> bool:
    """Whether running the node leaves the model's tensors as they are."""
    if node.op not in ("call_function", "call_method") or node.is_impure():
        return False
    name = operator_name(node) or getattr(node.target, "__name__", str(node.target))
    writes = name.endswith("_") or "batch_norm" in name or "instance_norm" in name
    return not (writes or name == "setitem" or node.kwargs.keys() & {"out", "inplace"})
