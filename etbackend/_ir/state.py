"""Where ExecuTorch's handling of mutated tensors gives wrong numbers without saying so."""

from collections.abc import Collection, Iterator, Mapping

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etbackend._ir import graphs, programs


def unsafe_results(program: ExportedProgram) -> Iterator[tuple[int, fx.Node]]:
    """Yield each output that needs a copy of its own, and the placeholder that it aliases.

    ExecuTorch writes new values back one by one at the end, so an alias of a mutated tensor may be
    read after it has changed. It also takes a bare buffer for an update already made in place.
    """
    inputs, outputs = programs.inputs(program), programs.outputs(program)
    written = {spec.target for spec, _ in outputs if spec.kind in programs.MUTATIONS}
    for index, (spec, result) in enumerate(outputs):
        if not isinstance(result, fx.Node):
            continue
        source, is_update = result, spec.kind in programs.MUTATIONS
        while is_update and graphs.op_name(source) == "aten.view_copy.default":
            source = source.all_input_nodes[0]  # It becomes a true view unless it is returned.
        if source not in inputs:
            continue
        name = inputs[source].target or source.name
        if name == spec.target and source is not result:
            continue
        of_input = spec.kind == OutputKind.USER_INPUT_MUTATION
        same_kind = inputs[source].kind == (InputKind.USER_INPUT if of_input else InputKind.BUFFER)
        if name in written or (is_update and same_kind and source is result):
            yield index, source


def shared_state(
    used: Mapping[str, Collection[str]], changed: Mapping[str, Collection[str]]
) -> dict[str, str]:
    """Return the tensors that one method changes and another uses, each with such a writer.

    Both arguments give the names of tensors by method, since ExecuTorch matches state by name.
    """
    return {
        name: writer
        for writer, names in changed.items()
        for name in names
        if any(name in used[method] for method in used if method != writer)
    }
