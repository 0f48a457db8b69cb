from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from etbackend._compat import pytree


def use_plain_containers(program: ExportedProgram) -> None:
    """Make inputs and outputs of a kind that the file can describe and every caller can pass.

    A container without a serialized name, such as the result of `x.sort()`, becomes a tuple. A
    string, which export has built into the graph and no binding takes, becomes None.
    """
    calls = program.module_call_graph
    if calls and (signature := calls[0].signature):
        plain = replace(
            signature, in_spec=_plain(signature.in_spec), out_spec=_plain(signature.out_spec)
        )
        calls[0] = replace(calls[0], signature=plain)
    for node in program.graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("val"), str):
            node.meta["val"] = None


def _plain(spec: Any) -> Any:
    if spec is None or _can_be_written(spec):
        return spec
    children = [_plain(child) for child in spec.children()]
    same = pytree.TreeSpec(spec.type, spec.context, children)
    return same if _can_be_written(same) else pytree.TreeSpec(tuple, None, children)


def _can_be_written(spec: Any) -> bool:
    try:
        return bool(pytree.treespec_dumps(spec))
    except (NotImplementedError, TypeError):
        return False
