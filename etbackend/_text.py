"""How sizes and tensors are written in messages and reports."""

from collections.abc import Iterable, Sequence


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"


def signature(dtype: object, shape: Iterable[object]) -> str:
    """Return a tensor's type, as `float32[2, 16]`."""
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Return the rows as aligned columns, indented by two spaces."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(f"  {line}" for line in lines)
