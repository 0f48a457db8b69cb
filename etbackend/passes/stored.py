"""The passes that hold each stored tensor in a way that ExecuTorch can partition and emit."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etbackend._compat import fakes
from etbackend._ir import graphs, meta, programs, tensors
from etbackend._ir.constants import Constant, Store, stored_in
from etbackend.passes.runner import Method

_COPIED = 2 << 20  # Bytes of weights. To copy them all would double the memory that they take.


def register_strays(program: ExportedProgram) -> None:
    """Make buffers of plain tensors, and of mutated parameters, which ExecuTorch never updates."""
    updates = programs.updates(program)
    for node, spec in programs.inputs(program).items():
        # ExecuTorch loses a copy from a buffer into state, but not one from a plain tensor.
        if spec.kind == InputKind.CONSTANT_TENSOR and node not in updates.values():
            spec.kind, spec.persistent = InputKind.BUFFER, False
        elif spec.kind == InputKind.PARAMETER and spec.target in updates:
            spec.kind, spec.persistent = InputKind.BUFFER, True
        # State that was computed from a parameter requires grad, and then cannot be written back.
        if spec.target in updates and node.meta["val"].requires_grad:
            node.meta["val"] = node.meta["val"].detach()
    for result in program.graph_signature.output_specs:
        if result.kind == OutputKind.PARAMETER_MUTATION:
            result.kind = OutputKind.BUFFER_MUTATION
    for name, value in program.constants.items():
        if isinstance(value, Tensor) and value.requires_grad:
            program.constants[name] = value.detach()


def split_uncopyable(program: ExportedProgram) -> None:
    """Give each reader its own placeholder where ExecuTorch would fail to do so itself."""
    names, specs = {node.name for node in program.graph.nodes}, programs.inputs(program)
    for node, entry in programs.stored(program).items():
        if node in specs and not entry.is_state and programs.why_uncopyable(node, names):
            for reader in list(node.users)[1:]:
                copy = programs.add_input(program, entry.name, specs[node], first=node)
                copy.meta.update(node.meta)
                reader.replace_input_with(node, copy)


def fix_attribute_shapes(program: ExportedProgram) -> None:
    """Give each attribute a static fake. Without one, ExecuTorch 1.5 makes its sizes symbolic."""
    for body in graphs.bodies(program.graph_module):
        for node, tensor in graphs.tensor_attributes(body).items():
            node.meta["val"] = fakes.fake(tensor, program.graph)


def store_views(program: ExportedProgram) -> None:
    """Make a constant of each view of one, since ExecuTorch cannot emit those for a `.ptd`.

    The file has equal bytes once.
    """
    store = Store([program])
    known = stored_in(program)
    for node in program.graph.find_nodes(op="call_function", target=graphs.VIEW):
        if node.args[0] in known and node not in graphs.results(program.graph):
            shape = [int(size) for size in node.meta["val"].shape]
            viewed = Constant.call(graphs.VIEW, known[node.args[0]], shape)
            held = store.hold(viewed, node, viewed.name("_viewed"))
            known[held] = viewed
            node.replace_all_uses_with(held)
            program.graph.erase_node(node)


def keep_old_values(methods: Sequence[Method]) -> None:
    """Cut the host's tensors loose from the model, which may be used again before `save`.

    State and the smallest weights are copied. The others get a digest, so that a change shows.
    """
    held = [(m.program, entry) for m in methods for entry in programs.stored(m.program).values()]
    held.sort(key=lambda pair: (not pair[1].is_state, pair[1].tensor.nbytes))
    copies: dict[object, Tensor] = {}
    room = _COPIED
    for program, entry in held:
        key = tensors.identity(entry.tensor)
        if key not in copies and (entry.is_state or entry.tensor.nbytes <= room):
            copies[key] = _copy(entry.tensor)
            room -= 0 if entry.is_state else entry.tensor.nbytes
        if key in copies:
            programs.replace_tensor(program, entry, copies[key])
        else:  # A tensor of its own, which an assignment to the model's `.data` does not reach.
            programs.replace_tensor(program, entry, entry.tensor.detach())
            entry.node.meta[meta.DIGEST] = key, tensors.digest(entry.tensor)


def _copy(tensor: Tensor) -> Tensor:
    """Return a copy. Large zeros are NumPy's, which take no memory until they are written."""
    if tensor.nbytes > _COPIED and tensor.is_contiguous() and tensors.is_blank(tensor):
        zeros = torch.from_numpy(np.zeros(tensor.nbytes, np.uint8))
        return zeros.view(tensor.dtype).view(tensor.shape)
    return tensor.detach().clone()
