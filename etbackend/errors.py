"""The errors and warnings that etbackend raises on purpose."""

import difflib
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

__all__ = [
    "EtBackendError",
    "EtBackendWarning",
    "Fault",
    "IncompatibleBlobError",
    "OwnershipError",
    "UnavailableError",
    "nearest",
    "summary",
]


class EtBackendError(Exception):
    """Something the caller can fix. The message gives the cause and the remedy."""


class IncompatibleBlobError(EtBackendError):
    """A blob is of a version that the runtime does not read.

    Raise it from `Backend.load`, and ExecuTorch gets `Error::DelegateInvalidCompatibility`.
    """


class UnavailableError(EtBackendError):
    """A backend says that its hardware is absent."""


class EtBackendWarning(UserWarning):
    """The result is usable, but may not be what the caller meant."""


def warn(text: str) -> None:
    """Give an `EtBackendWarning` at the user's line, however deep in the libraries it arises."""
    libraries = {"etbackend", "executorch", "torch", "torchao", *sys.stdlib_module_names}
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in libraries:
            break
        level += 1
    warnings.warn(text, EtBackendWarning, stacklevel=level)


@dataclass(frozen=True)
class Fault:
    """One tensor that is in the wrong hands."""

    kind: str
    tensor: str
    message: str
    method: str | None = None

    def __str__(self) -> str:
        return f"In {self.method!r}, {self.message}" if self.method else self.message


class OwnershipError(EtBackendError):
    """A lowered program has tensors that nobody, or the wrong party, owns."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(faults)
        self.faults = tuple(faults)

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return str(self.faults[0])
        return f"{len(self.faults)} faults:" + "".join(f"\n- {fault}" for fault in self.faults)


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known names closest to `name`, or nothing."""
    matches = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def require_method(name: str, methods: Collection[str]) -> None:
    if name not in methods:
        raise EtBackendError(
            f"The program has no method {name!r}.{nearest(name, methods)} "
            f"Give one of {sorted(methods)} as the method."
        )


def summary(error: BaseException) -> str:
    """Return the type and first line of somebody else's exception."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return f"{type(error).__name__}: {text}".rstrip(".: ")
