"""Reads and joins `.ptd` files, without holding their weights in memory as ExecuTorch would."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from executorch.exir._serialize._cord import FileBackedData
from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
from executorch.extension.flat_tensor.serialize import serialize

_CHUNK = 1 << 20
_PAGE = 4096


@dataclass
class Entry(FileBackedData):
    """The bytes under one key, in a file that is open."""

    file: BinaryIO
    start: int
    size: int
    layout: Any = None

    def __len__(self) -> int:
        return self.size

    def chunks(self) -> Iterator[bytes]:
        self.file.seek(self.start)
        for done in range(0, self.size, _CHUNK):
            yield self.file.read(min(_CHUNK, self.size - done))

    def write_to_file(self, outfile: BinaryIO) -> None:
        outfile.writelines(self.chunks())


def entries(file: BinaryIO) -> dict[str, Entry]:
    """Raise `ValueError` if it is no whole `.ptd`."""
    header = serialize.FlatTensorHeader.from_bytes(file.read(64)[8:])
    base, size = header.segment_base_offset, file.seek(0, os.SEEK_END)
    if not header.is_valid() or base + header.segment_data_size > size:
        raise ValueError("it is cut short, or has no header")
    file.seek(0)
    try:
        table = serialize._deserialize_to_flat_tensor(file.read(base))
        found = {each.key: (table.segments[each.segment_index], each) for each in table.named_data}
    except Exception as error:  # It comes from a run of flatc.
        raise ValueError("its table of contents is damaged") from error
    if any(base + segment.offset + segment.size > size for segment in table.segments):
        raise ValueError("its table of contents points past its end")
    return {k: Entry(file, base + s.offset, s.size, e.tensor_layout) for k, (s, e) in found.items()}


def write(named: Mapping[str, Entry], file: BinaryIO) -> None:
    table = {key: DataEntry(n, 1, entry.layout) for n, (key, entry) in enumerate(named.items())}
    serializer = serialize.FlatTensorSerializer(serialize.FlatTensorConfig(_PAGE))
    serializer.serialize(DataPayload(list(named.values()), table)).write_to_file(file)
