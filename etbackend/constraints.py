"""What export assumed of a method's inputs, as JSON that is saved with it and checked at each call.

A `.pte` has only upper bounds. For each method, the JSON has:

    inputs   for each input: a list of sizes, {"equals": a string}, or null
    ranges   for each symbol: [least, most or null]
    guards   expressions that must be true

A size or a guard is a number, a symbol's name, or [function, argument, ...].
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from etbackend._compat import pytree
from etbackend._ir import programs

KEY = "etbackend.constraints"
"""In the named data of the `.pte`, where other runtimes never look."""

Constraints = dict[str, Any]

# Under sympy's names, each with the text that goes between its arguments.
_FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Add": (" + ", lambda *terms: sum(terms)),
    "Mul": ("*", lambda *factors: math.prod(factors)),
    "FloorDiv": (" // ", operator.floordiv),
    "Mod": (" % ", operator.mod),
    "PythonMod": (" % ", operator.mod),
    "Equality": (" == ", operator.eq),
    "Unequality": (" != ", operator.ne),
    "StrictLessThan": (" < ", operator.lt),
    "LessThan": (" <= ", operator.le),
    "StrictGreaterThan": (" > ", operator.gt),
    "GreaterThan": (" >= ", operator.ge),
}


def of(
    program: ExportedProgram, dynamic_shapes: Any = None, aten: ExportedProgram | None = None
) -> Constraints | None:
    """Return a program's constraints, or None if the `.pte` says it all.

    Args:
        aten: The program before `to_edge`, which with torch 2.13 raises each minimum to 2.
    """
    vals = programs.input_vals(program)
    sizes: list[Any] = [size for val in vals if isinstance(val, Tensor) for size in val.shape]
    nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    symbols = {symbol for node in nodes for symbol in node.expr.free_symbols}
    if not nodes and not any(isinstance(val, str) for val in vals):
        return None
    is_exact = _minimums_are_the_users(dynamic_shapes)
    ranges = {}
    for symbol in sorted(symbols, key=str):
        limits = program.range_constraints.get(symbol) or nodes[0].shape_env.var_to_range[symbol]
        least = int(limits.lower)
        if least == 2:
            least = int((aten or program).range_constraints.get(symbol, limits).lower)
        least = least if least != 2 or is_exact else 0
        ranges[str(symbol)] = [least, int(limits.upper) if limits.upper.is_Integer else None]
    guards = (
        [nodes[0].shape_env.replace(g.expr) for g in nodes[0].shape_env.guards] if nodes else []
    )
    encoded = [_encode(g) for g in guards if g.free_symbols <= symbols and _is_the_models(g)]
    return {
        "inputs": list(map(_input, vals)),
        "ranges": ranges,
        "guards": list(filter(None, encoded)),
    }


def _minimums_are_the_users(dynamic_shapes: Any) -> bool:
    """For `Dim.AUTO` and `Dim.DYNAMIC` export reports a minimum of 2, but 0 and 1 work as well."""
    dims = [dim for dim in pytree.tree_leaves(dynamic_shapes) if hasattr(dim, "min")]
    hints = [dim for dim in dims if not isinstance(dim, Dim) and dim != Dim.STATIC]
    return bool(dims) and all((hint.min or 0) >= 2 for hint in hints)


def _is_the_models(guard: Any) -> bool:
    """Tell the model's conditions from torch's idle ones, about strides and sizes of 1."""
    if not guard.is_Relational:
        return False
    compares_sizes = guard.lhs.is_Symbol and guard.rhs.is_Symbol and guard.rel_op != "!="
    return guard.rel_op == "==" or compares_sizes or "Mod(" in str(guard)


def _input(val: Any) -> Any:
    if isinstance(val, Tensor):
        return [size if isinstance(size, int) else _encode(size.node.expr) for size in val.shape]
    return {"equals": val} if isinstance(val, str) else None


def _encode(expression: Any) -> Any:
    """Return None for an expression that the format lacks."""
    if expression.is_Integer or expression.is_Symbol:
        return int(expression) if expression.is_Integer else str(expression)
    encoded = [type(expression).__name__, *map(_encode, expression.args)]
    return encoded if encoded[0] in _FUNCTIONS and None not in encoded else None


def unbounded(constraints: Constraints) -> str | None:
    """Return the first dimension of an input whose size has no maximum."""
    for index, sizes in enumerate(constraints["inputs"]):
        for dim, size in enumerate(sizes if isinstance(sizes, list) else ()):
            if any(constraints["ranges"][name][1] is None for name in _symbols(size)):
                return f"dimension {dim} of input {index}"
    return None


def violation(constraints: Constraints, inputs: Sequence[Any]) -> str | None:
    """Return the first way in which inputs of the right dtypes and ranks break the constraints."""
    sizes = []
    for index, (wanted, given) in enumerate(zip(constraints["inputs"], inputs, strict=True)):
        if isinstance(wanted, dict) and not (isinstance(given, str) and given == wanted["equals"]):
            return f"Input {index} must be {wanted['equals']!r}, not {given!r}"
        if isinstance(wanted, list):
            pairs = enumerate(zip(wanted, given.shape, strict=True))
            sizes += [(f"dimension {dim} of input {index}", *pair) for dim, pair in pairs]
    values: dict[str, int] = {}
    origins: dict[str, str] = {}
    for where, expression, size in sorted(sizes, key=lambda entry: not isinstance(entry[1], str)):
        unknown = set(_symbols(expression)) - values.keys()
        if len(unknown) == 1 and (name := unknown.pop()):
            origins[name] = where if expression == name else "n"
            if problem := _solve(name, expression, size, values, constraints["ranges"][name]):
                return f"The size of {where} must be {problem}, not {size}"
        elif not unknown and expression is not None and _value(expression, values) != size:
            why = "" if isinstance(expression, int) else f" ({_text(expression, origins)})"
            return f"The size of {where} must be {_value(expression, values)}{why}, not {size}"
    for guard in constraints["guards"]:
        if values.keys() >= set(_symbols(guard)) and not _value(guard, values):
            return f"Export assumed that {_text(guard, origins)}"
    return None


def _solve(
    name: str, expression: Any, size: int, values: dict[str, int], limits: Any
) -> str | None:
    """Give a symbol its value, from a size such as `2*n + 1`, or say what that size must be."""
    start, one, two = (_value(expression, {**values, name: n}) for n in range(3))
    step, (least, most) = one - start, limits
    if step <= 0 or two - one != step:
        return None
    values[name], rest = divmod(size - start, step)
    if rest:
        return _text(expression, {name: "n"}) + " for a whole number n"
    if values[name] < least:
        return f"at least {start + step * least}"
    return f"at most {start + step * most}" if most is not None and values[name] > most else None


def _symbols(expression: Any) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif isinstance(expression, list):
        for argument in expression[1:]:
            yield from _symbols(argument)


def _value(expression: Any, values: Mapping[str, int]) -> Any:
    if isinstance(expression, list):
        return _FUNCTIONS[expression[0]][1](*(_value(part, values) for part in expression[1:]))
    return values[expression] if isinstance(expression, str) else expression


def _text(expression: Any, names: Mapping[str, str], outermost: bool = True) -> str:
    if not isinstance(expression, list):
        return names.get(expression, str(expression))
    text = _FUNCTIONS[expression[0]][0].join(_text(part, names, False) for part in expression[1:])
    return text if outermost else f"({text})"
