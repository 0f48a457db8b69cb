"""Keep quantization's fusions from changing what other nodes read."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.nn import functional as F

from etbackend._ir.attributes import named_tensors
from etbackend._ir.quantization import operator_name
from etbackend.fx import attributes

# What PT2E folds: these batch norms, into these operators.
_ATEN_NORMS = {"aten::batch_norm", "aten::_native_batch_norm_legit_no_training"}
_ATEN_LAYERS = {"aten::linear"} | {
    f"aten::{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)
}

# What prepare_fx fuses: a layer, with the norms and activations that follow it.
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (*_NORMS, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_FOLLOWERS = (*_NORMS, nn.ReLU, nn.LeakyReLU, nn.Tanh)


def isolate_attribute_reads(graph_module: GraphModule) -> GraphModule:
    """Return a copy in which fusing a layer changes nothing for the layer's other readers.

    Call it last, on the graph module that goes to `prepare_fx`, `prepare_pt2e` or their QAT forms.
    Fusion replaces whatever is stored under a name, so this only adds names. No tensor is copied:
    ties hold, and training updates all readers together.
    """
    attributes.require_graph_module(graph_module, "isolate_attribute_reads")
    result = attributes.share_copy(graph_module)
    _separate_module_calls(result)
    _move_reads_out_of_layers(result)
    _separate_folded_operands(result)
    result.recompile()
    return result


def _separate_module_calls(module: GraphModule) -> None:
    """Give a layer a module object of its own for each way in which it will be fused."""
    calls = [node for node in module.graph.nodes if node.op == "call_module"]
    called = {node.target: attributes.fetch(module, node.target) for node in calls}
    # A layer inside another called module also runs there, unfused.
    inner = {id(child) for parent in called.values() for child in list(parent.modules())[1:]}
    variants: dict[int, dict[Hashable, str]] = {}
    for node in calls:
        layer = called[node.target]
        if not isinstance(layer, _LAYERS):
            continue
        targets = variants.setdefault(id(layer), {})
        fusion = _followers(module, node)
        if fusion not in targets:
            if targets or id(layer) in inner:
                name = attributes.free_name(module, f"{node.target}_call".replace(".", "_"))
                attributes.install(module, name, attributes.share_copy(layer))
                node.target = name
            targets[fusion] = node.target
        node.target = targets[fusion]


def _followers(module: GraphModule, node: Node) -> tuple[Hashable, ...]:
    """Describe the chain of nodes that could be fused into `node`."""
    chain: list[Hashable] = []
    while len(node.users) == 1:
        (node,) = node.users
        follower = attributes.fetch(module, str(node.target)) if node.op == "call_module" else None
        if isinstance(follower, _FOLLOWERS):
            chain.append(nn.ReLU if type(follower) is nn.ReLU else id(follower))
        elif node.op == "call_function" and node.target in (F.relu, torch.relu):
            chain.append(node.target)
        else:
            break
    return tuple(chain)


def _move_reads_out_of_layers(module: GraphModule) -> None:
    """Read a called module's tensors from the root, since fusion and conversion replace it.

    It has to be the root. `prepare_fx` traces again and names each tensor by the first place
    where it finds it, and it looks there first.
    """
    called = [
        attributes.fetch(module, n.target) for n in module.graph.nodes if n.op == "call_module"
    ]
    in_layers = {id(t) for layer in called for t in named_tensors(layer).values()}
    persistent = module.state_dict(keep_vars=True)
    aliases: dict[int, str] = {}
    for target, nodes in attributes.tensor_reads(module).items():
        tensor = attributes.fetch(module, target)
        if id(tensor) not in in_layers or not attributes.ancestors(target):
            continue
        if id(tensor) not in aliases:
            name = target.replace(".", "_")
            aliases[id(tensor)] = attributes.add_tensor(
                module, name, tensor, persistent=target in persistent
            )
        for node in nodes:
            attributes.retarget(node, aliases[id(tensor)])


def _separate_folded_operands(module: GraphModule) -> None:
    """Make each batch norm the only reader of the layer, weight and bias that it folds into."""
    layers = []
    for norm in list(module.graph.nodes):
        if operator_name(norm) in _ATEN_NORMS and _is_foldable(layer := norm.args[0]):
            if len(layer.users) > 1:
                with module.graph.inserting_before(norm):
                    private = module.graph.node_copy(layer)
                norm.replace_input_with(layer, private)
                layer = private
            layers.append(layer)
            _shield_next_norms(norm)

    reads = attributes.tensor_reads(module)
    persistent = module.state_dict(keep_vars=True)
    # Backwards, so that of several folded layers the first keeps the name.
    for layer in reversed(layers):
        operands = [node for node in layer.args[1:3] if node is not None]
        for index, operand in enumerate(operands, start=1):
            target = operand.target
            if target not in reads:
                continue
            users = [user for node in reads[target] for user in node.users]
            shared = users != [layer] or layer.args[:3].count(operand) > 1
            # Folding into a layer without a bias stores the new one as "<weight>_bias".
            overwrites = len(operands) == 1 and f"{target}_bias" in reads
            if shared or overwrites:
                tensor: Tensor = attributes.fetch(module, target)
                name = attributes.add_tensor(
                    module, f"{target}_fused", tensor, persistent=target in persistent
                )
                layer.update_arg(index, attributes.read_before(layer, name, like=operand))


def _shield_next_norms(norm: Node) -> None:
    """Keep a second batch norm from meeting the layer, where PT2E would drop it unfolded."""
    for user in list(norm.users):
        if operator_name(user) in _ATEN_NORMS and user.args[0] is norm:
            with norm.graph.inserting_before(user):
                shield = norm.graph.call_function(torch.ops.aten.clone.default, (norm,))
            shield.meta = dict(norm.meta)
            user.update_arg(0, shield)


def _is_foldable(layer: Node) -> bool:
    if operator_name(layer) not in _ATEN_LAYERS:
        return False
    # Beyond two dimensions, a linear layer and a batch norm work along different ones.
    rank = getattr(layer.meta.get("val"), "ndim", 2)
    return rank <= 2 or operator_name(layer) != "aten::linear"
