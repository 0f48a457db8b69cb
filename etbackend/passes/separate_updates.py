import torch
from torch import fx
from torch.export import ExportedProgram

from etbackend import _compat


def separate_updates(program: ExportedProgram) -> None:
    """Keep two buffers from ending on one node, which the signature cannot express."""
    copy_, clone = torch.ops.aten.copy_.default, torch.ops.aten.clone.default
    for write in program.graph.find_nodes(op="call_function", target=copy_):
        source = write.args[1]
        if not isinstance(source, fx.Node):
            continue
        op = source.target
        returns = _compat.schema(op).returns if isinstance(op, _compat.OpOverload) else ()
        is_fresh = returns and not returns[0].alias_info
        if not is_fresh or sum(user.target is copy_ for user in source.users) > 1:
            with program.graph.inserting_before(write):
                fresh = program.graph.call_function(clone, (source,))
            fresh.meta["val"] = source.meta["val"]
            write.update_arg(1, fresh)
