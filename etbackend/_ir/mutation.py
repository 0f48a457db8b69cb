"""What changes a tensor, and where ExecuTorch's handling of that gives wrong numbers silently."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from etbackend import _compat
from etbackend._ir import graphs, programs

_VIEW = "aten.view_copy.default"  # It becomes a true view, too.


def is_in_place(node: fx.Node) -> bool:
    """Whether an ATen operator writes into its first argument."""
    alias = _first_alias(node)
    return bool(alias and alias.is_write)


def bases(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Return, for each node of an ATen graph, the node in whose memory its value is."""
    found: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        is_alias = _first_alias(node) or graphs.is_getitem(node)
        found[node] = found[node.args[0]] if is_alias else node
    return found


def _first_alias(node: fx.Node) -> Any:
    is_aten = isinstance(node.target, _compat.OpOverload)
    if not is_aten or not node.args or not isinstance(node.args[0], fx.Node):
        return None
    return _compat.schema(node.target).arguments[0].alias_info  # type: ignore[arg-type]


def written(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that an in-place operator changes, directly or through views."""
    return {base for node, base in bases(graph).items() if is_in_place(node)}


def overwritten(node: fx.Node) -> list[fx.Node]:
    """Return the tensors that `node` will change in place. In the graph it returns new ones."""
    name = graphs.op_name(node) if node.op == "call_function" else ""
    if name == "auto_functionalized_v2":
        return list(node.kwargs["_all_bases"])  # type: ignore[arg-type]
    if name != "auto_functionalized":
        return []
    parameters = _compat.schema(node.args[0]).arguments  # type: ignore[arg-type]
    given = [node.kwargs.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [leaf for leaf in _compat.pytree.tree_leaves(given) if isinstance(leaf, fx.Node)]


def memory_owner(node: fx.Node) -> fx.Node:
    while graphs.op_name(node) == _VIEW:
        node = node.all_input_nodes[0]
    return node


def readers(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that read the memory of `node`, through any view of it."""
    views = [memory_owner(node)]
    found: list[fx.Node] = []
    for view in views:
        for user in view.users:
            (views if graphs.op_name(user) == _VIEW else found).append(user)
    return found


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
