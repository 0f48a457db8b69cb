"""`@op` and `@pattern`: what a backend takes, said once, on the method that emits it."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from etbackend.backend.graph import Node
from etbackend.backend.operators import Operator, resolve
from etbackend.backend.schemes import RESCALE, TABLE, Scheme
from etbackend.errors import EtBackendError

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Unsupported:
    """A "no" that carries its reason. It is falsy, so `condition or Unsupported("why")` works."""

    reason: str
    nodes: Sequence[Node] = ()
    """From `compile`: the nodes of its graph, or the parts of its patterns, that are to blame."""

    def __bool__(self) -> bool:
        return False


Check = Callable[..., bool | Unsupported]


@dataclass(frozen=True)
class Declaration:
    """One use of `@op` or `@pattern`."""

    steps: tuple[frozenset[str], ...]
    """The operators allowed at each position. `@op` has one position."""
    check: Check | str | None
    """On a class, a check that is a method stands by its name, so a subclass can override it."""
    preserve: bool
    scheme: Scheme | None = None
    emitter: str = ""

    def ask(self, backend: object, node: Node) -> str | None:
        """Return why the check refuses `node`, or None."""
        if self.check is None:
            return None
        check = self.check
        if isinstance(check, str):
            found = inspect.getattr_static(backend, check)  # A function need not take `self`.
            check = found if inspect.isfunction(found) else getattr(backend, check)
        parameters = inspect.signature(check).parameters.values()
        required = [parameter for parameter in parameters if parameter.default is parameter.empty]
        answer = check(backend, node) if len(required) == 2 else check(node)
        return reason_in(answer, f"the check on {type(backend).__name__}.{self.emitter}", node)

    def admits(self, steps: Iterable[Iterable[str]]) -> bool:
        """Whether it allows one of the given operators at each position."""
        steps = list(steps)
        same_length = len(steps) == len(self.steps)
        return same_length and not any(map(frozenset.isdisjoint, self.steps, steps))


def op(
    *operators: Operator,
    check: Check | None = None,
    preserve: bool = True,
    quantized: Scheme | Sequence[Scheme] | None = None,
) -> Callable[[Method], Method]:
    """Declare that the decorated method emits these operators.

    Args:
        operators: Overloads, packets or names.
        check: Called with the `Node`, or with the backend and the node if it takes two
            arguments. Returns True, or False or `Unsupported(reason)` to leave it to the host.
        preserve: Keep the operator whole where ExecuTorch would decompose it.
        quantized: Declare the operator's integer form in this scheme, or in each of a list in order
            of preference. An operator may have one declaration in float, and one for each scheme.
    """
    if not operators:
        raise EtBackendError('@op needs at least one operator, as in @op("aten.relu").')
    return _declare(Declaration((resolve(operators),), check, preserve), quantized)


def pattern(
    *steps: Operator | list[Operator],
    check: Check | None = None,
    quantized: Scheme | Sequence[Scheme] | None = None,
) -> Callable[[Method], Method]:
    """Declare that the decorated method emits a chain of operators, taken whole or not at all.

    Each step is an operator or a list of alternatives, and must be the only reader of the step
    before it. The method and `check` get one `Node`, with the steps in `node.parts`. With
    `quantized`, what enters and leaves the chain is integers, and nothing is rounded inside it.
    """
    if len(steps) < 2:
        raise EtBackendError("@pattern needs at least two steps. For one operator, use @op.")
    return _declare(Declaration(tuple(map(resolve, steps)), check, True), quantized)


def declared_on(method: object) -> tuple[Declaration, ...]:
    return getattr(method, "__etbackend_declarations__", ())


def _declare(declaration: Declaration, quantized: Any) -> Callable[[Method], Method]:
    schemes = [None] if quantized is None else _schemes_in(quantized)
    if any(each and each.operand for each in schemes) and declaration.steps != ({RESCALE},):
        raise EtBackendError(
            "Only RESCALE reads one scheme and writes another. Declare it in an @op of its own."
        )
    has_table = any(TABLE in step for step in declaration.steps)
    if has_table and not all(each and each.is_static for each in schemes):
        raise EtBackendError("A TABLE looks up integers. Declare it with a scheme such as INT8.")
    declared = [replace(declaration, scheme=each) for each in schemes]

    def decorate(method: Method) -> Method:
        vars(method)["__etbackend_declarations__"] = (*declared, *declared_on(method))
        return method

    return decorate


def _schemes_in(quantized: object) -> list[Any]:
    given = list(quantized) if isinstance(quantized, list | tuple) else [quantized]
    if not given or not all(isinstance(each, Scheme) for each in given):
        raise EtBackendError(
            f"`quantized` takes a scheme or a list of them, not {quantized!r}. "
            "Give one such as etbackend.quantization.INT8."
        )
    return list(dict.fromkeys(given))


def reason_in(answer: object, asked: str, subject: Node | None = None) -> str | None:
    """Return the reason in a hook's answer, or None if the answer is yes."""
    if isinstance(answer, Unsupported):
        return str(answer.reason) or f"{asked} gave no reason"
    if answer is None or isinstance(answer, str) or answer is Unsupported:
        about = f" for {subject.op}" if subject else ""
        raise EtBackendError(
            f"{asked} returned {answer!r}{about}. Return True, False or Unsupported(reason)."
        )
    return None if answer else f"{asked} returned False"
