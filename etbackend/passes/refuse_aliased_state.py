from dataclasses import replace

from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat, validation
from etbackend._ir import graphs, programs


def refuse_aliased_state(methods: dict[str, ExportedProgram]) -> None:
    """Refuse state that overlaps another tensor. Only in ATen do they still share memory."""
    entries = []
    for program in methods.values():
        written = _written(program.graph)
        entries += [replace(e, mutated=n in written) for n, e in programs.stored(program).items()]
    validation.refuse(validation.aliased_state(entries))


def _written(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that an in-place operator changes, directly or through views."""
    base: dict[fx.Node, fx.Node] = {}
    written = set()
    for node in graph.nodes:
        if node.args and isinstance(first := node.args[0], fx.Node):
            is_aten = isinstance(node.target, _compat.OpOverload)
            alias = _compat.schema(node.target).arguments[0].alias_info if is_aten else None
            if alias or graphs.is_getitem(node):
                base[node] = base.get(first, first)
            if alias and alias.is_write:
                written.add(base[node])
    return written
