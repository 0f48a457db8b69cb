"""An object in a child process, which is replaced whenever it crashes or hangs."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from etbackend.errors import EtBackendError, summary
from etbackend.testing.results import CRASH, ERROR, HANG

_START_SECONDS = 600  # Starting may compile C++.
_LOG_BYTES = 6000


class Failure(Exception):
    """A call that raised, crashed or hung."""

    def __init__(self, fault: str, detail: str, log: str = "") -> None:
        super().__init__(detail)
        self.fault, self.detail, self.log = fault, detail, log


class Worker:
    """Calls methods of `make()` in a fork of this process, so that a restart imports nothing."""

    def __init__(self, doing: str, make: Callable[[], object]) -> None:
        self._doing, self._make = doing, make
        self._process: Any = None
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def start(self) -> None:
        if self._process is not None:
            return
        self._connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._serve, args=[theirs])
        self._process.start()
        theirs.close()
        try:
            self._receive(_START_SECONDS)
        except Failure as failure:
            self.stop()
            raise _fatal(failure) from failure

    def call(self, method: str, *args: Any, timeout: float = _START_SECONDS) -> Any:
        if self._process is not None and not self._process.is_alive():
            self.stop()
        self.start()
        self._log.seek(0)  # The child writes from this position too.
        self._log.truncate()
        self._connection.send((method, args))
        return self._receive(timeout)

    def ask(self, method: str, *args: Any) -> Any:
        """Make a call whose failure is the user's to fix, and no verdict on a case."""
        try:
            return self.call(method, *args)
        except Failure as failure:
            raise _fatal(failure) from failure

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            os.kill(self._process.pid, signal.SIGUSR1)  # It prints where it is stuck.
            self._process.join(0.5)
            self.stop()
            raise Failure(HANG, f"still {self._doing} after {timeout:g} s", self._printed())
        try:
            succeeded, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            self.stop()
            how = f"exited with {code}"
            if code < 0:
                how = f"was killed by {signal.Signals(-code).name}"
            detail = f"the process {how} while {self._doing}"
            raise Failure(CRASH, detail, self._printed()) from None
        if not succeeded:
            raise Failure(ERROR, answer, self._printed())
        return answer

    def _printed(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self._log.read().decode(errors="replace")

    def _serve(self, connection: Connection) -> None:
        self._connection.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in (1, 2):
            os.dup2(self._log.fileno(), descriptor)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        made: list[object] = []
        _answer(connection, lambda: made.append(self._make()))
        while made:
            method, args = connection.recv()
            _answer(connection, getattr(made[0], method), *args)


def _answer(connection: Connection, function: Callable[..., object], *args: object) -> None:
    try:
        reply = True, function(*args)
    except Exception as error:
        traceback.print_exc()
        reply = False, str(error) if isinstance(error, EtBackendError) else summary(error)
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send(reply)


def _fatal(failure: Failure) -> EtBackendError:
    if failure.fault == ERROR:
        return EtBackendError(failure.detail)
    return EtBackendError(f"The backend does not start: {failure.detail}.\n{failure.log}")
