"""ExecuTorch's own operator tests, read from its wheel and turned into cases."""

import contextlib
import copy
import functools
import importlib
import itertools
import pkgutil
import unittest
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from etbackend.errors import EtBackendError
from etbackend.testing.case import Builder, Case, build_seeded, seeded

_PACKAGE = "executorch.backends.test.suite.operators"


@functools.cache
def cases() -> dict[str, Builder]:
    """Return one case for each model. A test that has several numbers them from 1."""
    found: dict[str, Builder] = {}
    for module in _modules():
        group = module.__name__.rpartition(".")[2].removeprefix("test_")
        for name, test in vars(module).items():
            if name.startswith("test_") and callable(test):
                count = len(_collect(test))
                for index in range(count):
                    suffix = f"-{index + 1}" if count > 1 else ""
                    key = f"{group}/{name.removeprefix('test_')}{suffix}"
                    found[key] = functools.partial(_pick, test, index)
    return found


def _modules() -> list[ModuleType]:
    try:
        package = importlib.import_module(_PACKAGE)
        names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
        return [importlib.import_module(f"{_PACKAGE}.{name}") for name in names]
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing == "executorch":
            raise EtBackendError(
                "This build of ExecuTorch has no operator suite. Install its wheel."
            ) from error
        raise EtBackendError(
            f"ExecuTorch's operator suite imports {missing!r}, which is not installed. "
            "Install it with pip."
        ) from error


class _Collector:
    """Stands in for the suite's `test_runner` fixture, and keeps the models that it is given."""

    _flow = SimpleNamespace(quantize=False)

    def __init__(self) -> None:
        self.cases: list[Case] = []

    def lower_and_run_model(
        self, model: nn.Module, inputs: Any, dynamic_shapes: Any = None, **options: Any
    ) -> None:
        model, inputs = copy.deepcopy((model, tuple(inputs)))
        self.cases.append(Case(model, [inputs], dynamic_shapes=dynamic_shapes))


def _collect(test: Callable[..., None]) -> list[Case]:
    collector = _Collector()
    for parameters in _parameters(test):
        with seeded(), contextlib.suppress(unittest.SkipTest):
            test(collector, **parameters)
    return collector.cases


def _pick(test: Callable[..., None], index: int) -> Case:
    return build_seeded(lambda: _collect(test)[index])


def _parameters(test: Callable[..., None]) -> Iterator[dict[str, Any]]:
    """Yield each combination of a test's `pytest.mark.parametrize` values."""
    marks = [mark for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    for values in itertools.product(*(mark.args[1] for mark in marks)):
        yield {mark.args[0]: value for mark, value in zip(marks, values, strict=True)}
