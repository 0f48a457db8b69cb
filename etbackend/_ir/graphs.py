"""Questions about FX graphs, and small edits to them."""

import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import Tensor, fx

from etbackend import _compat
from etbackend._compat import OpOverload, exir, fakes
from etbackend._ir import meta

CLONE = exir.edge_ops.dim_order_ops._clone_dim_order.default
VIEW = exir.edge_ops.aten.view_copy.default
PERMUTE = exir.edge_ops.aten.permute_copy.default
CAST = exir.edge_ops.dim_order_ops._to_dim_order_copy.default
_TORCH = str(Path(torch.__file__).parent)
_OVERLOAD = re.compile(r"\w+\.\w+\.\w+")
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in [^\n]*(?:\n {2,}(?!\s*File ")([^\n]*))?')


def attribute(node: fx.Node) -> Any:
    """Return the target of a `get_attr`, or None if it is missing."""
    try:
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    except AttributeError:
        return None


def op_name(node: fx.Node) -> str:
    """Return the name of a node's target, as `aten.add.Tensor` in ATen and edge graphs alike."""
    op = exir.unwrap(node.target)
    return str(op) if isinstance(op, OpOverload) else getattr(op, "__name__", str(op))


def family(node: fx.Node) -> str:
    """Return an operator's name without its namespace and its overload, or "" for another node."""
    op = exir.unwrap(node.target)
    return op.overloadpacket.__name__ if isinstance(op, OpOverload) else ""


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_delegate_call(node: fx.Node) -> bool:
    return node.target is executorch_call_delegate


def is_operator(node: fx.Node) -> bool:
    """Tell the nodes that compute from those that only name, unpack or delegate."""
    return node.op == "call_function" and not is_getitem(node) and not is_delegate_call(node)


def val(node: fx.Node) -> Any:
    """Return what a node holds, or a fake of it. A pass may leave an attribute undescribed."""
    if node.op == "get_attr" and node.meta.get("val") is None:
        return attribute(node)
    return node.meta.get("val")


def result_vals(node: fx.Node) -> list[Any]:
    found = node.meta.get("val")
    return list(found) if isinstance(found, list | tuple) else [found]


def only_reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def order_of(permute: fx.Node) -> tuple[int, ...]:
    dims: Any = permute.args[1]
    return tuple(dim % len(dims) for dim in dims)


def is_float(arg: object) -> bool:
    """Whether it is a node that holds a tensor of floats."""
    held = arg.meta.get("val") if isinstance(arg, fx.Node) else None
    return isinstance(held, Tensor) and held.is_floating_point()


def producer(node: fx.Node) -> fx.Node:
    """Return the operator that computes `node`, looking through a `getitem`."""
    return node.all_input_nodes[0] if is_getitem(node) else node


def tensor_results(node: fx.Node) -> list[fx.Node]:
    """Return `node`, or the `getitem` of each of its results that is read."""
    nodes = list(filter(is_getitem, node.users)) or [node]
    return [each for each in nodes if isinstance(each.meta.get("val"), Tensor)]


def bodies(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Yield `module` and, at any depth, the bodies of its control flow."""
    yield module
    for child in dict.fromkeys(_graphs_among(module.graph.find_nodes(op="get_attr"))):
        yield from bodies(child)


def called_bodies(node: fx.Node) -> list[fx.GraphModule]:
    """Return the graphs that `node` runs, if it is control flow."""
    return _graphs_among(node.all_input_nodes)


def _graphs_among(nodes: list[fx.Node]) -> list[fx.GraphModule]:
    values = (attribute(node) for node in nodes if node.op == "get_attr")
    return [value for value in values if isinstance(value, fx.GraphModule)]


def host_nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the nodes outside delegates, those in control flow included."""
    for body in bodies(module):
        yield from body.graph.nodes


def operators(module: fx.GraphModule) -> list[fx.Node]:
    """Return the operators outside delegates, those in control flow included."""
    return list(filter(is_operator, host_nodes(module)))


def results(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def first_step(graph: fx.Graph) -> fx.Node:
    """Return the node that follows the placeholders."""
    return next(node for node in graph.nodes if node.op != "placeholder")


def delegates(module: fx.GraphModule) -> dict[fx.Node, Any]:
    """Return each delegate call with its `LoweredBackendModule`, in the order reports use."""
    calls = filter(is_delegate_call, host_nodes(module))
    return {call: attribute(call.all_input_nodes[0]) for call in calls}


def tensor_attributes(module: fx.GraphModule) -> dict[fx.Node, Tensor]:
    found = {node: attribute(node) for node in module.graph.find_nodes(op="get_attr")}
    return {node: value for node, value in found.items() if isinstance(value, Tensor)}


def attribute_name(node: fx.Node) -> str:
    return node.meta.get(meta.NAME, str(node.target))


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
    node.meta.update({"val": fakes.fake(tensor, before.graph), meta.NAME: name})
    return node


def drop_unread_buffers(module: fx.GraphModule) -> None:
    targets = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name in _compat.own_buffers(module).keys() - targets:
        delattr(module, name)


def add_call(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node just ahead of `before`, with a description of its result."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    retrace(node)
    return node


def pass_through(node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add `target(node, *args, **kwargs)` just after `node`, and move the readers over to it."""
    readers = list(node.users)
    added = add_call(node.next, target, node, *args, **kwargs)
    for reader in readers:
        reader.replace_input_with(node, added)
    return added


def replace_results(node: fx.Node, results: list[Any]) -> None:
    """Erase a call, and give the readers of each of its results another node."""
    if isinstance(node.meta.get("val"), Tensor):
        node.replace_all_uses_with(results[0])
    for item in list(node.users):
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def place_after(node: fx.Node) -> fx.Node:
    """Return the node before which a reader of `node` can first go."""
    return first_step(node.graph) if node.op == "placeholder" else node.next


def inherit_place(node: fx.Node, origin: fx.Node) -> None:
    node.meta |= {key: origin.meta[key] for key in meta.PLACE if key in origin.meta}


def stand_alone(node: fx.Node) -> None:
    """Make a node its own source. XNNPACK takes all that comes from a `Linear` for that layer."""
    node.meta["source_fn_stack"] = [(node.name, exir.unwrap(node.target))]


def retrace(node: fx.Node) -> None:
    """Describe the results of `node` anew, after a change to its arguments."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    with fakes.faking(node.graph):
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    for item in filter(is_getitem, node.users):
        item.meta["val"] = node.meta["val"][item.args[1]]


def add_copy(before: fx.Node, source: fx.Node, dim_order: tuple[int, ...]) -> fx.Node:
    """Add a node that copies `source` into a layout. The edge verifier rejects `aten.clone`."""
    return add_call(before, CLONE, source, dim_order=list(dim_order))


def copy_for_each_reader(node: fx.Node) -> list[fx.Node]:
    """Give every reader after the first a copy of `node`. Return it and the copies."""
    copies = [node]
    for reader in list(node.users)[1:]:
        with node.graph.inserting_before(reader):
            copies.append(node.graph.node_copy(node))
        reader.replace_input_with(node, copies[-1])
    return copies


def origins(node: fx.Node) -> Iterator[str]:
    """Yield the operators from which `node` was decomposed or renamed."""
    sources = list(node.meta.get("from_node") or ())
    while sources:
        source = sources.pop()
        yield str(source.target)
        sources += source.from_node


def users_call(node: fx.Node) -> tuple[str, str]:
    """Return the operator that the model called, of which `node` may be a part, and its name."""
    found, sources = (op_name(node), node.name), node.meta.get("from_node")
    while sources:
        if _OVERLOAD.fullmatch(target := str(sources[0].target)):
            found = target, sources[0].name
        sources = sources[0].from_node
    return found


def rewrite_of(node: fx.Node, note: str) -> meta.Rewrite:
    return meta.Rewrite(*users_call(node), source_line(node), note)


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
