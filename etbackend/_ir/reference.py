"""Runs a lowered program in PyTorch, with each delegate replaced by the graph that it was given."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.delegate import executorch_call_delegate
from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import programs
from etbackend.errors import EtBackendError

Observer = Callable[[fx.Node, Any], Any]
"""Sees the result of each top-level node, and returns the value to go on with."""


def as_calls(calls: object) -> list[tuple[Any, ...]]:
    """Return the calls to make, from one tuple of inputs or a list of them."""
    sequence = [calls] if isinstance(calls, tuple) else calls
    if not isinstance(sequence, list) or {type(call) for call in sequence} != {tuple}:
        raise EtBackendError(
            "`calls` is a tuple of inputs, such as (x,), or a list of such tuples."
        )
    return sequence


class Reference:
    """One program with its state, ready to be called several times."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.stored = programs.stored(program)
        self.state = {e.name: e.tensor.detach() for e in self.stored.values() if e.mutated}
        self.delegates: dict[Any, Reference] = {}
        self.delegate_calls: dict[Any, list[Sequence[Any]]] = defaultdict(list)

    def __call__(self, inputs: Sequence[Any], observe: Observer | None = None) -> list[Any]:
        given = iter(inputs)
        values = [
            self.state.get(entry.name, entry.tensor) if entry else next(given)
            for entry in map(self.stored.get, programs.inputs(self.program))
        ]
        with torch.no_grad():
            results = _Interpreter(self.program.graph_module, self, observe).run(*values)
        outputs = []
        for spec, result in zip(self.program.graph_signature.output_specs, results, strict=True):
            if spec.kind in programs.RETURNED:
                outputs.append(result)
            elif spec.kind in programs.STATE_UPDATES:
                self.state[str(spec.target)] = result
        return outputs

    def call_delegate(self, delegate: Any, *inputs: Any) -> list[Any]:
        if delegate not in self.delegates:
            self.delegates[delegate] = Reference(delegate.original_module)
        self.delegate_calls[delegate].append(inputs)
        return self.delegates[delegate](inputs)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, owner: Reference, observe: Observer | None) -> None:
        super().__init__(module)
        self.owner, self.observe = owner, observe
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        return self.observe(n, result) if self.observe else result

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        is_body = isinstance(found, fx.GraphModule)
        return _Interpreter(found, self.owner, None).run if is_body else found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is executorch_call_delegate:
            return self.owner.call_delegate(*args)
        if target is torch.ops.higher_order.cond:
            condition, if_true, if_false, operands = args
            return (if_true if condition else if_false)(*operands)
        return super().call_function(target, args, kwargs)
