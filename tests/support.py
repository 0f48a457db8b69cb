"""What the tests share: quick models, the three routes, and a run in the real runtime."""

import shutil
import subprocess
import sys
from pathlib import Path

import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import etbackend
from etbackend._compat import exir
from etbackend._ir import graphs, programs
from etbackend.compiling import read_graph
from etbackend.sample import SampleBackend
from etbackend.testing.case import Model as Model
from etbackend.testing.case import weight as weight

ROOT = Path(__file__).resolve().parents[1]
ROUTES = ("lower", "to_backend", "to_edge_transform_and_lower")


def edge(model, args, **options):
    return to_edge(torch.export.export(model, args), **options)


def lower_by(route, model, args, *partitioners, dynamic_shapes=None):
    if route == "lower":
        return etbackend.lower(model, args, list(partitioners), dynamic_shapes=dynamic_shapes)
    program = model
    if isinstance(model, nn.Module):
        program = torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
    if route == "to_edge_transform_and_lower":
        return to_edge_transform_and_lower(program, partitioner=list(partitioners))
    lowered = to_edge(program)
    for partitioner in partitioners:
        lowered = lowered.to_backend(partitioner)
    return lowered


def load(lowered, *backends):
    for backend in backends or [SampleBackend()]:
        etbackend.runtime.register(backend)
    is_pte = isinstance(lowered, bytes)
    return etbackend.runtime.load(lowered if is_pte else lowered.to_executorch().buffer)


def assert_runs_like(model, lowered, *calls, backends=(), tolerance=1e-4):
    """Run the calls in the runtime and then on `model`, whose state they advance."""
    program = load(lowered, *backends)
    for call in calls:
        got = tree_leaves(program(*tree_map_only(torch.Tensor, torch.clone, call)))
        with torch.no_grad():
            want = tree_leaves(model(*tree_map_only(torch.Tensor, torch.clone, call)))
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, equal_nan=True)


def delegates(lowered, method="forward"):
    return list(graphs.delegates(lowered.exported_program(method).graph_module).values())


def graphs_of(lowered, method="forward"):
    """Return each delegate's graph, as its backend was given it."""
    found = delegates(lowered, method)
    return [read_graph(exir.delegate_info(d), d.original_module, {}) for d in found]


def operators(program):
    return list(map(graphs.op_name, graphs.operators(program.graph_module)))


def host_ops(lowered, method="forward"):
    return operators(lowered.exported_program(method))


def delegated_ops(lowered):
    return [operators(delegate.original_module) for delegate in delegates(lowered)]


def tensors(program):
    return sorted({entry.name for entry in programs.stored(program).values()})


def host_tensors(lowered, method="forward"):
    return tensors(lowered.exported_program(method))


def owned(lowered, method="forward"):
    return [tensors(delegate.original_module) for delegate in delegates(lowered, method)]


def reasons(lowered):
    return {r.reason: r.ops for r in etbackend.explain(lowered).methods[0].refusals}


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


class NegToMul(ExportPass):
    """Multiplies by a tensor of its own in place of `neg`, and so leaves a `get_attr`."""

    minus = -torch.ones(4)

    def call_operator(self, op, args, kwargs, meta):
        if op == ops.edge.aten.neg.default:
            op, args = ops.edge.aten.mul.Tensor, (args[0], self.minus)
        return super().call_operator(op, args, kwargs, meta)


class Foreign(BackendDetails):
    """Somebody else's backend. Tests look at what it was given, and never run it."""

    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(b"foreign")


class Emitting(etbackend.Simulator):
    """Also calls the declared methods, so that a test can look at the nodes that they get."""

    def compile(self, graph):
        for node in graph.nodes:
            self.emit(node)
        for value in graph.constants:
            assert (value.data.dtype, value.data.shape) == (value.dtype, value.shape)
        return super().compile(graph)


OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"


def install(project, site):
    done = python("-m", "pip", "install", *OFFLINE, "--target", site, project)
    assert done.returncode == 0, done.stdout + done.stderr


def installed_wheel(folder):
    """Build a wheel in a folder from a copy of the sources, and return where it is installed."""
    source = folder / "source"
    for name in ("etbackend", "partitioners", "schemas"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    done = python("-m", "pip", "wheel", *OFFLINE, "-w", folder, source)
    assert done.returncode == 0, done.stdout + done.stderr
    install(*folder.glob("*.whl"), folder / "site")
    return folder / "site"
