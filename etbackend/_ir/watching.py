"""Shows an author the graph after each pass, in a log or in files."""

import contextlib
import contextvars
import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import fx

from etbackend import _files
from etbackend._ir import graphs

_log = logging.getLogger("etbackend.passes")
_dump = contextvars.ContextVar[tuple[Path, Iterator[int]] | None]("dump", default=None)


@contextlib.contextmanager
def dump_passes(folder: _files.StrPath) -> Iterator[None]:
    """Write the graph after each pass that runs in this block, on any route.

    The files are numbered in order, as `012-fold_constants.txt`.
    """
    token = _dump.set((_files.make_folder(folder), itertools.count(1)))
    try:
        yield
    finally:
        _dump.reset(token)


def show(name: str, modules: Mapping[str, fx.GraphModule]) -> None:
    dump = _dump.get()
    if dump is None and not _log.isEnabledFor(logging.DEBUG):
        return
    text = "".join(
        f"# {method!r}, {f'body {number}' if number else 'main graph'}\n{body.graph}\n"
        for method, module in modules.items()
        for number, body in enumerate(graphs.bodies(module))
    )
    _log.debug("After %s:\n%s", name, text)
    if dump is not None:
        folder, numbers = dump
        label = re.sub(r"\W", "_", name)
        _files.write_texts({folder / f"{next(numbers):03}-{label}.txt": text})
