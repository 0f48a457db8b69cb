"""`load()`: a `.pte` that is called like the model, and whose errors can be read."""

import contextlib
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import torch
from torch import Tensor

from etbackend import _text, constraints
from etbackend._compat import exir, pytree
from etbackend._files import StrPath, expanded
from etbackend._ir import tensors
from etbackend.backend.device import check_options
from etbackend.errors import EtBackendError, IncompatibleBlobError, nearest, require_method, summary
from etbackend.runtime import bridge, build, integrity, pte, registry, threads
from etbackend.runtime.options import Options, loading_with

_INCOMPATIBLE = (
    "A delegate is of a version that its runtime does not read. Upgrade the backend, or export "
    "the model with the release that runs it."
)


def load(
    path_or_bytes: StrPath | bytes | BinaryIO,
    *,
    data_path: StrPath | None = None,
    options: Mapping[str, Options] | None = None,
) -> "Program":
    """Load a `.pte` into ExecuTorch's runtime. Its backends must be registered first.

    A path is mapped into memory. `save` replaces a file, and so leaves a loaded program as it was.
    If something writes into the file instead, as `cp` does, the next call is refused. Each
    delegate's weights are read once, and checked against their keys.

    Args:
        data_path: The `.ptd` that was saved with it, if any.
        options: Runtime options by backend id, such as `{"MyBackend": {"cores": 2}}`. For this
            program, they replace those of `set_options`.

    Raises:
        UnavailableError: If a backend says that its hardware is absent.
        IncompatibleBlobError: If a delegate is of a version that its runtime does not read.
    """
    source: Any = path_or_bytes.read() if hasattr(path_or_bytes, "read") else path_or_bytes
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    if not isinstance(source, bytes | str | os.PathLike):
        raise EtBackendError(
            f"load() takes a path, bytes or a binary file, not a {type(source).__name__}. "
            "Write the program with etbackend.save() first."
        )
    integrity.check(source, data_path)
    source = source if isinstance(source, bytes) else expanded(source)
    return Program(source, None if data_path is None else expanded(data_path), options)


