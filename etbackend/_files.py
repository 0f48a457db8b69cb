"""Users' paths, and writing files so that a failure or a kill leaves what was there."""

import contextlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import methodcaller
from pathlib import Path
from typing import BinaryIO

from etbackend.errors import EtBackendError

StrPath = str | os.PathLike[str]
Writer = Callable[[BinaryIO], object]
_TEMPORARY = ".etbackend-{}.tmp"


def expanded(path: StrPath) -> Path:
    """Return a path that the user gave, with `~` as their home."""
    return Path(os.path.expanduser(path))


def write_atomically(writers: Iterable[tuple[StrPath, Writer]]) -> None:
    """Write every file beside its destination, and only then move them into place, last first."""
    staged: list[tuple[Path, Path]] = []
    path: StrPath = ""
    try:
        with contextlib.ExitStack() as stack:
            for path, write in writers:
                target = expanded(path).resolve()
                if target.exists() and not target.is_file():
                    raise EtBackendError(f"{os.fspath(path)!r} is not a file. Give a file's path.")
                if all(target.parent != other.parent for other, _ in staged):
                    stack.enter_context(_writing_in(target.parent))
                temporary = target.with_name(_TEMPORARY.format(secrets.token_hex(8)))
                staged.append((target, temporary))
                with temporary.open("xb") as file:
                    stack.callback(temporary.unlink, missing_ok=True)
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                if target.exists():
                    temporary.chmod(target.stat().st_mode)
            for path, temporary in reversed(staged):
                temporary.replace(path)
    except OSError as error:
        raise EtBackendError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. Any earlier file is "
            "whole. Check that the folder exists, is writable and has room."
        ) from error


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    """Remove the temporary files that killed writers have left, if no other is at work here.

    Each writer holds a shared lock on the folder, which the system frees however it ends.
    """
    with contextlib.ExitStack() as stack:
        # Windows and some file systems cannot lock a folder.
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for left in folder.glob(_TEMPORARY.format("*")):
                    left.unlink()
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


def make_folder(folder: StrPath) -> Path:
    try:
        expanded(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EtBackendError(
            f"Cannot create {error.filename!r}: {error.strerror}. Give a folder that you can write."
        ) from error
    return expanded(folder)


def write_bytes(files: Mapping[StrPath, bytes]) -> None:
    write_atomically((path, methodcaller("write", data)) for path, data in files.items())


def write_texts(texts: Mapping[StrPath, str]) -> None:
    write_bytes({path: text.encode() for path, text in texts.items()})
