"""Writing files so that a failure leaves what was there."""

import os
import secrets
from collections.abc import Callable, Mapping
from operator import methodcaller
from pathlib import Path
from typing import BinaryIO

from etbackend.errors import EtBackendError

StrPath = str | os.PathLike[str]


def write_atomically(writers: Mapping[StrPath, Callable[[BinaryIO], object]]) -> None:
    """Write every file beside its destination, and only then move them all into place."""
    staged: dict[Path, Path] = {}
    path: StrPath = ""
    try:
        for path, write in writers.items():
            target = Path(path).resolve()
            if target.exists() and not target.is_file():
                raise EtBackendError(f"{os.fspath(path)!r} is not a file. Give a file's path.")
            staged[target] = target.with_name(f".etbackend-{secrets.token_hex(8)}.tmp")
            with staged[target].open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                staged[target].chmod(target.stat().st_mode)
        for path, temporary in staged.items():
            temporary.replace(path)
    except OSError as error:
        raise EtBackendError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror or error}. Any earlier file is "
            "unchanged. Check that the folder exists, is writable and has room."
        ) from error
    finally:
        for temporary in staged.values():
            if os.path.lexists(temporary):
                temporary.unlink()


def make_folder(folder: StrPath) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EtBackendError(
            f"Cannot create {error.filename!r}: {error.strerror}. Give a folder that you can write."
        ) from error


def write_texts(texts: Mapping[StrPath, str]) -> None:
    write_atomically({path: methodcaller("write", text.encode()) for path, text in texts.items()})
