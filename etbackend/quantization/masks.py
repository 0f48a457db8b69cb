"""Finds the tensors that no scale can hold: those with a mask, an infinity or NaN in them.

Calibration may never use a mask, as when no sample is padded. So they are followed from the huge
constants that they are made of, besides being seen in the data.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import binding, graphs, meta, programs, traits

_REASON = "one of its tensors may hold a mask, an infinity or NaN, which no scale can span"
_MASK = -9_000  # The mildest mask in use is -10,000, to which scores are added.
_DWARFED = 100  # How far such a mask is below all else in its tensor.
_HUGE = 1e30
_PASSING_ON = """add sub mul div where masked_fill cat amax minimum constant_pad_nd full full_like
    scalar_tensor index index_put slice_scatter alias_copy _clone_dim_order _to_dim_order_copy"""


class Watcher(fx.Interpreter):
    """Runs an edge program from its initial state, and notes such tensors."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self.seen: set[fx.Node] = set()
        self._program, self._stored = program, programs.stored(program)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        given = iter(pytree.tree_leaves((args, kwargs)))
        held = map(self._stored.get, programs.inputs(self._program))
        results = self.run(*[entry.tensor if entry else next(given) for entry in held])
        pairs = zip(programs.outputs(self._program), results, strict=True)
        return [result for (spec, _), result in pairs if spec.kind not in programs.MUTATIONS]

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n not in self._stored and _is_unfit(value):
            self.seen.add(n)
        return value


def leave_in_float(program: ExportedProgram, seen: Collection[fx.Node] | None = None) -> None:
    """Keep every operator that makes or reads such a tensor from being quantized.

    Args:
        seen: What a `Watcher` noted, which settles it for whatever is the same on every call.
    """
    stored, unfit = programs.stored(program), set[fx.Node]()
    fixed = {node for node, entry in stored.items() if not entry.is_state}
    for node in program.graph.nodes:
        if node.op == "call_function" and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
        if node in stored:
            is_unfit = _is_unfit(stored[node].tensor.detach())
        elif seen is not None and (node in seen or node in fixed):
            is_unfit = node in seen
        else:
            is_unfit = _passes_on(node, unfit)
        if is_unfit and not _pads_a_maximum(node):
            unfit.add(node)
    touching = {reader for node in unfit for reader in (graphs.producer(node), *node.users)}
    softmaxes = [node for node in touching if graphs.family(node) == "_softmax"]
    # This `where` gives a wholly masked row its zeros.
    touching |= {u for node in softmaxes for u in node.users if graphs.family(u) == "where"}
    for node in filter(meta.is_to_be_quantized, touching):
        meta.leave_in_float(node, _REASON)


def _passes_on(node: fx.Node, unfit: Collection[fx.Node]) -> bool:
    if not graphs.is_float(node):
        return False
    if traits.has(node, traits.Trait.MOVEMENT):
        return node.all_input_nodes[0] in unfit
    if graphs.family(node) not in _PASSING_ON.split():
        return False
    leaves: Sequence[Any] = pytree.tree_leaves((node.args, node.kwargs))
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
    return any(number < _MASK for number in numbers) or any(
        a in unfit for a in node.all_input_nodes
    )


def _is_unfit(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
        return False
    low, high = map(float, value.aminmax())
    return (low < _MASK and -low > _DWARFED * high) or not high < _HUGE


def _pads_a_maximum(node: fx.Node) -> bool:
    """Whether it pads a max pool with minus infinity, for which the least integer can stand."""
    if (
        graphs.family(node) != "constant_pad_nd"
        or binding.arguments(node).get("value") != -math.inf
    ):
        return False
    return all(graphs.family(user).startswith("max_pool") for user in node.users)
