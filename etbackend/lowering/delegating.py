"""Applies the partitioners, and tries again with what a compiler has refused left out."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from etbackend import _progress
from etbackend._compat import exir
from etbackend._ir import feedback, meta, programs
from etbackend.compiling import Compiler, Refused
from etbackend.partitioning.adapter import compile_with
from etbackend.partitioning.logged import logged_reasons
from etbackend.partitioning.plan import untagged
from etbackend.passes import stages
from etbackend.passes.runner import Method, run
from etbackend.target import edits_graphs


def delegate(
    manager: EdgeProgramManager, methods: Sequence[Method], compiler: Compiler
) -> EdgeProgramManager:
    """Apply each method's partitioners in turn. The methods end with the manager's programs."""
    while any(method.partitioners for method in methods):
        try:
            manager = _until_accepted(manager, methods, compiler)
        finally:
            compiler.finish()
        for method in methods:
            method.program = manager.exported_program(method.name)
            method.partitioners = method.partitioners[1:]
    return manager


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
    if any(map(edits_graphs, method.targets[:1])):
        return replace(method, program=programs.copy_program(method.program))
    return method


def _attempt(
    manager: EdgeProgramManager, methods: Sequence[Method], compiler: Compiler
) -> EdgeProgramManager:
    run(stages.FOR_A_PARTITIONER, methods)
    _progress.report("partitioning")
    manager = exir.with_methods(manager, {method.name: method.program for method in methods})
    taggers = {
        method.name: functools.partial(_tag_only, method.partitioners[0], compiler)
        for method in methods
        if method.partitioners
    }
    try:
        return manager.to_backend(taggers)
    finally:
        exir.release_graphs()


def _tag_only(
    partitioner: Partitioner, compiler: Compiler, program: ExportedProgram
) -> PartitionResult:
    """Leave the finishing to `lower`: a later partitioner may take what this one kept whole."""
    with logged_reasons() as reasons:
        result = partitioner(program)
    for node, reason in reasons.items():
        is_said = any(refusal.reason.endswith(reason) for refusal in meta.refusals(node))
        if node.meta.get(meta.TAG) not in result.partition_tags and not is_said:
            meta.add_refusal(node, untagged(node, type(partitioner).__name__, reason))
    exir.cancel_callback(result.tagged_exported_program)
    compile_with(result.tagged_exported_program, compiler)
    return result
