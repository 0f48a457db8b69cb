"""Training mode: refusing it, or going from it to a program for inference and back."""

from torch import fx, nn
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._ir import binding, graphs, programs, tensors
from etbackend.errors import EtBackendError, warn
from etbackend.fx.attributes import share_copy
from etbackend.lowering import capture, exporting
from etbackend.quantization import batches


def export_for_inference(module: fx.GraphModule) -> ExportedProgram:
    """Export at the inputs that `module` was traced with, as if it had been in eval mode."""
    inputs = module.graph.find_nodes(op="placeholder") if isinstance(module, fx.GraphModule) else []
    structure = _compat.input_spec(module)
    if structure is None or not all("val" in node.meta for node in inputs):
        raise EtBackendError(
            "The quantizer takes what torch.export.export(model, args).module() returns."
        )
    module = share_copy(module)
    if _leave_training(module):
        warn(
            "The model was exported in training mode. It will train as it is deployed: without "
            "dropout, and with its batch norms at their running statistics. Start from a trained "
            "model, and export it in eval mode."
        )
    vals = [node.meta["val"] for node in inputs]
    args, kwargs = structure.unflatten([tensors.example(val, is_zero=True) for val in vals])
    shapes = exporting.dynamic_shapes_like(vals, args, kwargs)
    return capture.capture_one(module, args, kwargs, shapes)


def trainable(
    module: fx.GraphModule, edge: ExportedProgram, original: fx.GraphModule
) -> fx.GraphModule:
    """Make parameters of the weights that were computed from some, and let the batch size vary.

    Args:
        edge: The program that `module` was made of.
    """
    trained = {
        name for name, p in original.named_parameters(remove_duplicate=False) if p.requires_grad
    }
    computed = {e.name for e in programs.stored(edge).values() if e.origins & trained}
    for node, tensor in graphs.tensor_attributes(module).items():
        if node.target in computed and tensor.is_floating_point() and not tensor.requires_grad:
            path, _, name = str(node.target).rpartition(".")
            delattr(module.get_submodule(path), name)
            module.get_submodule(path).register_parameter(name, nn.Parameter(tensor))
    batches.let_vary(module)
    return module


def refuse_training(program: ExportedProgram) -> None:
    if node := next(filter(_is_training, graphs.operators(program.graph_module)), None):
        raise EtBackendError(
            f"{graphs.module_path(node) or graphs.op_name(node)!r} is in training mode, so its "
            "numbers are not those of the deployed model. Call model.eval() first."
        )


def _is_training(node: fx.Node) -> bool:
    """Whether it is a dropout, or a batch norm with running statistics, in training mode."""
    family = graphs.family(node)
    given = binding.arguments(node) if family else {}
    if "dropout" in family:
        return bool(given.get("train") and given.get("p"))
    return "batch_norm" in family and bool(given.get("running_mean") and given.get("training"))


def _leave_training(module: fx.GraphModule) -> bool:
    """Return whether anything was in training mode."""
    found = list(filter(_is_training, module.graph.nodes))
    for node in found:
        name = "train" if "train" in binding.arguments(node) else "training"
        binding.set_argument(node, name, False)
    for counter in module.graph.find_nodes(op="get_attr"):
        if str(counter.target).endswith("num_batches_tracked"):
            for step in [user for user in counter.users if not user.users]:
                module.graph.erase_node(step)
    module.recompile()
    return bool(found)
