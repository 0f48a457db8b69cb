"""Weights on their way into a program's named data, and on their way back out."""

import hashlib
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, BinaryIO

import torch
from torch import Tensor

from etbackend._compat import exir
from etbackend._ir import tensors
from etbackend.errors import EtBackendError

_IN_MEMORY = 2 << 20  # A lowering with fewer bytes of weights than this opens no file.
_CHUNK = 1 << 20
_EMPTY = "empty"  # The key of no bytes, which has no entry.


def key_for(digest: bytes) -> str:
    """Return the key of the weight that has this SHA-256."""
    return digest[:16].hex()


class Spool:
    """Snapshots of one lowering's weights, kept out of memory in a file that has no name.

    The system frees the file when the last program that uses it goes, however the process ends.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0
        self._total = 0
        self._lock = threading.Lock()
        # Weak, since each window holds the spool: a cycle would keep the file open longer.
        self._windows: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()

    def snapshot(self, data: memoryview, digest: bytes) -> Any:
        """Return a copy of `data` in a form that ExecuTorch can write into a file."""
        with self._lock:
            self._total += len(data)
            if self._total < _IN_MEMORY:
                return bytes(data)
            window = self._windows.get(digest)
            if window is None:
                window = _Window(self, self._append(data), len(data), digest)
                self._windows[digest] = window
            return window

    def _append(self, data: memoryview) -> int:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.seek(self._size)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise EtBackendError(
                f"Cannot hold the weights in {tempfile.gettempdir()!r}: {error.strerror}. "
                "Free some room there, or point TMPDIR at a larger disk."
            ) from error
        self._size = self._file.tell()
        return start

    def read(self, start: int, size: int) -> Iterator[bytes]:
        for offset in range(start, start + size, _CHUNK):
            yield self._read_at(offset, min(_CHUNK, start + size - offset))

    def _read_at(self, offset: int, size: int) -> bytes:
        assert self._file is not None
        if hasattr(os, "pread"):  # Forked processes share the file's position, and not the lock.
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:  # Windows has neither pread nor fork.
            self._file.seek(offset)
            return self._file.read(size)


class _Window(exir.FileBackedData):
    """One weight in a spool."""

    def __init__(self, spool: Spool, start: int, size: int, digest: bytes) -> None:
        self._spool, self._start, self._length, self._digest = spool, start, size, digest

    def __len__(self) -> int:
        return self._length

    def __deepcopy__(self, memo: object) -> "_Window":
        return self

    def prefix(self, size: int) -> bytes:
        return b"".join(self._spool.read(self._start, min(size, self._length)))

    def sha256(self) -> bytes:
        return self._digest

    def to_bytes(self) -> bytes:
        return self.prefix(self._length)

    def write_to_file(self, outfile: BinaryIO) -> None:
        outfile.writelines(self._spool.read(self._start, self._length))

    def close(self) -> None:
        """Do nothing: the spool closes its file once no window is left."""


class WeightStore:
    """The named data of one delegate, keyed by content."""

    def __init__(self, spool: Spool | None = None) -> None:
        self._spool = spool or Spool()
        self._data: dict[str, Any] = {}
        self._alignments: dict[str, int] = {}

    def add(self, data: Tensor | bytes, alignment: int) -> str:
        if not isinstance(data, Tensor | bytes | bytearray):
            raise EtBackendError(
                f"store() takes a tensor or bytes, not a {type(data).__name__}. "
                "For a constant, pass its `.data`."
            )
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise EtBackendError(f"The alignment must be a power of two, not {alignment!r}.")
        view = tensors.raw(data) if isinstance(data, Tensor) else memoryview(data)
        if not view:
            return _EMPTY
        digest = hashlib.sha256(view).digest()
        key = key_for(digest)
        if key not in self._data:
            self._data[key] = self._spool.snapshot(view, digest)
        self._alignments[key] = max(alignment, self._alignments.get(key, 1))
        return key

    def output(self) -> Any:
        store = exir.NamedDataStore()
        for key, data in self._data.items():
            store.add_named_data(key, data, self._alignments[key])
        return store.get_named_data_store_output()


class Weights:
    """The named data of a loaded program. What it returns is read-only, and not copied."""

    def __init__(self, find: Callable[[str], memoryview | bytes | None]) -> None:
        self._find = find

    def __getitem__(self, key: str) -> memoryview:
        """Return the bytes that `Graph.store` gave this key."""
        found = b"" if key == _EMPTY else self._find(key)
        if found is None:
            raise EtBackendError(
                f"The program has no weight with the key {key!r}. If it was saved with a "
                "data_path, pass the .ptd from that same save as data_path."
            )
        return memoryview(found)

    def tensor(self, key: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """Return a stored tensor."""
        data = self[key]
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise EtBackendError(
                f"The weight {key!r} has {len(data)} bytes, which is not a {dtype} tensor of "
                f"shape {list(shape)}. The program is damaged: export it again."
            )
        if not data:
            return torch.empty(tuple(shape), dtype=dtype)
        flat = torch.frombuffer(bytearray(data) if data.readonly else data, dtype=torch.uint8)
        aligned = flat if flat.data_ptr() % dtype.itemsize == 0 else flat.clone()
        return aligned.view(dtype).view(tuple(shape))
