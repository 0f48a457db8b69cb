from torch.export import ExportedProgram

from etbackend._ir import graphs, programs
from etbackend._ir.constants import Constant, Store


def store_views(program: ExportedProgram) -> None:
    """Make a constant of each view of one, since ExecuTorch cannot emit those for a `.ptd`.

    The file has equal bytes once.
    """
    store = Store([program])
    known = {n: Constant.stored(e) for n, e in programs.stored(program).items() if not e.is_state}
    for node in program.graph.find_nodes(op="call_function", target=graphs.VIEW):
        if node.args[0] in known and node not in graphs.results(program.graph):
            shape = [int(size) for size in node.meta["val"].shape]
            viewed = Constant.call(graphs.VIEW, known[node.args[0]], shape)
            held = store.hold(viewed, node, viewed.name("_viewed"))
            known[held] = viewed
            node.replace_all_uses_with(held)
            program.graph.erase_node(node)
