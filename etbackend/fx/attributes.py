"""Read, add and remove a module's tensors by dotted name."""

import copy
import functools
import keyword
import re
import types
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from etbackend._ir.attributes import named_tensors
from etbackend.errors import EtBackendError

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# FX writes targets into Python source between double quotes, without escaping them.
UNQUOTABLE = re.compile(r'["\\\x00-\x1f]')


def require_graph_module(value: object, function: str) -> None:
    """Raise unless `value` is a GraphModule."""
    if not isinstance(value, GraphModule):
        raise EtBackendError(
            f"{function}() takes a torch.fx.GraphModule, not {type(value).__name__}. Pass "
            "torch.export.export(model, args).module() or torch.fx.symbolic_trace(model)."
        )


def fetch(root: nn.Module, target: str) -> Any:
    """Return the attribute at a dotted name, which is `root` for the empty name."""
    return functools.reduce(getattr, target.split("."), root) if target else root


def ancestors(target: str) -> list[str]:
    """Return ["a", "a.b"] for "a.b.c"."""
    atoms = target.split(".")
    return [".".join(atoms[:length]) for length in range(1, len(atoms))]


def tensor_reads(module: GraphModule) -> dict[str, list[Node]]:
    """Return the `get_attr` nodes of each tensor target, in graph order."""
    reads: dict[str, list[Node]] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(fetch(module, node.target), Tensor):
            reads.setdefault(node.target, []).append(node)
    return reads


def install(root: nn.Module, target: str, value: object, *, persistent: bool = True) -> None:
    """Put `value` at `target`, adding any missing parents. A plain tensor becomes a buffer."""
    *path, field = target.split(".")
    owner = root
    for atom in path:
        if not hasattr(owner, atom):
            owner.add_module(atom, nn.Module().train(root.training))
        owner = getattr(owner, atom)
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        if hasattr(owner, field):
            delattr(owner, field)
        owner.register_buffer(field, value, persistent=persistent)
    else:
        setattr(owner, field, value)


def replace(read: Node, tensor: Tensor) -> None:
    """Give a `get_attr` another tensor, as a parameter if it had one."""
    root, target = read.graph.owning_module, str(read.target)
    assert root is not None
    if isinstance(old := fetch(root, target), nn.Parameter):
        tensor = nn.Parameter(tensor, old.requires_grad)
    install(root, target, tensor)


def free_name(root: nn.Module, wanted: str) -> str:
    """Return `wanted`, changed as little as needed to be a new and valid target in `root`."""
    atoms = [UNQUOTABLE.sub("_", atom) or "_" for atom in wanted.split(".")]
    owner, name = root, []
    for index, atom in enumerate(atoms):
        is_parent = index < len(atoms) - 1
        candidate, count = atom, 0
        while keyword.iskeyword(candidate) or hasattr(owner, candidate):
            if is_parent and isinstance(getattr(owner, candidate, None), nn.Module):
                break
            count += 1
            candidate = f"{atom}_{count}"
        name.append(candidate)
        owner = getattr(owner, candidate, nn.Module())
    return ".".join(name)


def add_tensor(module: GraphModule, wanted: str, tensor: Tensor, *, persistent: bool = True) -> str:
    """Add a tensor under a free name like `wanted`, and return that name."""
    target = free_name(module, wanted)
    install(module, target, tensor, persistent=persistent)
    return target


def read_before(node: Node, target: str, like: Node | None = None) -> Node:
    """Insert a `get_attr` of `target` ahead of `node`, with the metadata of `like`."""
    with node.graph.inserting_before(node):
        read = node.graph.create_node("get_attr", target)
    if like is not None:
        read.meta = dict(like.meta)
    return read


def retarget(node: Node, target: str) -> Node:
    """Replace a `get_attr` with one that reads, and is named after, `target`."""
    read = read_before(node, target, like=node)
    node.replace_all_uses_with(read)
    node.graph.erase_node(node)
    return read


def drop_unread(module: GraphModule) -> None:
    """Delete the tensors that no node names, directly or through a module that holds them."""
    named = {node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module")}
    for target in named_tensors(module):
        if named.isdisjoint([target, *ancestors(target)]):
            path, _, field = target.rpartition(".")
            try:
                delattr(module.get_submodule(path), field)
            except AttributeError:
                continue  # It sits in a list, or went with another name of its module.


def share_copy(module: ModuleT, memo: dict[int, Any] | None = None) -> ModuleT:
    """Copy a module tree and its graphs, but not its tensors.

    `copy.deepcopy` would copy the tensors, and on a GraphModule it also loses hooks and makes
    every buffer persistent.
    """
    memo = {} if memo is None else memo
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if id(module) in memo:
        return memo[id(module)]
    # A GraphModule keeps `forward` on its class, and its `__new__` makes a class of its own.
    base: Any = GraphModule if isinstance(module, GraphModule) else object
    clone = base.__new__(type(module))
    memo[id(module)] = clone
    for field, value in vars(module).items():
        if isinstance(value, types.MethodType) and value.__self__ is module:
            value = types.MethodType(value.__func__, clone)
        elif isinstance(value, list | set):
            value = copy.copy(value)
        elif isinstance(value, dict):
            value = copy.copy(value)
            for key, item in value.items():
                if isinstance(item, nn.Module):
                    value[key] = share_copy(item, memo)
        vars(clone)[field] = value
    if isinstance(clone, GraphModule):
        type(clone).__name__ = type(module).__name__
        clone.graph = _copy_graph(clone.graph)
    return clone


def _copy_graph(graph: Graph) -> Graph:
    """Copy a graph, and point the quantizer's annotations at the copied nodes."""
    result = copy.deepcopy(graph)
    copies = dict(zip(graph.nodes, result.nodes, strict=True))
    for node in result.nodes:
        annotation = node.meta.get("quantization_annotation")
        if specs := getattr(annotation, "input_qspec_map", None):
            annotation = node.meta["quantization_annotation"] = copy.copy(annotation)
            annotation.input_qspec_map = {copies.get(key, key): spec for key, spec in specs.items()}
    return result
