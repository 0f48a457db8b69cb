from collections.abc import Sequence

from etbackend._ir.constants import Store
from etbackend.legalization.cancel import cancel, worklist
from etbackend.passes.runner import Method
from etbackend.target import integer_rules


def propagate_qdq(methods: Sequence[Method]) -> None:
    """For a backend with integer operators, bring each quantize and dequantize up to its own."""
    wanting = [(m, each) for m in methods for each in m.targets if each and integer_rules(each)]
    store = Store(method.program for method, _ in wanting)
    for method, target in wanting:
        work = worklist(method.program, target, store)
        work.folds_weights = not method.keeps_transposes
        cancel(work, target)
