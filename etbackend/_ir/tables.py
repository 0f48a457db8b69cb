"""The operator `etbackend.table`: any function of one tensor, as the steps that compute it.

The steps are JSON, so that an exported program and a blob can hold them. Each is an operator's
name and its arguments. Among those, `{"value": 0}` is the operand, `{"value": n}` the result of
step n, and `{"constant": 2.0}` a tensor of one number. Where no backend takes the operator, it is
decomposed into its steps again.
"""

import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from etbackend._ir import traits
from etbackend.errors import EtBackendError

NAME = "etbackend.table.default"
Step = tuple[str, Mapping[str, Any]]


def value(number: int) -> dict[str, int]:
    return {"value": number}


def constant(number: float) -> dict[str, float]:
    return {"constant": number}


def is_plain(argument: object) -> bool:
    """Whether a step can hold this argument as it is."""
    return isinstance(argument, bool | int | float | str | None)


def encode(steps: Sequence[Step]) -> str:
    return json.dumps(steps)


def function(steps: str) -> Callable[[Tensor], Tensor]:
    """Return what the steps compute. It works in the dtype of its operand."""
    return functools.partial(_evaluate, steps=steps)


def _evaluate(x: Tensor, steps: str) -> Tensor:
    values = [x]

    def resolve(argument: Any) -> Any:
        if not isinstance(argument, dict):
            return argument
        if "value" in argument:
            return values[argument["value"]]
        number = argument["constant"]
        return x.new_full((), number, dtype=torch.bool if isinstance(number, bool) else x.dtype)

    for name, arguments in json.loads(steps):
        if not traits.has(name, traits.Trait.POINTWISE):  # A blob must not name any other code.
            raise EtBackendError(f"A table has no step {name!r}. Quantize the model again.")
        op = operator.attrgetter(name)(torch.ops)
        values.append(op(**{key: resolve(given) for key, given in arguments.items()}))
    return values[-1]


_LIBRARY = torch.library.Library("etbackend", "FRAGMENT")
_LIBRARY.define("table(Tensor input, str steps) -> Tensor", tags=[torch.Tag.pointwise])
_LIBRARY.impl("table", _evaluate, "CompositeImplicitAutograd")
OPERATOR = torch.ops.etbackend.table.default
