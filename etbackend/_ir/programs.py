"""The tensors that an `ExportedProgram` stores, and edits to its signature."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument

from etbackend import _compat
from etbackend._compat import exir, fakes
from etbackend._ir import graphs, meta, tensors

_ENDS = 32
_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
RETURNED = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)
STATE_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
MUTATIONS = (*STATE_UPDATES, OutputKind.USER_INPUT_MUTATION)
_NAMING_A_TENSOR = (*STATE_UPDATES, OutputKind.GRADIENT_TO_PARAMETER)
_IN_A_MODULE = frozenset(dir(nn.Module()))
_IN_THE_ROOT = frozenset(dir(fx.GraphModule({}, fx.Graph())))


@dataclass(frozen=True, eq=False)
class Stored:
    """A parameter, buffer or constant, and the node through which a graph reads it."""

    node: fx.Node
    name: str
    tensor: Tensor
    mutated: bool = False
    is_trained: bool = False
    """Whether the program returns its gradient, for an optimizer that then changes it."""

    @property
    def is_state(self) -> bool:
        """Whether this method, another one or an optimizer changes it."""
        is_shared = self.node.meta.keys() & {meta.SHARED_STATE, meta.IN_THE_RUNTIME}
        return self.mutated or self.is_trained or bool(is_shared)

    @property
    def origins(self) -> frozenset[str]:
        """The names of the model's tensors that it was computed from, or else its own."""
        return self.node.meta.get(meta.ORIGINS, frozenset([self.name]))

    @property
    def is_used(self) -> bool:
        return self.mutated or self.is_trained or bool(self.node.users)


