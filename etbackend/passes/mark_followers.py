from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, meta, programs, quantization, traits


def mark_followers(program: ExportedProgram) -> None:
    """Give each reader its own dequantize, and mark what each such node must stay with.

    Then only integers cross between a delegate and the host.
    """
    stored = programs.stored(program)
    weights: set[fx.Node] = set()
    followers = []
    for node in graphs.operators(program.graph_module):
        inputs = node.all_input_nodes
        is_move = traits.has(node, traits.Trait.MOVEMENT) and graphs.is_float(node)
        if quantization.is_quantize(node) and all(arg in stored for arg in inputs[1:]):
            node.meta[meta.FOLLOWS] = "producer"
        elif quantization.is_dequantize(node):
            followers.append(node)
            if inputs[0] in stored:
                weights.add(node)
        elif is_move and inputs[0] in weights:
            followers.append(node)  # A transposed or sliced weight is still a weight.
            weights.add(node)
    for node in reversed(followers):
        node.meta[meta.FOLLOWS] = "reader"
        graphs.copy_for_each_reader(node)
