"""Where ExecuTorch's handling of mutated tensors gives wrong numbers without saying so."""

from collections.abc import Iterator

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etbackend import _compat, _graphs, _programs
from etbackend.backend.operators import canonical


def unsafe_results(program: ExportedProgram) -> Iterator[tuple[int, fx.Node]]:
    """Yield each output that needs a copy of its own, and the placeholder that it aliases.

    ExecuTorch writes new values back one by one at the end, so an alias of a mutated tensor may be
    read after it has changed. It also takes a bare buffer for an update already made in place.
    """
    inputs, specs = _programs.inputs(program), program.graph_signature.output_specs
    written = {spec.target for spec in specs if spec.kind != OutputKind.USER_OUTPUT}
    for index, (spec, result) in enumerate(
        zip(specs, _programs.results(program.graph), strict=True)
    ):
        source = result
        is_update = spec.kind != OutputKind.USER_OUTPUT
        while is_update and canonical(getattr(source, "target", "")) == "aten.view_copy.default":
            source = source.all_input_nodes[0]  # It becomes a true view unless it is returned.
        if not isinstance(source, fx.Node) or source not in inputs:
            continue
        name = inputs[source].target or source.name
        if name == spec.target and source is not result:
            continue
        of_input = spec.kind == OutputKind.USER_INPUT_MUTATION
        same_kind = inputs[source].kind == (InputKind.USER_INPUT if of_input else InputKind.BUFFER)
        if name in written or (is_update and same_kind and source is result):
            yield index, source


def keep_initial_values(program: ExportedProgram) -> None:
    """Have the file carry each state's initial value, unless that is all zeros."""
    for node, entry in _programs.stored(program).items():
        if entry.is_state:
            node.meta[_graphs.KEEP_INITIAL_VALUE] = not _programs.is_blank(entry.tensor)


def overlap(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have an element of memory in common."""
    if _compat.storage_id(one) != _compat.storage_id(other) or not one.numel() or not other.numel():
        return False
    touched = torch.zeros(one.untyped_storage().nbytes(), dtype=torch.bool)

    def footprint(tensor: Tensor) -> Tensor:
        width = tensor.element_size()
        strides = [stride * width for stride in tensor.stride()]
        shape, offset = [*tensor.shape, width], tensor.storage_offset() * width
        return touched.as_strided(shape, [*strides, 1], offset)

    footprint(one).fill_(True)
    return bool(footprint(other).any())
