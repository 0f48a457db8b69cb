"""Proves that what a method changes in Python cannot alter a later call, or refuses the model.

A method is exported twice: as a first call, and after two calls of the one that makes the change.
What the second of those leaves as it was has settled, like a flag or a table that is made once.
Whatever it changes again, like a counter, may take any value, so an `Opaque` stands in for it. The
change is harmless if both exports then compute the same.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import programs
from etbackend._ir.attributes import (
    Attribute,
    Path,
    assign,
    attributes,
    containers,
    restoring_arrays,
)
from etbackend._ir.numbering import Numbering
from etbackend.errors import EtBackendError
from etbackend.lowering.effects import python_changes
from etbackend.lowering.opaque import Opaque, lost_state
from etbackend.lowering.request import Request


def refuse_lost_state(
    earlier: Request,
    changes: Sequence[str],
    requests: Sequence[Request],
    export: Callable[[Request], ExportedProgram],
) -> None:
    """Raise unless each of `requests` computes the same after `earlier` has made these changes."""
    change, numbering = f"{earlier.method}() {'; '.join(changes[:3])}", Numbering()

    def results(later: Request, is_first: bool) -> list[Any]:
        calls = _Calls(earlier, later, None if is_first else change)
        inputs = [(each.args, dict(each.kwargs or {})) for each in (earlier, later)]
        program = export(Request(calls, "forward", (torch.zeros(1), *inputs), None, None))
        (start,) = programs.user_inputs(program)[0].users
        return numbering.results(program, start)

    for later in requests:
        try:
            is_same = results(later, is_first=True) == results(later, is_first=False)
        except EtBackendError as error:
            raise lost_state(change) from error
        if not is_same:
            raise lost_state(change)


class _Calls(nn.Module):
    """Calls `later`. Given a `change`, it first leaves the Python state as `earlier` would."""

    def __init__(self, earlier: Request, later: Request, change: str | None) -> None:
        super().__init__()
        self.earlier, self.later = earlier.model, later.model
        self.methods, self.change = (earlier.method, later.method), change

    def forward(self, marker: Tensor, earlier_inputs: Any, inputs: Any) -> list[Any]:
        held = {path: found.value for path, found in self._tensors().items()}
        if self.change:
            self._call_earlier(earlier_inputs, held)
            before, known = attributes(self), containers(self)
            with restoring_arrays(self) as arrays:
                self._call_earlier(earlier_inputs, held)
            unsettled = [*python_changes(before, attributes(self)), *(a.path for a in arrays)]
            assign((each, Opaque(self.change)) for each in self._places(unsettled, before | known))
        marker.zero_()
        results = _call(self.later, self.methods[1], inputs)
        now = self._tensors()
        rebound = [now[p].value for p in held if p in now and now[p].value is not held[p]]
        return [*pytree.tree_leaves(results), *rebound]

    def _call_earlier(self, inputs: Any, held: Mapping[Path, Tensor]) -> None:
        """The program keeps what is rebound in a tensor's place, so that is put back."""
        _call(self.earlier, self.methods[0], inputs)
        assign((found, held[path]) for path, found in attributes(self).items() if path in held)

    def _tensors(self) -> dict[Path, Attribute]:
        found = {p: a for p, a in attributes(self).items() if isinstance(a.value, Tensor)}
        return {p: a for p, a in found.items() if not isinstance(a.value, nn.Parameter)}

    def _places(self, paths: Sequence[Path], known: Mapping[Path, Any]) -> Iterator[Attribute]:
        """Yield what is at each path, or the whole container if it has gained or lost the item."""
        now = attributes(self) | containers(self)
        for path in paths:
            depth = next(n for n in range(len(path), -1, -1) if path[:n] in known or not n)
            depth = next(n for n in range(depth, -1, -1) if path[:n] in now or not n)
            if depth < len(path) and path[depth][0] == "attribute":
                depth += 1
            if found := now.get(path[:depth]):
                yield found


def _call(model: nn.Module, method: str, inputs: Any) -> Any:
    args, kwargs = inputs
    return (model if method == "forward" else getattr(model, method))(*args, **kwargs)
