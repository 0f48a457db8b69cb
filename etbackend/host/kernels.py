"""What the host's kernels can run, and what takes the place of those that are wrong."""

from collections import defaultdict
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend._compat import OpOverload, exir
from etbackend._ir import binding, decomposition, graphs, meta, mutation, quantization
from etbackend.host import complex_numbers, resizing, rounding, shapes, special_values, sums
from etbackend.host.correction import Case, Correction

CORRECTIONS = [
    value
    for family in (shapes, complex_numbers, resizing, sums, rounding, special_values)
    for value in vars(family).values()
    if isinstance(value, Correction)
]


def replace_wrong_kernels(program: ExportedProgram) -> None:
    """Compute from other operators what the host's kernel would get wrong."""
    replaced = []
    for node in graphs.operators(program.graph_module):
        if meta.CORRECTED not in node.meta and (correction := correction_for(node)):
            _call_instead(node, correction)
            replaced.append(node)
    decomposition.decompose(replaced)


def correction_for(node: fx.Node) -> Correction | None:
    name = graphs.op_name(node)
    candidates = [each for each in CORRECTIONS if name in each.rule.operators]
    if not candidates or not isinstance(graphs.result_vals(node)[0], Tensor):
        return None
    return next((each for each in candidates if each.when(_case(node))), None)


def _case(node: fx.Node) -> Case:
    named: Any = fx.node.map_arg(binding.arguments(node), graphs.val)
    return Case(named, graphs.result_vals(node)[0])


def _call_instead(node: fx.Node, correction: Correction) -> None:
    op, rule = exir.unwrap(node.target), correction.for_case(_case(node))

    def corrected(*args: Any, **kwargs: Any) -> Any:
        return rule.apply(op, binding.bind(op, args, kwargs))

    corrected.__name__ = f"corrected_{graphs.op_name(node).replace('.', '_')}"
    node.target, node.meta[meta.CORRECTED] = corrected, True


def without_kernel(program: ExportedProgram) -> dict[OpOverload, list[fx.Node]]:
    """Return the host's operators that the installed runtime lacks, each with its nodes.

    Those that saving computes from others do not count, such as torchao's conversions.
    """
    needed = defaultdict(list)
    for node in graphs.operators(program.graph_module):
        op = exir.unwrap(node.args[0] if mutation.overwritten(node) else node.target)
        if isinstance(op, OpOverload) and exir.needs_kernel(op) and not quantization.is_intx(node):
            needed[op].append(node)
    kernels = exir.host_kernels() if needed else set()
    missing = {op: nodes for op, nodes in needed.items() if exir.kernel_name(op) not in kernels}
    return {op: nodes for op, nodes in missing.items() if any(map(_needs_kernel, nodes))}


def _needs_kernel(node: fx.Node) -> bool:
    correction = correction_for(node)
    return correction is None or correction.needs_kernel


def load_host_kernels(program: ExportedProgram) -> None:
    """Load the out variants of the host's quantization operators, which `to_executorch` needs."""
    if any(map(quantization.needs_quantized_kernels, graphs.operators(program.graph_module))):
        exir.load_runtime()
