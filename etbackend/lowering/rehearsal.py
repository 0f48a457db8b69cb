"""Keeps a model that was legalized for somebody else's partitioner only if it works.

A partitioner may tag what its compiler then fails at, or compiles wrongly, and larger delegates
meet more such faults. So the result is run, where the installed runtime has its backends.
"""

import contextlib
import io
import math
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from etbackend import _progress
from etbackend._compat import exir, pytree
from etbackend._ir import graphs, meta, programs, quantization, tensors
from etbackend._ir.reference import Reference
from etbackend.errors import summary, warn
from etbackend.lowering.delegating import Probing
from etbackend.lowering.manager import LoweredProgram
from etbackend.numerics import decibels
from etbackend.passes.runner import Method

_LARGEST = 2 << 30  # Bytes of weights. To run a model takes two more copies of them.
# Decibels that need no second opinion. One rounding that goes the other way costs integers many.
_ENOUGH_IN_FLOAT32, _ENOUGH_OTHERWISE = 70, 20
_ALL_WRONG = -200
_WORSE = 10  # Decibels below the model that is not legalized.


def if_it_works(
    lower: Callable[[Sequence[Method], Probing], LoweredProgram], methods: Sequence[Method]
) -> LoweredProgram:
    """Return the legalized result of `lower`, or else with a warning the plain one."""

    def finish(probing: Probing) -> LoweredProgram:
        copies = [replace(m, program=programs.copy_program(m.program)) for m in methods]
        return lower(copies, probing)

    failure = ""
    for probing in (Probing.TAGS, Probing.COMPILES):
        try:
            lowered = finish(probing)
            break
        except Exception as error:
            failure = summary(error)
    else:
        plain = finish(Probing.NONE)  # If the fault is not the rewrites', this raises it.
        warn(f"The model is lowered without legalize, since it failed with it ({failure}).")
        return plain
    if not _is_worth_running(lowered, methods):
        return lowered
    _progress.report("running the legalized model")
    closeness = _decibels(lowered, methods)
    if closeness >= min(map(_enough, methods)):
        return lowered
    if _decibels(plain := finish(Probing.NONE), methods) <= closeness + _WORSE:
        return lowered
    outcome = "gave wrong results for" if math.isfinite(closeness) else "could not run"
    warn(f"The model is lowered without legalize, since its backend {outcome} the rewritten one.")
    return plain


def _is_worth_running(lowered: LoweredProgram, methods: Sequence[Method]) -> bool:
    modules = [program.graph_module for program in exir.methods(lowered).values()]
    delegates = [each for module in modules for each in graphs.delegates(module).values()]
    if not any(map(meta.rewrites, modules)):
        return False
    stored = programs.with_delegated(*(method.program for method in methods))
    sizes = {tensors.identity(entry.tensor): entry.tensor.nbytes for entry in stored}
    registry = exir.load_runtime().Runtime.get().backend_registry
    return sum(sizes.values()) <= _LARGEST and all(
        not exir.delegate_info(each) and registry.is_available(each.backend_id)
        for each in delegates
    )


def _enough(method: Method) -> float:
    nodes = graphs.operators(method.program.graph_module)
    dtypes = {getattr(val, "dtype", None) for node in nodes for val in graphs.result_vals(node)}
    if dtypes & {torch.float16, torch.bfloat16} or any(map(quantization.is_conversion, nodes)):
        return _ENOUGH_OTHERWISE
    return _ENOUGH_IN_FLOAT32


def _decibels(lowered: LoweredProgram, methods: Sequence[Method]) -> float:
    """Return how close the worst result is to PyTorch's, on the examples. Minus infinity fails."""
    found = [math.inf]
    exir.start_thread_pool()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            tempfile.NamedTemporaryFile(suffix=".pte") as file,  # Bytes would be one more copy.
        ):
            lowered.to_executorch(shared_arenas=True).write_to_file(file)
            file.flush()
            for method in methods:
                if examples := method.aten and method.aten.example_inputs:
                    found += _compared(file.name, method, pytree.tree_leaves(examples))
    except Exception:
        return -math.inf
    return min(found)


def _compared(path: str, method: Method, inputs: Sequence[object]) -> list[float]:
    program = exir.load_runtime().Runtime.get().load_program(path)  # With its state as new.
    got = program.load_method(method.name).execute(tensors.clones(inputs))
    with torch.random.fork_rng(devices=[]):
        wanted = Reference(method.program)(tensors.clones(inputs))
    pairs = zip(got[len(got) - len(wanted) :], wanted, strict=True)
    return [_closeness(*pair) for pair in pairs if isinstance(pair[1], Tensor)]


def _closeness(got: Tensor, want: Tensor) -> float:
    """A number in the place of a NaN or an infinity is as wrong as can be."""
    return decibels(got, want) if torch.equal(got.isfinite(), want.isfinite()) else _ALL_WRONG
