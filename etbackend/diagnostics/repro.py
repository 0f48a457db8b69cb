"""Turns some of a delegate's operators into a small program that stands alone."""

import inspect
import io
import math
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _files
from etbackend._compat import exir
from etbackend._ir import graphs, programs
from etbackend.backend.device import OWN_SPECS
from etbackend.backend.operators import can_stay_whole

Values = Mapping[fx.Node, Any]
"""What every node of a delegate's graph held during one call."""


@dataclass(frozen=True)
class Repro:
    """A script and the tensors that it reads."""

    source: str
    data: dict[str, Any]
    state: tuple[str, ...]
    """The user's names for the state that it keeps."""

    def fails(self, backend: object) -> bool:
        """Run the script itself, so that the one which is saved is known to fail."""
        script: dict[str, Any] = {"__name__": "repro"}
        exec(compile(self.source, "repro.py", "exec"), script)
        try:
            return not script["reproduce"](backend, self.data).matches
        except Exception:  # A backend need not compile every fragment of what it was given.
            return False

    def save(self, folder: _files.StrPath) -> Path:
        script = _files.make_folder(folder) / "repro.py"
        torch.save(self.data, data := io.BytesIO())
        files: Any = {script: self.source.encode(), script.with_suffix(".pt"): data.getvalue()}
        _files.write_bytes(files)
        return script


def build(
    delegate: Any, nodes: Sequence[fx.Node], calls: Sequence[Values], options: Mapping[str, Any]
) -> Repro:
    """Return a program that runs `nodes` on what they were given in each of `calls`.

    Args:
        options: `tolerance` and `native`, for the comparison that the program makes.
    """
    piece = _Piece(delegate.original_module, nodes, calls[0])
    backend = exir.delegate_info(delegate)
    ops = dict.fromkeys(exir.unwrap(node.target) for node in nodes)
    specs = {spec.key: spec.value for spec in delegate.compile_specs if spec.key not in OWN_SPECS}
    template = string.Template(Path(__file__).with_name("repro.py.tmpl").read_text())
    source = template.substitute(
        parameters="".join(f", {piece.names[node]}" for node in piece.inputs),
        body="\n        ".join(piece.lines),
        whole=", ".join(f"torch.ops.{op}" for op in ops if can_stay_whole(op)),
        ops=repr(list(map(str, ops))),
        specs=repr(specs),
        own_state=bool(piece.state),
        backend=_construction(backend, delegate.backend_id),
        options=", ".join(f"{key}={value!r}" for key, value in options.items()),
    )
    data = {
        "tensors": {name: tensor.detach().clone() for name, tensor in piece.tensors.items()},
        "calls": [tuple(call[node].detach().clone() for node in piece.inputs) for call in calls],
    }
    return Repro(source, data, tuple(piece.state))


class _Piece:
    """The body of a `forward`. Its variables are numbered, so no user's name becomes code."""

    def __init__(self, program: ExportedProgram, nodes: Sequence[fx.Node], values: Values) -> None:
        self.values, self.stored = values, programs.stored(program)
        members = {*nodes, *(x for node in nodes for x in node.users if graphs.is_getitem(x))}
        self.state = {k: new for k, new in programs.updates(program).items() if new in members}
        self.names: dict[fx.Node, str] = {}
        self.inputs: list[fx.Node] = []
        self.tensors: dict[str, Tensor] = {}
        self.lines: list[str] = []
        for node in sorted(members):
            if graphs.is_getitem(node):
                value = f"{self.text(node.args[0])}[{node.args[1]}]"
            else:
                args = [*map(self.text, node.args)]
                args += [f"{key}={self.text(item)}" for key, item in node.kwargs.items()]
                value = f"torch.ops.{graphs.op_name(node)}({', '.join(args)})"
            self.lines.append(f"{self.name(node)} = {value}")
        for node, entry in self.stored.items():
            if entry.name in self.state:
                self.lines.append(f"{self.text(node)}.copy_({self.text(self.state[entry.name])})")
        leaving = [n for n in sorted(members) if not members.issuperset(n.users)]
        results = [self.names[node] for node in leaving if node not in self.state.values()]
        self.lines.append(f"return [{', '.join(results)}]")

    def name(self, node: fx.Node) -> str:
        return self.names.setdefault(node, f"v{len(self.names)}")

    def text(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self.text, argument))}]"
        if isinstance(argument, torch.device):
            return '"cpu"'
        if isinstance(argument, float) and not math.isfinite(argument):
            return f'float("{argument}")'
        if not isinstance(argument, fx.Node):
            return repr(argument)
        if argument in self.names:
            return self.names[argument]
        if not isinstance(self.values[argument], Tensor):
            return self.text(self.values[argument])
        entry = self.stored.get(argument)
        if entry and (not entry.mutated or entry.name in self.state):
            name = f"t{len(self.tensors)}"
            self.tensors[name], self.names[argument] = entry.tensor, f"self.{name}"
        else:
            self.inputs.append(argument)
        return self.name(argument)


def _construction(backend: object, backend_id: str) -> str:
    """Return code that sets `backend`, with the options that its constructor kept as given."""
    if backend is None:
        cls = next(cls for cls in BackendDetails.__subclasses__() if cls.__name__ == backend_id)
        return f"backend = find({cls.__module__ + ':' + cls.__qualname__!r})"
    cls = type(backend)
    kept = {key: getattr(backend, key, ...) for key in inspect.signature(cls).parameters}
    simple = [f"{k}={v!r}" for k, v in kept.items() if isinstance(v, int | float | str | bytes)]
    return f"backend = find({cls.__module__ + ':' + cls.__qualname__!r})({', '.join(simple)})"
