"""Questions about FX graphs, and the marks that etbackend leaves in `node.meta`."""

import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import Tensor, fx

from etbackend._compat import exir

# ExecuTorch's keys.
TAG = "delegation_tag"
KEEP_INITIAL_VALUE = "et_init_buffer"
EXTERNAL = "constant_tag"

# Written by partitioning, as plain data, and read by `validate` and `explain`.
TAKEN_BY = "etbackend_taken_by"  # On a delegated operator: the partitioner's name.
REFUSALS = "etbackend_refusals"  # On an operator: (partitioner, reason) pairs.
MEANT_FOR = "etbackend_meant_for"  # On a tensor that was tagged: the partitioner's name.
HOST_REASON = "etbackend_host_reason"  # On a tensor that was left to the host: why.

# Written by `lower()`, for partitioning.
UNDER_LOWER = "etbackend_under_lower"  # On the graph module.
SHARED_STATE = "etbackend_shared_state"  # On a mutated buffer that several methods use.
FOLLOWS = "etbackend_follows"  # "reader" or "producer": the neighbour to stay with.
NAME = "etbackend_name"  # On a get_attr: the user's name for the tensor.

_TORCH = str(Path(torch.__file__).parent)
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in [^\n]*(?:\n {2,}(?!\s*File ")([^\n]*))?')


def attribute(node: fx.Node) -> Any:
    """Return the target of a `get_attr`, or None if it is missing."""
    try:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    except AttributeError:
        return None


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_delegate_call(node: fx.Node) -> bool:
    return node.target is executorch_call_delegate


def is_operator(node: fx.Node) -> bool:
    """Tell the nodes that compute from those that only name, unpack or delegate."""
    return node.op == "call_function" and not is_getitem(node) and not is_delegate_call(node)


def producer(node: fx.Node) -> fx.Node:
    """Return the operator that computes `node`, looking through a `getitem`."""
    return node.all_input_nodes[0] if is_getitem(node) else node


def bodies(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Yield `module` and, at any depth, the bodies of its control flow."""
    yield module
    children = (attribute(node) for node in module.graph.find_nodes(op="get_attr"))
    for child in dict.fromkeys(c for c in children if isinstance(c, fx.GraphModule)):
        yield from bodies(child)


def called_bodies(node: fx.Node) -> list[fx.GraphModule]:
    """Return the graphs that `node` runs, if it is control flow."""
    given = (attribute(arg) for arg in node.all_input_nodes if arg.op == "get_attr")
    return [body for body in given if isinstance(body, fx.GraphModule)]


def host_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the nodes outside delegates, those in control flow included."""
    for body in bodies(module):
        yield from body.graph.nodes


def delegates(module: fx.GraphModule) -> dict[fx.Node, Any]:
    """Return each delegate call with its `LoweredBackendModule`, in the order reports use."""
    calls = filter(is_delegate_call, host_nodes(module))
    return {call: attribute(call.all_input_nodes[0]) for call in calls}


def tensor_attributes(module: fx.GraphModule) -> dict[fx.Node, Tensor]:
    found = {node: attribute(node) for node in module.graph.find_nodes(op="get_attr")}
    return {node: value for node, value in found.items() if isinstance(value, Tensor)}


def attribute_name(node: fx.Node) -> str:
    return node.meta.get(NAME, str(node.target))


def add_attribute(before: fx.Node, name: str, tensor: Tensor) -> fx.Node:
    """Register `tensor` on the module that holds `before`, and read it just ahead of that node."""
    module = before.graph.owning_module
    assert module is not None
    target = "_held_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    while hasattr(module, target):
        target += "_"
    # The verifier wants it contiguous, and the emitter writes its whole storage.
    tensor = tensor.detach().contiguous()
    whole = tensor.untyped_storage().nbytes() == tensor.nbytes
    module.register_buffer(target, tensor if whole else tensor.clone())
    with before.graph.inserting_before(before):
        node = before.graph.get_attr(target)
    node.meta.update({"val": exir.fake(tensor, before.graph), NAME: name})
    return node


def copy_for_each_reader(node: fx.Node) -> None:
    """Give every reader after the first a copy of `node`."""
    for reader in list(node.users)[1:]:
        with node.graph.inserting_before(reader):
            reader.replace_input_with(node, node.graph.node_copy(node))


def source_line(node: fx.Node) -> str | None:
    """Return the innermost line of the user's code behind `node`, as `file:line: code`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith((_TORCH, "<eval_with_key>"))]
    if not frames:
        return None
    file, line, code = (own or frames)[-1]
    return f"{file}:{line}: {code.strip()}" if code.strip() else f"{file}:{line}"


def module_path(node: fx.Node) -> str:
    """Return the dotted name of the submodule whose `forward` made `node`."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return stack[-1][0] if stack else ""
