"""Applies the partitioners, and tries again with what a compiler has refused left out."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram

from etbackend import _compat, _memory, _progress
from etbackend._compat import exir
from etbackend._ir import feedback, meta, programs
from etbackend.compiling import Compiler, Refused
from etbackend.partitioning.adapter import compile_with
from etbackend.partitioning.logged import logged_reasons
from etbackend.partitioning.partitioner import backend_of
from etbackend.partitioning.plan import untagged
from etbackend.passes import stages
from etbackend.passes.runner import Method, run
from etbackend.probing.target import ProbedTarget
from etbackend.target import edits_graphs


class Probing(Enum):
    """What shows that somebody else's partitioner takes an operator."""

    NONE = auto()  # Nothing is legalized for it.
    TAGS = auto()
    COMPILES = auto()  # Its backend also compiles the probe, which is slow.


def delegate(
    manager: EdgeProgramManager, methods: Sequence[Method], compiler: Compiler, probing: Probing
) -> EdgeProgramManager:
    """Apply each method's partitioners in turn. The methods end with the manager's programs."""
    while any(method.partitioners for method in methods):
        worked_on = [method.program.graph for method in methods]
        for method in methods:
            method.probed = _probed(method, probing)
        try:
            manager = _until_accepted(manager, methods, compiler)
        finally:
            compiler.finish()
        for method in methods:
            method.program = manager.exported_program(method.name)
            method.partitioners = method.partitioners[1:]
        _memory.release_after(worked_on)
    return manager


def _probed(method: Method, probing: Probing) -> ProbedTarget | None:
    """Return a target for the next partitioner if it has none. `explain` uses one that is off."""
    if not method.partitioners or method.targets[0]:
        return None
    partitioner = method.partitioners[0]
    whole = method.preserved_ops.intersection(partitioner.ops_to_not_decompose(method.program)[0])
    return ProbedTarget(
        partitioner, whole, probing is not Probing.NONE, probing is Probing.COMPILES
    )


def _until_accepted(
    manager: EdgeProgramManager, methods: Sequence[Method], compiler: Compiler
) -> EdgeProgramManager:
    modules = [method.program.graph_module for method in methods]
    feedback.number_operators(modules)
    while True:
        try:
            return _attempt(manager, list(map(_to_edit, methods)), compiler)
        except Refused as refused:
            feedback.record(modules, refused.blames)


def _to_edit(method: Method) -> Method:
    """Each attempt legalizes a copy, so that an operator that ends on the host is as it was."""
    if edits_graphs(method.next_target):
        return replace(method, program=programs.copy_program(method.program))
    return method


def _attempt(
    manager: EdgeProgramManager, methods: Sequence[Method], compiler: Compiler
) -> EdgeProgramManager:
    run(stages.FOR_A_PARTITIONER, methods)
    _memory.release_after(method.program.graph for method in methods)
    _progress.report("partitioning")
    manager = exir.with_methods(manager, {method.name: method.program for method in methods})
    with contextlib.ExitStack() as stack:
        stack.callback(exir.release_graphs)
        tag = functools.partial(_tag_only, compiler, stack)
        waiting = [method for method in methods if method.partitioners]
        return manager.to_backend({m.name: functools.partial(tag, m) for m in waiting})


def _tag_only(
    compiler: Compiler, stack: contextlib.ExitStack, method: Method, program: ExportedProgram
) -> PartitionResult:
    """Leave the finishing to `lower`: a later partitioner may take what this one kept whole."""
    partitioner = method.partitioners[0]
    with logged_reasons() as reasons:
        result = exir.to_edge_transform_and_lower(partitioner, program)
    for node, reason in reasons.items():
        is_said = any(refusal.reason.endswith(reason) for refusal in meta.refusals(node))
        if node.meta.get(meta.TAG) not in result.partition_tags and not is_said:
            meta.add_refusal(node, untagged(node, type(partitioner).__name__, reason))
    if isinstance(method.probed, ProbedTarget):
        method.probed.note(result)
    if not backend_of(partitioner):
        programs.persist_delegated_buffers(result.tagged_exported_program)
    exir.cancel_callback(result.tagged_exported_program)
    compile_with(result.tagged_exported_program, compiler)
    # ExecuTorch 1.5 would generate the whole graph's code again for each partition.
    stack.enter_context(_compat.recompiling_once(result.tagged_exported_program.graph_module))
    return result
