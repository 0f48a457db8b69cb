"""The tensors that an `ExportedProgram` stores, and edits to its signature."""

import copy
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument

from etbackend import _compat, _graphs
from etbackend._compat import exir

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass(frozen=True, eq=False)
class Stored:
    """A parameter, buffer or constant, and the node through which a graph reads it."""

    node: fx.Node
    name: str
    tensor: Tensor
    mutated: bool = False

    @property
    def is_state(self) -> bool:
        """Whether this method or another one changes it."""
        return self.mutated or _graphs.SHARED_STATE in self.node.meta


def inputs(program: ExportedProgram) -> dict[fx.Node, InputSpec]:
    nodes = program.graph.find_nodes(op="placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def updates(program: ExportedProgram) -> dict[str, fx.Node]:
    """Return the new value of each mutated buffer, by name."""
    pairs = zip(program.graph_signature.output_specs, results(program.graph), strict=True)
    return {str(spec.target): node for spec, node in pairs if spec.kind in STATE_UPDATES}


def results(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def stored(program: ExportedProgram) -> dict[fx.Node, Stored]:
    """Return every tensor that the host graph or its control flow holds."""
    values = {**program.constants, **program.state_dict}
    mutated = updates(program)
    found = {}
    for node, spec in inputs(program).items():
        name = str(spec.target)
        if spec.kind in _STORED and isinstance(tensor := values.get(name), Tensor):
            found[node] = Stored(node, name, tensor, name in mutated)
    for body in _graphs.bodies(program.graph_module):
        for node, tensor in _graphs.tensor_attributes(body).items():
            found[node] = Stored(node, _graphs.attribute_name(node), tensor)
    return found


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """Copy the graphs and the signature, and share the tensors and the delegates."""
    module = program.graph_module
    shared: list[object] = [m for m in module.modules() if isinstance(m, LoweredBackendModule)]
    for body in _graphs.bodies(module):
        shared += _graphs.tensor_attributes(body).values()
    memo = {id(value): value for value in shared}
    result = _compat.detached_program(program, copy.deepcopy(module, memo))
    # A copy renames nodes that shadow a builtin, such as `input`, and the signature would not know.
    for old, new in zip(program.graph.nodes, result.graph.nodes, strict=True):
        new.name = old.name
    result.graph_module.recompile()
    return result


def rename(program: ExportedProgram, names: Mapping[str, str]) -> None:
    """Change the names of stored tensors."""
    signature = program.graph_signature
    for table in (program.state_dict, program.constants):
        table.update({names[old]: table.pop(old) for old in list(table) if old in names})
    specs = [s for s in signature.input_specs if s.kind in _STORED]
    for spec in (*specs, *(s for s in signature.output_specs if s.kind in STATE_UPDATES)):
        spec.target = names.get(str(spec.target), spec.target)


def add_input(program: ExportedProgram, name: str, like: InputSpec, first: fx.Node) -> fx.Node:
    """Add a placeholder ahead of the node `first`, for the stored tensor `like.target`."""
    position = sum(node < first for node in program.graph.find_nodes(op="placeholder"))
    with program.graph.inserting_before(first):
        node = program.graph.placeholder("b_" + re.sub(r"\W", "_", name, flags=re.ASCII))
    node.target = node.name
    spec = InputSpec(like.kind, TensorArgument(node.name), like.target, like.persistent)
    program.graph_signature.input_specs.insert(position, spec)
    return node


def redirect(program: ExportedProgram, old: fx.Node, new: fx.Node) -> None:
    """Make every reader of `old`, the signature included, read `new`."""
    old.replace_all_uses_with(new)
    if new.graph is program.graph:
        name_results(program)


def name_results(program: ExportedProgram) -> None:
    """Bring the signature's output names up to date with the graph."""
    specs = program.graph_signature.output_specs
    for spec, node in zip(specs, results(program.graph), strict=True):
        if isinstance(node, fx.Node) and spec.arg.name and spec.arg.name != node.name:
            spec.arg = copy.copy(spec.arg)
            spec.arg.name = node.name


def lift_attributes(program: ExportedProgram) -> None:
    """Turn the top-level tensor `get_attr` nodes into named buffers of the signature."""
    attributes = _graphs.tensor_attributes(program.graph_module)
    if not attributes:
        return
    held = {node for node, spec in inputs(program).items() if spec.kind != InputKind.USER_INPUT}
    anchor = next(node for node in program.graph.nodes if node not in held)
    with program.graph.inserting_before(anchor):
        marker = program.graph.call_function(id)  # `anchor` itself may be erased below.
    lifted: dict[object, fx.Node] = {}
    for node, tensor in attributes.items():
        if node.target not in lifted:
            name = _graphs.attribute_name(node)
            while name in program.state_dict or name in program.constants:
                name += "_"
            spec = InputSpec(InputKind.BUFFER, TensorArgument(""), name, persistent=False)
            lifted[node.target] = new = add_input(program, name, spec, marker)
            new.meta.update(node.meta, val=exir.fake(tensor, program.graph))
            program.constants[name] = tensor.detach()
        node.replace_all_uses_with(lifted[node.target])
        program.graph.erase_node(node)
    program.graph.erase_node(marker)
    name_results(program)
    drop_unread(program, only=())


def drop_unread(program: ExportedProgram, only: Collection[fx.Node] | None = None) -> None:
    """Remove the read-only tensors that nothing reads, so that they never reach the file."""
    specs = inputs(program)
    for node, entry in stored(program).items():
        if not node.users and not entry.mutated and (only is None or node in only):
            node.graph.erase_node(node)
            specs.pop(node, None)
    program.graph_signature.input_specs = list(specs.values())
    read = {spec.target for spec in specs.values()}
    for table in (program.state_dict, program.constants):
        for name in table.keys() - read:
            del table[name]
    for body in _graphs.bodies(program.graph_module):
        targets = {node.target for node in body.graph.find_nodes(op="get_attr")}
        for name in _compat.own_buffers(body).keys() - targets:
            delattr(body, name)
        body.recompile()


def is_dense(tensor: Tensor) -> bool:
    """Whether it has one of the two layouts that ExecuTorch's kernels take."""
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def identity(tensor: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tensors that are the same window on the same memory."""
    window = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return (_compat.storage_id(tensor), *window)


def raw(tensor: Tensor) -> memoryview:
    """Return the elements in row-major order, without a copy when they already are."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    if not flat.numel():
        return memoryview(b"")
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def is_blank(tensor: Tensor) -> bool:
    """Whether every byte is zero, so that zeroed memory can stand for it."""
    return not np.frombuffer(raw(tensor), np.uint8).any()