def inputs(program: ExportedProgram) -> dict[fx.Node, InputSpec]:
    nodes = program.graph.find_nodes(op="placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    return [node for node, spec in inputs(program).items() if spec.kind == InputKind.USER_INPUT]


def input_vals(program: ExportedProgram) -> list[Any]:
    """Return the fake tensor or the number that each of the user's inputs was traced with."""
    return [node.meta.get("val") for node in user_inputs(program)]


def in_its_order(program: ExportedProgram, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return keyword inputs in the order of the program's placeholders, and any others last."""
    given = dict(kwargs or {})
    names = program.call_spec.in_spec.child(1).context if given else []
    return {name: given[name] for name in names if name in given} | given


def outputs(program: ExportedProgram) -> list[tuple[Any, fx.Node]]:
    specs = program.graph_signature.output_specs
    return list(zip(specs, graphs.results(program.graph), strict=True))


def user_outputs(program: ExportedProgram) -> list[fx.Node]:
    return [node for spec, node in outputs(program) if spec.kind in RETURNED]


def updates(program: ExportedProgram) -> dict[str, fx.Node]:
    """Return the new value of each mutated buffer, by name."""
    return {str(spec.target): node for spec, node in outputs(program) if spec.kind in STATE_UPDATES}


def stored(program: ExportedProgram) -> dict[fx.Node, Stored]:
    """Return every tensor that the host graph or its control flow holds."""
    values = {**program.constants, **program.state_dict}
    mutated, specs = updates(program), program.graph_signature.output_specs
    trained = {spec.target for spec in specs if spec.kind == OutputKind.GRADIENT_TO_PARAMETER}
    found = {}
    for node, spec in inputs(program).items():
        name = str(spec.target)
        if spec.kind in _STORED and isinstance(tensor := values.get(name), Tensor):
            found[node] = Stored(node, name, tensor, name in mutated, name in trained)
    for body in graphs.bodies(program.graph_module):
        for node, tensor in graphs.tensor_attributes(body).items():
            found[node] = Stored(node, graphs.attribute_name(node), tensor)
    return found


def with_delegated(*methods: ExportedProgram) -> list[Stored]:
    """Return the stored tensors of some programs, with those that their delegates own."""
    inner = [d.original_module for m in methods for d in graphs.delegates(m.graph_module).values()]
    return [entry for each in (*methods, *inner) for entry in stored(each).values()]


def copy_program(program: ExportedProgram) -> ExportedProgram:
    """Copy the graphs and the signature, and share the tensors and the delegates."""
    module = program.graph_module
    shared: list[object] = [m for m in module.modules() if isinstance(m, LoweredBackendModule)]
    for body in graphs.bodies(module):
        shared += graphs.tensor_attributes(body).values()
    memo = {id(value): value for value in shared}
    result = _compat.detached_program(program, copy.deepcopy(module, memo))
    # A copy renames nodes that shadow a builtin, such as `input`, and the signature would not know.
    for old, new in zip(program.graph.nodes, result.graph.nodes, strict=True):
        new.name = old.name
    result.graph_module.recompile()
    return result


def with_own_tensors(program: ExportedProgram) -> ExportedProgram:
    """Return a copy that can be run without changing the given one. Tied tensors stay so."""
    program, copies = copy_program(program), dict[object, Tensor]()
    for entry in stored(program).values():
        if (key := tensors.identity(entry.tensor)) not in copies:
            copies[key] = entry.tensor.detach().clone()
        replace_tensor(program, entry, copies[key])
    return program


def rename(program: ExportedProgram, names: Mapping[str, str]) -> None:
    """Change the names of stored tensors."""
    signature = program.graph_signature
    for table in (program.state_dict, program.constants):
        table.update({names[old]: table.pop(old) for old in list(table) if old in names})
    specs = [s for s in signature.input_specs if s.kind in _STORED]
    for spec in (*specs, *(s for s in signature.output_specs if s.kind in _NAMING_A_TENSOR)):
        spec.target = names.get(str(spec.target), spec.target)


def is_reserved(name: str) -> bool:
    """Whether a part of a dotted name is an attribute of every module, or of a graph module."""
    first, *others = name.split(".")
    return first in _IN_THE_ROOT or not _IN_A_MODULE.isdisjoint(others)


def usable_names(program: ExportedProgram, wanted: Mapping[str, str]) -> dict[str, str]:
    """Return new names for stored tensors, as near to `wanted` as they can be.

    Export makes modules along a dotted name, so none can be reserved or be another's start.
    The code that reaches them nests once for each part, so a very long name loses its middle.
    """
    taken = (program.state_dict.keys() | program.constants.keys()) - wanted.keys()
    chosen = {}
    for old, name in wanted.items():
        path, parts = "", name.split(".")
        if len(parts) > 2 * _ENDS:
            parts[_ENDS:-_ENDS] = ["etc"]
        for part in parts:
            while not part or is_reserved(path + part) or path + part in taken:
                part += "_"
            path += f"{part}."
        while any(f"{other}.".startswith(path) for other in taken):
            path = f"{path[:-1]}_."
        chosen[old] = path[:-1]
        taken.add(chosen[old])
    return chosen


def replace_tensor(program: ExportedProgram, entry: Stored, tensor: Tensor) -> None:
    """Store another tensor of the same type in the place of one."""
    if isinstance(entry.tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=entry.tensor.requires_grad)
    if entry.node.op == "get_attr":
        path, _, name = str(entry.node.target).rpartition(".")
        assert entry.node.graph.owning_module is not None
        setattr(entry.node.graph.owning_module.get_submodule(path), name, tensor)
    else:
        table = program.state_dict if entry.name in program.state_dict else program.constants
        table[entry.name] = tensor


def add_input(program: ExportedProgram, name: str, like: InputSpec, first: fx.Node) -> fx.Node:
    """Add a placeholder ahead of the node `first`, for the stored tensor `like.target`."""
    position = sum(node < first for node in program.graph.find_nodes(op="placeholder"))
    with program.graph.inserting_before(first):
        node = program.graph.placeholder("b_" + re.sub(r"\W", "_", name, flags=re.ASCII))
    node.target = node.name
    spec = InputSpec(like.kind, TensorArgument(node.name), like.target, like.persistent)
    program.graph_signature.input_specs.insert(position, spec)
    return node


def remove_input(program: ExportedProgram, node: fx.Node) -> None:
    program.graph_signature.input_specs.remove(inputs(program)[node])
    program.graph.erase_node(node)


def set_outputs(program: ExportedProgram, pairs: Sequence[tuple[Any, fx.Node]]) -> None:
    program.graph_signature.output_specs = [spec for spec, _ in pairs]
    program.graph.output_node().args = (tuple(node for _, node in pairs),)


def why_uncopyable(node: fx.Node, names: Collection[str]) -> str | None:
    """Return why ExecuTorch would fail to give each partition its own copy of a stored tensor."""
    if node.op == "get_attr":
        return "ExecuTorch cannot copy a tensor that a pass left as an attribute"
    if any(f"{node.name}_copy_{index}" in names for index in range(len(node.users) - 1)):
        return "another tensor has the name that ExecuTorch would give its copy"
    if exir.COPIES_INTO_LISTS:
        return None
    for reader in sorted(node.users)[1:]:
        nested = [a for a in (*reader.args, *reader.kwargs.values()) if isinstance(a, list | tuple)]
        if any(leaf is node for leaf in _compat.pytree.tree_leaves(nested)):
            return f"ExecuTorch {exir.VERSION} cannot copy a tensor that is in a list or returned"
    return None


def drop_unread_tensors(program: ExportedProgram) -> None:
    """Remove the read-only tensors that nothing reads, so that they never reach the file."""
    specs = inputs(program)
    for node, entry in stored(program).items():
        if not entry.is_used:
            node.graph.erase_node(node)
            specs.pop(node, None)
    program.graph_signature.input_specs = list(specs.values())
    read = {spec.target for spec in specs.values()}
    for table in (program.state_dict, program.constants):
        for name in table.keys() - read:
            del table[name]
    for body in graphs.bodies(program.graph_module):
        graphs.drop_unread_buffers(body)


def persist_delegated_buffers(program: ExportedProgram) -> None:
    """Move the tagged buffers into the state dict, where compilers such as XNNPACK's put theirs."""
    specs = inputs(program)
    tagged = {spec.target for node, spec in specs.items() if meta.TAG in node.meta}
    for spec in specs.values():
        if spec.kind == InputKind.BUFFER and not spec.persistent and spec.target in tagged:
            spec.persistent = True
            program.state_dict[str(spec.target)] = program.constants[str(spec.target)]
    # `to_backend` shares this table with the program that it was given.
    _compat.set_constants(
        program, {k: v for k, v in program.constants.items() if k not in program.state_dict}
    )


def restore_invariants(program: ExportedProgram) -> None:
    """Make the signature and the generated code agree with graphs that were edited."""
    _lift_attributes(program)
    for spec, node in outputs(program):
        if isinstance(node, fx.Node) and spec.arg.name and spec.arg.name != node.name:
            spec.arg = copy.copy(spec.arg)
            spec.arg.name = node.name
    for body in graphs.bodies(program.graph_module):
        graphs.drop_unread_buffers(body)
        body.recompile()


def _lift_attributes(program: ExportedProgram) -> None:
    """Turn the top-level tensor `get_attr` nodes into named buffers of the signature."""
    attributes = graphs.tensor_attributes(program.graph_module)
    held = {node for node, spec in inputs(program).items() if spec.kind != InputKind.USER_INPUT}
    first_input = next(node for node in program.graph.nodes if node not in held)
    lifted: dict[object, fx.Node] = {}
    for node, tensor in attributes.items():
        if node.target not in lifted:
            name = graphs.attribute_name(node)
            while name in program.state_dict or name in program.constants:
                name += "_"
            spec = InputSpec(InputKind.BUFFER, TensorArgument(""), name, persistent=False)
            lifted[node.target] = new = add_input(program, name, spec, first_input)
            new.meta.update(node.meta, val=fakes.fake(tensor, program.graph))
            program.constants[name] = tensor.detach()
        node.replace_all_uses_with(lifted[node.target])
    for node in attributes:
        program.graph.erase_node(node)
