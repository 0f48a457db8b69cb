"""Conformance as pytest tests."""

from collections.abc import Callable, Iterable
from typing import Any

from etbackend.testing import results, suites
from etbackend.testing.conformance import Conformance


def conformance_test(
    backend: Any,
    suite: str = "default",
    only: str | Iterable[str] = (),
    *,
    must_delegate: str | Iterable[str] = (),
    **options: Any,
) -> Callable[..., None]:
    """Return a test with one item for each case. Assign it to a name that starts with `test`.

    A wrong case fails. One that is not delegated, or that cannot run at all, is skipped.

    Args:
        must_delegate: Groups, cases or patterns that fail instead of being skipped.
        options: Those of `Conformance`.
    """
    import pytest

    from etbackend.named_backend import NamedBackend

    conformance = Conformance(backend, **options)
    if suite == "opinfo":  # Its samples change the process that imports them.
        names = conformance.names(suite, only)
    else:
        names = suites.names(suite, only, NamedBackend(backend), options.get("quantize", True))
    required = suites.select(names, must_delegate)

    @pytest.mark.parametrize("case", names)
    def test(case: str, request: pytest.FixtureRequest) -> None:
        request.node.parent.addfinalizer(conformance.close)
        result = conformance.run(case)
        if result.outcome == results.MATCHED:
            return
        if result.outcome == results.WRONG or case in required:
            host = ", ".join(result.host_operators) or "nothing"
            pytest.fail(f"{result}\nOn the host: {host}\n{result.log}", pytrace=False)
        pytest.skip(result.detail or result.outcome)

    return test
