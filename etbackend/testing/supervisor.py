"""The process behind a `Conformance`. It imports torch once, and forks the workers from itself.

It never imports the backend or runs an operator, so it has no threads that a fork would lose.
"""

import contextlib
import gc
import importlib
import pickle
import signal
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from etbackend import _compat, _loading, named_backend
from etbackend.errors import EtBackendError, summary
from etbackend.testing import results
from etbackend.testing.conformance import Settings
from etbackend.testing.results import Result
from etbackend.testing.stages import Built, Compiler, Runner
from etbackend.testing.worker import Failure, Worker


class Supervisor:
    """Takes each case through both workers, and decides whose fault a failure is."""

    def __init__(self, settings: Settings) -> None:
        self._timeout, self._is_host = settings.timeout, settings.backend == "host"
        self._compiler = Worker(
            "lowering", lambda: Compiler(_target(settings), settings.route, settings.quantize)
        )
        self._runner = Worker(
            "running", lambda: Runner(_target(settings), settings.native, settings.tolerance)
        )

    def names(self, suite: str, only: Any) -> list[str]:
        return self._compiler.ask("names", suite, only)

    def declarations(self) -> list[str]:
        return self._compiler.ask("declarations")

    def run(self, name: str) -> Result:
        is_own = self._compiler.ask("is_from_declarations", name)
        built, failure = self._attempt(name, delegate=True)
        result = self._verdict(name, built, failure, is_own)
        has_run = result.outcome in (results.MATCHED, results.WRONG)
        return replace(result, reached=built.reached) if has_run else result

    def _verdict(self, name: str, built: Built, failure: Failure | None, is_own: bool) -> Result:
        facts = built.delegates, built.host_operators
        if built.cannot_run:
            return Result(name, results.CANNOT_RUN, detail=built.cannot_run)
        if self._is_host:
            return _of_the_host(name, built, failure)
        if failure and (is_own or not self._fails_anyway(name, built, failure)):
            return Result(name, results.WRONG, failure.fault, failure.detail, *facts, failure.log)
        if built.faults:
            return Result(name, results.WRONG, results.OWNERSHIP, "; ".join(built.faults), *facts)
        outcome = results.CANNOT_RUN if failure else results.MATCHED
        if (built.payload or not failure) and not built.delegates:
            outcome = results.NOT_DELEGATED
        detail = built.left_out
        if failure:
            detail = f"it fails without the backend too: {failure.detail}"
        return Result(name, outcome, None, detail, *facts)

    def stop(self) -> None:
        self._compiler.stop()
        self._runner.stop()

    def _attempt(self, name: str, delegate: bool) -> tuple[Built, Failure | None]:
        built = Built()
        try:
            built = self._compiler.call("build", name, delegate, timeout=self._timeout)
            if not built.payload:
                return built, None
            reason = built.delegates and self._runner.call("why_unavailable", timeout=self._timeout)
            if reason:
                # Who owns its tensors can be judged without the hardware.
                return replace(built, cannot_run=None if built.faults else reason), None
            difference = self._runner.call("run", built.payload, timeout=self._timeout)
        except Failure as failure:
            return built, failure
        return built, Failure(results.MISMATCH, difference) if difference else None

    def _fails_anyway(self, name: str, built: Built, failure: Failure) -> bool:
        """Whether the host alone fails in the same words, as it does when it lacks a kernel."""
        if built.payload and not built.host_operators:
            return False
        _, alone = self._attempt(name, delegate=False)
        return alone is not None and alone.detail == failure.detail


def _of_the_host(name: str, built: Built, failure: Failure | None) -> Result:
    """The host declares nothing, so it is wrong only where it gives a wrong number."""
    facts = built.delegates, built.host_operators
    if failure is None:
        return Result(name, results.MATCHED, None, "", *facts)
    if failure.fault == results.MISMATCH:
        return Result(name, results.WRONG, failure.fault, failure.detail, *facts)
    return Result(name, results.CANNOT_RUN, None, failure.detail, *facts, failure.log)


def _target(settings: Settings) -> named_backend.NamedBackend:
    if isinstance(settings.backend, str):
        return named_backend.NamedBackend(settings.backend)
    for module, file in settings.files.items():
        try:
            importlib.import_module(module)
        except ImportError:  # pytest imports test files under names that are on no path.
            parts = module.split(".")
            _loading.import_file(Path(file), module)
            for depth in range(1, len(parts)):
                sys.modules.setdefault(".".join(parts[:depth]), sys.modules[module])
    try:
        given = pickle.loads(settings.backend)
    except Exception as error:
        raise EtBackendError(
            f"Another process cannot rebuild the backend ({summary(error)}). "
            "Give its import path, as 'module:name'."
        ) from error
    return named_backend.NamedBackend(given)


def serve(descriptor: int) -> None:
    """Answer a `Conformance` until it hangs up."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    _compat.list_composite_operators_once()
    gc.freeze()  # A worker's collections then neither walk nor copy what it inherits.
    connection = Connection(descriptor)
    supervisor = Supervisor(connection.recv())
    with contextlib.suppress(EOFError, ConnectionError, SystemExit):
        try:
            while True:
                method, args = connection.recv()
                try:
                    connection.send(getattr(supervisor, method)(*args))
                except EtBackendError as error:
                    connection.send(EtBackendError(str(error)))
        finally:
            supervisor.stop()
