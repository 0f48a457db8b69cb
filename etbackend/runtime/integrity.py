"""Checks the delegates' weights against their keys, which are hashes of their contents."""

import hashlib
import io
import os
import re
from collections.abc import Mapping

from etbackend._compat import ptd
from etbackend._files import StrPath, expanded
from etbackend.backend.device import INPUT_COUNT
from etbackend.backend.weights import key_for
from etbackend.errors import EtBackendError
from etbackend.runtime import pte

_KEY = re.compile("[0-9a-f]{32}")


def check(source: StrPath | bytes, data_path: StrPath | None) -> None:
    """Raise if a weight in a `.pte`, or in its `.ptd`, is not what was saved."""
    is_path = isinstance(data_path, str | os.PathLike)
    if data_path is not None and not (is_path and expanded(data_path).is_file()):
        raise EtBackendError(f"There is no file {str(data_path)!r}. Check data_path.")
    with pte.opened(source) as (program, data):
        plans = pte.items(program, "ExecutionPlan")
        delegates = [each for plan in plans for each in pte.items(plan, "Delegates")]
        specs = {spec.Key() for each in delegates for spec in pte.items(each, "CompileSpecs")}
        if INPUT_COUNT.encode() not in specs:
            return  # Other backends make their keys in their own ways.
        base, named = pte.segment_base(data), pte.items(program, "NamedData")
        every = pte.items(program, "Segments")
        segments = {each.Key().decode(): every[each.SegmentIndex()] for each in named}
        # Pages that were read through the mapping would stay in the process's memory.
        with (
            io.BytesIO(source) if isinstance(source, bytes) else expanded(source).open("rb") as file
        ):
            entries = {k: ptd.Entry(file, base + s.Offset(), s.Size()) for k, s in segments.items()}
            _check_entries(entries, pte.name_of(source))
    if data_path is not None:
        try:
            with expanded(data_path).open("rb") as file:
                _check_entries(ptd.entries(file), pte.name_of(data_path))
        except (OSError, ValueError) as error:
            raise EtBackendError(
                f"Cannot read {pte.name_of(data_path)} as a .ptd: {error}. Give the file from the "
                "same save as data_path, or copy it again."
            ) from error


def _check_entries(entries: Mapping[str, ptd.Entry], name: str) -> None:
    for key in filter(_KEY.fullmatch, entries):
        digest = hashlib.sha256()
        for chunk in entries[key].chunks():
            digest.update(chunk)
        if key_for(digest.digest()) != key:
            raise EtBackendError(
                f"{name} is damaged: the weight {key!r} does not have the bytes that were saved. "
                "Copy or export it again."
            )