class Program:
    """A loaded program. `program(x)` calls `forward`, and `program["decode"](x)` another method."""

    def __init__(
        self,
        source: StrPath | bytes,
        data_path: StrPath | None,
        options: Mapping[str, Options] | None = None,
    ) -> None:
        signatures, runtime = pte.signatures(source), exir.load_runtime().Runtime.get()
        for signature in signatures.values():
            _check_available(signature, runtime)
        if options is not None:
            _check_options(options, {id for each in signatures.values() for id in each.backends})
        paths = [path for path in (source, data_path) if not isinstance(path, bytes | None)]
        files = {os.path.abspath(path): os.stat(path) for path in paths}
        remedy = "If it was saved with a data_path, pass the .ptd from that same save."
        with _explaining("load the program", remedy), loading_with(options or {}):
            data = source if isinstance(source, bytes) else os.fspath(source)
            program = runtime.load_program(data, data_path=data_path)
            lock = threading.RLock()  # The methods share their memory, so their calls take turns.
            # Loading a method resets the state that it shares, so all are loaded before any runs.
            self.methods: Mapping[str, Method] = {
                name: Method(name, signatures[name], program, lock, files) for name in signatures
            }

    def __getitem__(self, name: str) -> "Method":
        require_method(name, self.methods)
        return self.methods[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self["forward"](*args, **kwargs)


class Method:
    """One method. It returns what the model does, with a tuple in place of a custom class."""

    def __init__(
        self,
        name: str,
        signature: pte.Signature,
        program: Any,
        lock: Any = None,
        files: Mapping[str, os.stat_result] | None = None,
    ) -> None:
        self.name, self._signature, self._files = name, signature, files or {}
        self.edges = signature.edges
        self._program = program  # It owns the bytes that the method reads.
        self._method = program.load_method(name)
        self._lock = lock or threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        given = self.flatten(args, kwargs)
        outputs = self.execute(given)
        if signature.output_tree is None:
            return tuple(outputs)
        extra = signature.changed_inputs
        for index, output in zip(signature.mutated[:extra], outputs, strict=False):
            if index is not None:
                with torch.no_grad():
                    given[index].copy_(output)
        return _unflatten(signature.output_tree, iter(outputs[extra:]))

    def execute(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run it on flat inputs, and return the runtime's own flat outputs.

        For a training graph, they end with the gradients and then the weights.
        """
        conformed = [self._conform(index, value) for index, value in enumerate(inputs)]
        if stated := self._signature.constraints:
            if problem := constraints.violation(stated, inputs):
                raise EtBackendError(
                    f"{problem}: {self.name!r} was exported for that. Lower the model with "
                    "examples and dynamic_shapes that cover this call."
                )
            conformed = [None if isinstance(value, str) else value for value in conformed]
        _refuse_overwritten(self._files)
        with self._lock, _explaining(f"run {self.name!r}", "The log above has the reason."):
            return self._method.execute(conformed)

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return a call's inputs in the order in which the runtime takes them."""
        tree, count = self._signature.input_tree, len(self._signature.inputs)
        leaves = _flatten(tree, (args, kwargs)) if tree else list(args)
        if len(leaves) != count:
            raise EtBackendError(
                f"{self.name!r} takes {_text.count(count, 'input')}, and got {len(leaves)}. "
                "Call it with the arguments that it was exported with."
            )
        return leaves

    def _conform(self, index: int, value: Any) -> Any:
        """Check an input, and give it the layout that the program was exported with."""
        expected = self._signature.inputs[index]
        if index in (floats := self._signature.floats):
            if not isinstance(value, int | float) or repr(float(value)) != repr(floats[index]):
                raise EtBackendError(
                    f"Input {index} of {self.name!r} must be {floats[index]!r}, not {value!r}: "
                    "export builds a Python number into the program. To vary it, make it a tensor."
                )
            return floats[index]
        if expected is None:
            return value
        fits = isinstance(value, Tensor) and value.dtype == expected.dtype
        if fits and value.dim() == len(expected.sizes):
            pairs = zip(value.shape, expected.sizes, strict=True)
            if all(size <= most if expected.is_dynamic else size == most for size, most in pairs):
                laid_out = torch.empty_permuted(value.shape, expected.dim_order, dtype=value.dtype)
                same = laid_out.stride() == value.stride() and value.is_cpu
                if same and not tensors.is_lazy_view(value):
                    return value.detach()
                return laid_out.copy_(value.detach())
        is_tensor, bound = isinstance(value, Tensor), "at most " if expected.is_dynamic else ""
        got = _text.signature(value.dtype, value.shape) if is_tensor else repr(value)
        wanted = _text.signature(expected.dtype, expected.sizes)
        remedy = "For other sizes, lower the model with dynamic_shapes that cover them"
        raise EtBackendError(
            f"Input {index} of {self.name!r} must be {bound}{wanted}, not {got}. "
            f"{remedy if fits else f'Give a tensor of {expected.dtype}'}."
        )


def _refuse_overwritten(files: Mapping[str, os.stat_result]) -> None:
    for path, loaded in files.items():
        with contextlib.suppress(OSError):  # A file that is gone stays mapped.
            now = os.stat(path)
            is_same = (now.st_size, now.st_mtime_ns) == (loaded.st_size, loaded.st_mtime_ns)
            if os.path.samestat(now, loaded) and not is_same:
                raise EtBackendError(
                    f"{path!r} was overwritten while it was loaded. Load it again. To update a "
                    "file that is in use, write a new one and rename it, as save() does."
                )


def _check_available(signature: pte.Signature, runtime: Any) -> None:
    backends = set(signature.backends) - set(runtime.backend_registry.registered_backend_names)
    if backends:
        build.require_supported_system()
        raise EtBackendError(
            f"The program needs the backend {min(backends)!r}, which is not registered. "
            "Call etbackend.runtime.register() with it first."
        )
    if kernels := set(signature.operators) - runtime.operator_registry.operator_names:
        raise EtBackendError(
            f"The host has no kernel for {', '.join(sorted(kernels))}. Delegate the operator, "
            "avoid it in the model, or load a library that registers it."
        )


def _check_options(options: object, backend_ids: set[str]) -> None:
    if not isinstance(options, Mapping):
        raise EtBackendError(f"options must be a dict by backend id, not {options!r}.")
    for backend_id, given in options.items():
        if backend_id not in backend_ids:
            raise EtBackendError(
                f"The program has no backend {backend_id!r}.{nearest(str(backend_id), backend_ids)}"
                f" Give options as {{backend id: {{option: value}}}}, for {sorted(backend_ids)}."
            )
        check_options(backend_id, registry.registered_runtime(backend_id).defaults, given)


@contextlib.contextmanager
def _explaining(doing: str, remedy: str) -> Iterator[None]:
    """Raise what the backend raised, rather than the runtime's error code."""
    with threads.in_runtime(), bridge.catching() as raised:
        try:
            yield
            return
        except RuntimeError as error:
            is_incompatible = re.search(rf"\b0x:?{bridge.INCOMPATIBLE:x}\b", str(error))
            if is_incompatible and not (raised and isinstance(raised[-1], IncompatibleBlobError)):
                # A C++ runtime gives the code, and at most a message.
                raise IncompatibleBlobError(str(raised[-1]) if raised else _INCOMPATIBLE) from error
            if not raised:
                message = f"ExecuTorch cannot {doing} ({summary(error)}). {remedy}"
                raise EtBackendError(message) from error
    raise raised.pop()


# The trees are pytree specs in JSON. torch's own reader would import modules that they name.


def _keys(tree: Any) -> list[Any] | None:
    if tree["type"] == "collections.defaultdict":
        return tree["context"]["dict_context"]
    is_dict = tree["type"] in ("builtins.dict", "collections.OrderedDict")
    return json.loads(tree["context"]) if is_dict else None


def _flatten(tree: Any, value: Any) -> list[Any]:
    keys, children = _keys(tree), tree["children_spec"]
    if keys is not None and isinstance(value, Mapping):
        if set(value) != set(keys):
            raise EtBackendError(
                f"The program takes the keywords {keys}, not {list(value)}. Pass by position "
                "what the example passed by position."
            )
        value = [value[key] for key in keys]
    if not children or not isinstance(value, list | tuple) or len(value) != len(children):
        return pytree.tree_leaves(value)
    return [leaf for pair in zip(children, value, strict=True) for leaf in _flatten(*pair)]


def _unflatten(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree["type"] is None:
        return next(leaves)
    children = [_unflatten(child, leaves) for child in tree["children_spec"]]
    if (keys := _keys(tree)) is not None:
        return dict(zip(keys, children, strict=True))
    return children if tree["type"] == "builtins.list" else tuple(children)
