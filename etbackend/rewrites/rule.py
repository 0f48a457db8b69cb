"""A rule: one operator, said again in plain PyTorch."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from etbackend import _compat
from etbackend._compat import OpOverload, pytree
from etbackend._ir.binding import bind
from etbackend.backend.operators import resolve

Arguments = dict[str, Any]
"""Every argument of an operator's schema, by name and in order."""

WIDE = (torch.float32, torch.float64)
LONG_RANGE = (*WIDE, torch.bfloat16)
FLOATS = (*LONG_RANGE, torch.float16)
NUMBERS = (*FLOATS, torch.int32, torch.int64)
ANY = ()
_SELECTORS = {"index", "indices", "condition"}


class Declined(Exception):
    """A rule does not apply to this call. A message is a reason that the user should hear."""


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise Declined(reason)


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Any]
    """Takes the operator's arguments, and returns its results. It may leave out the later ones."""
    operators: frozenset[str] = frozenset()
    dtypes: Collection[torch.dtype] = ANY
    """Those in which it is as good as the operator. All the operands must have the same one."""
    limit: str = ""
    """Where it is not as good. In float, such a rule is used only if the author names it."""
    adapts: bool = False
    """Whether it only fits a call to a check, and so is of no use for an undeclared operator."""
    reads_values: bool = False
    """Whether it needs the values of float constants. Those of indices and numbers are given."""
    in_integers: bool = False
    """Whether it is right only for operands that are quantized, and so finite and not tiny."""
    adds_an_offset: bool = False
    """Whether it rounds at the size of 1, which is more than a step of a result that is faint."""
    needs_nan: bool = False
    """Whether it gives a plain number for NaN on a chip whose `exp` loses it, as XNNPACK's."""
    is_general: bool = False
    """Whether `function` takes the operator and its `Arguments`, since it serves several."""
    tolerance: float | None = None
    finite_only: bool = False
    is_authors: bool = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", repr(self.function))

    def apply(self, op: OpOverload | None, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return the results, or raise `Declined`. With no `op`, the arguments go by name."""
        operands = [value for name, value in arguments.items() if name not in _SELECTORS]
        dtypes = {x.dtype for x in pytree.tree_leaves(operands) if isinstance(x, Tensor)}
        require(self.dtypes == ANY or (len(dtypes) == 1 and dtypes.pop() in self.dtypes))
        if op is None:
            results = self.function(**arguments)
        elif self.is_general:
            results = self.function(op, dict(arguments))
        else:
            args, kwargs = _fit(self.function, op, arguments)
            results = self.function(*args, **kwargs)
        require(results is not NotImplemented)
        return tuple(results) if isinstance(results, list | tuple) else (results,)


def rule(
    *operators: str, dtypes: Collection[torch.dtype] = FLOATS, **options: Any
) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function. Its docstring goes into the docs' table."""
    return lambda function: Rule(function, resolve(operators), dtypes, **options)


def general(*operators: str, **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    return rule(*operators, is_general=True, **options)


def _fit(
    function: Callable[..., Any], op: OpOverload, arguments: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Give `function` the arguments that it takes. The others must have their defaults."""
    parameters = inspect.signature(function).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    room = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    defaults, args, kwargs = bind(op, (), {}), list[Any](), {}
    for parameter in _compat.schema(op).arguments:
        name, value = parameter.name, arguments[parameter.name]
        has_room = len(args) < room or inspect.Parameter.VAR_POSITIONAL in kinds
        if has_room and not parameter.kwarg_only:
            args.append(value)
        elif name in parameters or inspect.Parameter.VAR_KEYWORD in kinds:
            kwargs[name] = value
        elif not parameter.has_default_value():
            raise TypeError(f"it has no parameter for `{name}`")
        else:
            require(not isinstance(value, Tensor) and value == defaults[name])
    return args, kwargs
