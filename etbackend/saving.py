"""`save()`: a lowered program to a `.pte`, and optionally its weights to a `.ptd`."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import operator
import os
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from torch.export import ExportedProgram

from etbackend import _progress, constraints
from etbackend._compat import exir, ptd
from etbackend._files import StrPath, Writer, expanded, make_folder, write_atomically
from etbackend._ir import graphs, meta, programs, tensors
from etbackend.backend.device import PROGRAM_KEY
from etbackend.errors import EtBackendError, OwnershipError
from etbackend.lowering import tracing
from etbackend.lowering.manager import LoweredProgram, finished_copy, serialize
from etbackend.validation import methods_of, validate

__all__ = ["save"]

_DATA = "weights"


def save(
    lowered: EdgeProgramManager | ExportedProgram | ExecutorchProgramManager,
    path: StrPath | BinaryIO,
    *,
    data_path: StrPath | None = None,
    config: ExecutorchBackendConfig | None = None,
    keep_zero_state: bool = False,
    artifacts: StrPath | None = None,
    shared_arenas: bool = False,
) -> None:
    """Write a `.pte`. A failure leaves earlier files whole, and `lowered` usable.

    Args:
        path: A path, or a file that is open for writing bytes.
        data_path: Put the weights in this `.ptd` rather than in the `.pte`.
        config: For `to_executorch`.
        keep_zero_state: Write out state that starts as zeros, whatever its size, for a runtime
            that does not clear its planned memory.
        artifacts: A folder for what the compilers wrote beside their blobs, each file as
            `method/delegate/name`, with the delegates numbered as in `explain`.
        shared_arenas: State that the application gives all the methods the same memory, and loads
            them all before it runs one. Without that, methods that share state on the host
            are refused.
    """
    is_path = isinstance(path, str | os.PathLike)
    is_stream = hasattr(path, "write") and not isinstance(path, io.TextIOBase)
    if not (is_path or is_stream) or not isinstance(data_path, str | os.PathLike | None):
        raise EtBackendError("Give save() a path or a binary file, and a path as data_path.")
    if is_path and data_path is not None and _is_same(path, data_path):
        raise EtBackendError("The program and its weights need two different paths.")
    with _progress.showing("etbackend.save"):
        final: Any = lowered
        if not isinstance(lowered, ExecutorchProgramManager):
            final = to_executorch(
                lowered,
                config,
                external=data_path is not None,
                keep_zero_state=keep_zero_state,
                shared_arenas=shared_arenas,
            )
        elif config or keep_zero_state or (data_path and len(exir.external_files(final)) != 1):
            raise EtBackendError("Pass save() the program from before to_executorch().")
        external = list(exir.external_files(final).values())
        if external and data_path is None:
            raise EtBackendError("This program keeps weights outside the .pte. Pass a data_path.")
        files: Iterable[tuple[Any, Writer]] = [(path, final.write_to_file)] if is_path else []
        if data_path is not None:
            weights = (external or [exir.empty_external_file(final)])[0]
            files = _with_weights(files, data_path, weights.write_to_file)
        others = {} if artifacts is None else _artifacts(lowered, artifacts)
        _progress.report("writing")
        write_atomically(itertools.chain(others.items(), files))
        if not is_path:
            final.write_to_file(path)


def _is_same(path: Any, other: StrPath) -> bool:
    return expanded(path).resolve() == expanded(other).resolve()


def _with_weights(
    program: Iterable[tuple[StrPath, Writer]], data_path: StrPath, weights: Writer
) -> Iterator[tuple[StrPath, Writer]]:
    """Yield the files to write, in the reverse of the order in which they replace earlier ones.

    Two files cannot be replaced at once. But weights go by their content, so a `.ptd` with the old
    and the new ones serves both programs. That comes first, then the `.pte`, and then its own.
    """
    written: list[str] = []

    def write_weights(file: BinaryIO) -> None:
        weights(file)
        written.append(file.name)

    yield data_path, write_weights
    yield from program
    with contextlib.ExitStack() as stack:
        try:
            old = ptd.entries(stack.enter_context(expanded(data_path).open("rb")))
        except (OSError, ValueError):  # There are no earlier weights to lose.
            return
        new = ptd.entries(stack.enter_context(open(written[0], "rb")))
        if old.keys() - new.keys():
            yield data_path, functools.partial(ptd.write, old | new)


@tracing.exclusively()
def to_executorch(
    lowered: Any,
    config: ExecutorchBackendConfig | None = None,
    *,
    external: bool = False,
    keep_zero_state: bool = False,
    shared_arenas: bool = False,
) -> ExecutorchProgramManager:
    """Validate and serialize a copy of a program that was lowered by any route."""
    methods = methods_of(lowered)
    if any(program.dialect != "EDGE" for program in methods.values()):
        raise EtBackendError("This program has not been lowered. Pass it to etbackend.lower().")
    if any("spec" in program.graph.output_node().meta for program in methods.values()):
        raise EtBackendError(
            "to_executorch() has already rewritten this program in place. "
            "Save what it returned, or lower the model again."
        )
    try:
        validate(lowered)
    except OwnershipError as error:  # An unowned weight is slow, but not wrong.
        if any(not fault.kind.startswith("unowned") for fault in error.faults):
            raise
    if isinstance(lowered, ExportedProgram):
        lowered = EdgeProgramManager(lowered, compile_config=exir.unchecked())
    if len(methods) > 1 and not isinstance(lowered, LoweredProgram):
        _check_state_names(methods)
    config = config or ExecutorchBackendConfig()
    if external:
        config = dataclasses.replace(config, external_constants=True)
    manager = finished_copy(lowered, config)
    if keep_zero_state:
        held = (programs.stored(program).values() for program in exir.methods(manager).values())
        for entry in itertools.chain(*held):
            entry.node.meta[meta.KEEP_INITIAL_VALUE] = entry.is_state
    if external:
        config = _externalize(manager, config)
    return serialize(manager, config, shared_arenas)


def _artifacts(lowered: Any, folder: StrPath) -> dict[Path, Any]:
    """Make the folders, and return a writer for each file."""
    if not isinstance(folder, str | os.PathLike):
        raise EtBackendError(f"artifacts must be the path of a folder, not {folder!r}.")
    methods, writers = methods_of(lowered), {}
    folder = make_folder(folder)
    for method, program in methods.items():
        as_a_name = urllib.parse.quote(method, safe="").replace(".", "%2E")
        for number, delegate in enumerate(graphs.delegates(program.graph_module).values()):
            files = delegate.original_module.graph_module.meta.get(meta.ARTIFACTS, {})
            for name, data in files.items():
                make_folder(own := Path(folder, as_a_name, str(number)))
                writers[own / name] = operator.methodcaller("write", data)
    return writers


def _check_state_names(methods: Mapping[str, ExportedProgram]) -> None:
    """ExecuTorch shares state by name, so each name must mean one tensor, and the reverse."""
    entries = [e for program in methods.values() for e in programs.stored(program).values()]
    mutated = [entry for entry in entries if entry.mutated]
    keys = {entry: tensors.identity(entry.tensor) for entry in entries if entry.is_used}
    for entry in mutated:
        for other, key in keys.items():
            if (other.name == entry.name) != (key == keys[entry]):
                raise EtBackendError(
                    f"The methods disagree on which tensor the state {entry.name!r} is, and "
                    "ExecuTorch goes by name. Lower them together with etbackend.lower()."
                )


def _externalize(
    manager: EdgeProgramManager, config: ExecutorchBackendConfig
) -> ExecutorchBackendConfig:
    """Send the delegates' weights and the host's to one file, all keyed by their content.

    Under their own names, the host's would also load from another model's `.ptd`, silently.
    """
    exir.move_named_data(manager, _DATA, keep=(constraints.KEY, PROGRAM_KEY))
    for program in exir.methods(manager).values():
        names = {}
        for node, entry in programs.stored(program).items():
            tensor = entry.tensor
            if node.op == "placeholder" and not entry.is_state and tensor.numel():
                digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}{tensor.stride()}".encode())
                digest.update(tensors.raw(tensor))
                names[entry.name] = f"{entry.name}_{digest.hexdigest()[:16]}"
                node.meta[meta.EXTERNAL] = _DATA
        programs.rename(program, names)
    return dataclasses.replace(config, external_constants=False)
