"""The `linear` layers of torchao's `quantize_`, which `to_edge` parts from their integers."""

from torch import fx

from etbackend._ir import graphs, quantization
from etbackend.forms.integers import IntegerForm
from etbackend.legalization import idiom_matching
from etbackend.rewrites import idioms
from etbackend.target import Target

_LINEAR = "aten.linear.default"


def decomposed_linears(module: fx.GraphModule, target: Target) -> list[idiom_matching.Match]:
    """Return those that are a product now, if the target takes them in integers only whole."""
    declared = [form.declared for form in target.forms if isinstance(form, IntegerForm)]
    if not declared or _LINEAR not in target.rewriting.whole:
        return []
    if not declared[0].takes_integers(_LINEAR) or declared[0].takes_integers("aten.mm.default"):
        return []
    found = (idiom_matching.matches(node, [idioms.linear]) for node in graphs.operators(module))
    return [match for each in found for match in each if _is_such_a_layer(**match.arguments)]


def _is_such_a_layer(x: fx.Node, weight: fx.Node, bias: fx.Node | None = None) -> bool:
    return quantization.is_intx(weight) and (bias is None or bias.meta["val"].dim() == 1)
