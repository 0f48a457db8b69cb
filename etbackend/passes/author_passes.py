"""The ExecuTorch passes that a user gives to `lower`, or that a backend lists."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from etbackend._compat import exir
from etbackend._ir import watching
from etbackend.errors import EtBackendError, summary
from etbackend.passes.runner import Method, Pass, each_method


def author_passes(passes: Sequence[Callable[..., Any]]) -> Pass:
    """Return one pass that runs them all, so each finds the graph as the one before it left it."""

    def your_passes(method: Method) -> None:
        waiting = [getattr(given, "__name__", type(given).__name__) for given in passes]

        def show(module: fx.GraphModule) -> PassResult:
            watching.show(waiting.pop(0), {method.name: module})
            return PassResult(module, False)

        steps = [step for given in passes for step in (given, show)]
        try:
            method.program = exir.transform(method.program, *steps)
        except Exception as error:
            what = f"{waiting[0]} failed" if waiting else "The result is not a valid program"
            cause = summary(error.__cause__ or error)
            raise EtBackendError(f"{what} ({cause}). Fix the pass, or leave it out.") from error

    return each_method(your_passes, calls_author=True)
