"""Build a GraphModule that has everything its graph refers to."""

import copy
import keyword
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from etbackend._ir.attributes import named_tensors
from etbackend.errors import EtBackendError, nearest
from etbackend.fx.attributes import UNQUOTABLE, ancestors, fetch, install, share_copy


def build_graph_module(model: nn.Module, graph: Graph) -> GraphModule:
    """Return a GraphModule that runs `graph`, with each of its targets resolved in `model`.

    The tensors are the model's own objects, so training the result trains the model and ties
    hold. Buffers keep their persistence, and plain tensors become non-persistent buffers. The
    submodules and the graph are copies, so that passes over the result leave the arguments alone.
    """
    if not isinstance(model, nn.Module) or not isinstance(graph, Graph):
        raise EtBackendError(
            "build_graph_module() takes an nn.Module and a torch.fx.Graph, not "
            f"{type(model).__name__} and {type(graph).__name__}. Pass the model that was traced "
            "and the graph that tracer.trace(model) returned."
        )
    source = share_copy(model)
    reserved = GraphModule(nn.Module(), Graph())
    values: dict[str, Any] = {}
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            _check_name(node.target, reserved)
            values[node.target] = _resolve(source, node)

    # The constructor cannot turn a called module's plain tensor into a buffer, so it gets
    # stand-ins for the tensors, and they are installed afterwards.
    stand_ins = {key: None if isinstance(v, Tensor) else v for key, v in values.items()}
    result = GraphModule(stand_ins, copy.deepcopy(graph), type(model).__name__)
    persistent = model.state_dict(keep_vars=True)
    for target, value in values.items():
        if isinstance(value, Tensor):
            install(result, target, value, persistent=target in persistent)
        for path in ("", *ancestors(target)):
            fetch(result, path).training = getattr(fetch(model, path), "training", model.training)
    return result


def _check_name(target: str, reserved: GraphModule) -> None:
    atoms = target.split(".")
    if hasattr(reserved, atoms[0]):
        cause = f"a GraphModule has a {atoms[0]!r} of its own"
    elif UNQUOTABLE.search(target) or any(map(keyword.iskeyword, atoms)):
        cause = "FX cannot write that name in Python source"
    else:
        return
    raise EtBackendError(f"The graph refers to {target!r}, but {cause}. Rename it in the model.")


def _resolve(model: nn.Module, node: Node) -> Any:
    target = str(node.target)
    try:
        value = fetch(model, target)
    except AttributeError:
        known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
        if node.op == "get_attr":
            known.extend(named_tensors(model))
        raise EtBackendError(
            f"Node {node.name!r} refers to {target!r}, which {type(model).__name__} does not "
            f"have.{nearest(target, known)} Pass the very module that was traced: a tracer "
            "stores the constants that it finds on that module."
        ) from None
    if node.op == "call_module" and not isinstance(value, nn.Module):
        raise EtBackendError(
            f"Node {node.name!r} calls {target!r}, which is a {type(value).__name__} and not a "
            "module. Read it with a get_attr node instead."
        )
    return value
