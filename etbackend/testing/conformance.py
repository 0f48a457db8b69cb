"""`Conformance` and `check`: run cases against a backend, from a process that it cannot harm."""

import io
import multiprocessing
import pickle
import platform
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any, Self

from etbackend import _progress
from etbackend.errors import EtBackendError, summary
from etbackend.testing.results import WRONG, Report, Result

ROUTES = ("lower", "to_backend", "to_edge_transform_and_lower")
"""The ways to lower a case."""

_SERVE = """
import os, sys
sys.path[:] = sys.argv[2:]
from etbackend.testing.supervisor import serve
serve(int(sys.argv[1]))
os._exit(0)
"""


@dataclass(frozen=True)
class Settings:
    """What the other processes are told."""

    backend: str | bytes
    """A name, or a pickle."""
    files: dict[str, str]
    """The source file of each module that the pickle names."""
    route: str
    native: bool
    timeout: float
    tolerance: float | None
    quantize: bool = True


class Conformance:
    """Runs cases against one backend. Its processes start on first use and last until `close`.

    Args:
        backend: A `Backend`, a partitioner, a class or function that returns one, a
            `BackendDetails` subclass, an import path, or an entry point.
        route: How to lower: `lower`, `to_backend` or `to_edge_transform_and_lower`.
        native: Run the backend's C++ sources rather than its Python `load`.
        timeout: The seconds that lowering or running one case may take before it is a hang.
        tolerance: As for `etbackend.compare`.
        quantize: Quantize each case, if the backend has integer operators. Turn it off to test
            the float operators of one that has both.
    """

    def __init__(
        self,
        backend: Any,
        *,
        route: str = "lower",
        native: bool = False,
        timeout: float = 120,
        tolerance: float | None = None,
        quantize: bool = True,
    ) -> None:
        if route not in ROUTES:
            raise EtBackendError(f"There is no route {route!r}. Choose from {', '.join(ROUTES)}.")
        if not 0 < timeout <= 1e6:
            raise EtBackendError(
                f"The timeout must be above 0 and at most 1e6 seconds, not {timeout}."
            )
        if tolerance is not None and not 0 <= tolerance < float("inf"):
            raise EtBackendError(f"The tolerance must be a number from 0 up, not {tolerance}.")
        named = getattr(backend, "__name__", type(backend).__name__)
        self._name = backend if isinstance(backend, str) else named
        self._settings = Settings(*_describe(backend), route, native, timeout, tolerance, quantize)
        self._stop: Any = None

    def names(self, suite: str = "default", only: str | Iterable[str] = ()) -> list[str]:
        """Return the cases of one of the `SUITES`.

        Args:
            only: Groups, cases or shell patterns to keep.
        """
        return self._ask("names", suite, only if isinstance(only, str) else tuple(only))

    def run(self, name: str) -> Result:
        """Lower one case, judge who owns its tensors, and run it in ExecuTorch's runtime."""
        return self._ask("run", name)

    def check(
        self,
        suite: str = "default",
        only: str | Iterable[str] = (),
        on_result: Callable[[Result], object] | None = None,
    ) -> Report:
        """Run every case that `names` returns, and give each result to `on_result` as it comes."""
        results: list[Result] = []
        with _progress.showing("etbackend check"):
            names = self.names(suite, only)
            for name in names:
                wrong = sum(result.outcome == WRONG for result in results)
                _progress.report(f"{len(results) + 1} of {len(names)}, {wrong} wrong: {name}")
                results.append(self.run(name))
                if on_result:
                    on_result(results[-1])
        reached = {name for result in results for name in result.reached}
        unreached = tuple(name for name in self._ask("declarations") if name not in reached)
        if only:  # Nobody asked about the other operators.
            groups = {name.partition("/")[0] for name in names}
            unreached = tuple(name for name in unreached if re.split("[+/]", name)[0] in groups)
        settings = self._settings
        return Report(self._name, settings.route, settings.native, tuple(results), unreached)

    def close(self) -> None:
        if self._stop is not None:
            self._stop()
            self._stop = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        if platform.system() == "Windows":
            raise EtBackendError(
                "Conformance cannot run on Windows: it forks its workers, and runs the backend. "
                "Run it under WSL, or on Linux or macOS."
            )
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        process = _launch(theirs, self._log)
        theirs.close()
        self._stop = weakref.finalize(self, _end, process, self._connection, self._log)
        self._connection.send(self._settings)

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            if self._stop is None:
                self._start()
            self._connection.send((method, args))
            answer = self._connection.recv()
        except (EOFError, ConnectionError) as error:
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise EtBackendError(
                f"The process that runs the cases ended ({last or 'it printed nothing'}). "
                "Check that torch and executorch import, and that memory did not run out."
            ) from error
        except BaseException:
            self.close()  # Its answer would otherwise be taken for that of the next question.
            raise
        if isinstance(answer, EtBackendError):
            raise answer
        return answer


def check(
    backend: Any, suite: str = "default", only: str | Iterable[str] = (), **options: Any
) -> Report:
    """Run a suite against a backend. `options` are those of `Conformance`."""
    with Conformance(backend, **options) as conformance:
        return conformance.check(suite, only)


def _launch(connection: Connection, log: IO[bytes]) -> subprocess.Popen[bytes]:
    descriptor = connection.fileno()
    command = [sys.executable, "-c", _SERVE, str(descriptor), *map(str, sys.path)]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[descriptor]
    )


def _end(process: subprocess.Popen[bytes], connection: Connection, log: IO[bytes]) -> None:
    process.terminate()
    process.wait()
    connection.close()
    log.close()


class _Pickler(pickle.Pickler):
    """Notes where each class and function comes from."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.files: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        module = getattr(value, "__module__", None) if hasattr(value, "__qualname__") else None
        if module == "__main__":
            raise pickle.PicklingError(f"{value.__qualname__} is defined in a script or a notebook")
        if module and (file := getattr(sys.modules.get(module), "__file__", None)):
            self.files[module] = file
        return NotImplemented


def _describe(backend: Any) -> tuple[str | bytes, dict[str, str]]:
    if isinstance(backend, str):
        return backend, {}
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(backend)
    except Exception as error:
        raise EtBackendError(
            f"The backend cannot be sent to another process ({summary(error)}). Define it at the "
            "top level of a module, and pass the class or 'module:name'."
        ) from error
    return buffer.getvalue(), pickler.files
