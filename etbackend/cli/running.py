"""Runs one command, keeps its streams clean, and turns an error into one line."""

import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from etbackend.cli.arguments import parser
from etbackend.errors import EtBackendError, EtBackendWarning, summary

FOUND_WRONG, MISTAKE, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return the exit status."""
    options = parser().parse_args(argv)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` does this by itself, and a script does not.
    try:
        quiet = contextlib.nullcontext() if options.verbose else _quiet()
        with _stdout_to_stderr() as stdout, quiet:
            options.stdout = stdout  # For the part of an answer that cannot wait for the rest.
            answer = options.run(options)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return BROKEN_PIPE
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if options.verbose:
            traceback.print_exc()
        print(f"etbackend: {_message(error)}", file=sys.stderr)
        return MISTAKE
    text = answer.json if options.json else answer.text
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if answer.passed else FOUND_WRONG


def _message(error: Exception) -> str:
    if isinstance(error, EtBackendError):
        return f"{error} --verbose shows the traceback." if error.__cause__ else str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{summary(error)}, at {frame.filename}:{frame.lineno}."
    return " ".join([where, *getattr(error, "__notes__", ()), "--verbose shows the traceback."])


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[TextIO]:
    """Keep what a model or a backend prints, from Python or C++, out of the answer."""
    original = sys.stdout
    original.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with (
            open(saved, "w", errors="backslashreplace", closefd=False) as stdout,
            contextlib.redirect_stdout(sys.stderr),
        ):
            yield stdout
    finally:
        original.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide other libraries' warnings, of which torch and torchao log several on import."""

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, EtBackendWarning):
            print(f"etbackend: warning: {message}", file=sys.stderr)

    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            yield
    finally:
        logging.disable(logging.NOTSET)
