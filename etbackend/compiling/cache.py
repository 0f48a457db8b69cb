"""A folder of what compilers have answered. Each entry is one zip file, named by its key."""

import contextlib
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from etbackend import _files
from etbackend._compat import exir
from etbackend.backend.weights import Spool, WeightStore
from etbackend.compiling.outcomes import Accepted, Outcome, Rejected
from etbackend.errors import EtBackendError, warn

_FORMAT = 1


class Cache:
    """An entry appears whole or not at all, so any number of processes can share the folder."""

    def __init__(self, folder: _files.StrPath) -> None:
        self._folder = _files.make_folder(folder).resolve()

    def get(self, key: str, spool: Spool) -> Outcome | None:
        # A zip's checksums notice damage, which then shows as nearly any exception.
        with contextlib.suppress(Exception), zipfile.ZipFile(self._path(key)) as entry:
            index = json.loads(entry.read("index.json"))
            if index["key"] != key:
                return None
            if "reason" in index:
                return Rejected(index["reason"], tuple(index["places"]))
            weights = WeightStore(spool)
            for name, alignment in index["weights"]:
                weights.add(entry.read(f"weights/{name}"), alignment)
            events = {name: tuple(places) for name, places in index["events"]}
            artifacts = {name: entry.read(f"artifacts/{name}") for name in index["artifacts"]}
            return Accepted(entry.read("blob"), weights.output(), events, artifacts)
        return None

    def put(self, key: str, outcome: Outcome) -> None:
        if isinstance(outcome, Rejected):
            return self._write(key, vars(outcome), {})
        weights = exir.named_data(outcome.named_data)
        index = {
            "weights": [(name, alignment) for name, (_, alignment) in weights.items()],
            "events": list(outcome.events.items()),
            "artifacts": list(outcome.artifacts),
        }
        files = {f"weights/{name}": data for name, (data, _) in weights.items()}
        files |= {f"artifacts/{name}": data for name, data in outcome.artifacts.items()}
        return self._write(key, index, {"blob": outcome.blob, **files})

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.v{_FORMAT}.zip"

    def _write(self, key: str, index: Mapping[str, Any], files: Mapping[str, Any]) -> None:
        def write(stream: BinaryIO) -> None:
            with zipfile.ZipFile(stream, "w") as entry:
                entry.writestr("index.json", json.dumps({"key": key, **index}))
                for name, data in files.items():
                    entry.writestr(name, data if isinstance(data, bytes) else data.to_bytes())

        try:
            _files.write_atomically([(self._path(key), write)])
        except EtBackendError as error:  # What was compiled is still good.
            warn(f"The cache is not filled. {error}")
