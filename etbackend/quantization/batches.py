"""A model trains in large batches and is deployed in small ones, but its views have fixed sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from etbackend._ir import graphs, meta
from etbackend.errors import EtBackendError


def let_vary(module: fx.GraphModule) -> None:
    """Leave the batch's size open in each view, if two batches in one then give what each did.

    If they do not, a view or a rewrite has built the size in, and the module refuses any other.
    """
    nodes, inputs = module.graph.nodes, module.graph.find_nodes(op="placeholder")
    views = [node for node in nodes if graphs.family(node) == "view_copy"]
    vals = [node.meta["val"] for node in inputs]
    has_state = any(graphs.family(node) == "copy_" for node in nodes)
    are_static = all(isinstance(x, Tensor) and _is_static(x) for x in vals)
    if has_state or not are_static or not (views or any(map(meta.REWRITTEN.is_on, nodes))):
        return
    before = [view.args for view in views]
    if not _treats_batches_apart(module, vals):
        for view, args in zip(views, before, strict=True):
            view.args = args
        with module.graph.inserting_before(inputs[-1].next):
            for node, val in zip(inputs, vals, strict=True):
                module.graph.call_function(require_batch, (node, val.shape[0]))
    module.recompile()


@fx.node.has_side_effect
def require_batch(x: Tensor, size: int) -> None:
    if x.shape[0] != size:
        raise EtBackendError(
            f"The model, as the backend takes it, has the example's batch of {size} built in, and "
            f"got {x.shape[0]}. Export it at the size that you deploy and train in batches of "
            "that, or export it with a dynamic batch."
        )


class _Opening(fx.Interpreter):
    """Runs a larger batch, and gives each view that it reaches a -1 where the batch goes."""

    def run_node(self, n: fx.Node) -> Any:
        if graphs.family(n) == "view_copy":
            source, sizes = n.all_input_nodes[0], list(n.meta["val"].shape)
            traced, actual = source.meta["val"].shape, self.env[source].shape
            if grown := [dim for dim, size in enumerate(traced) if size != actual[dim]]:
                outside = math.prod(traced[: grown[0]])
                places = [dim for dim in range(len(sizes)) if math.prod(sizes[:dim]) == outside]
                # Sizes of 1 may come first. Only a batch of 1 is itself one of them.
                sizes[places[-1 if traced[grown[0]] > 1 else 0]] = -1
                n.args = source, sizes
        return super().run_node(n)


def _treats_batches_apart(module: fx.GraphModule, vals: Sequence[Tensor]) -> bool:
    def run(inputs: Any) -> Any:
        return _Opening(module).run(*inputs, enable_io_processing=False)

    generator = torch.Generator().manual_seed(0)
    first, second = (
        [torch.rand(val.shape, generator=generator).mul(2).to(val.dtype) for val in vals]
        for _ in range(2)
    )
    try:
        with torch.no_grad():
            together = run(map(torch.cat, zip(first, second, strict=True)))
            apart = list(map(torch.cat, zip(run(first), run(second), strict=True)))
        torch.testing.assert_close(list(together), apart, rtol=1e-3, atol=1e-4)
    except (AssertionError, RuntimeError, IndexError, TypeError):
        return False
    return True


def _is_static(val: Tensor) -> bool:
    return bool(val.dim()) and all(isinstance(size, int) and size for size in val.shape)
