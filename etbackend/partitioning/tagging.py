"""The edits around a plan: readying a program for it, and writing it into the nodes' metadata."""

from executorch.exir import ExecutorchBackendConfig
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from etbackend import _compat, validation
from etbackend._compat import exir
from etbackend._ir import graphs, meta, programs
from etbackend.backend.base import Backend
from etbackend.backend.graph import members
from etbackend.backend.operators import can_stay_whole
from etbackend.errors import EtBackendError, warn
from etbackend.partitioning.adapter import CompileJob
from etbackend.partitioning.plan import Plan
from etbackend.passes import stages
from etbackend.passes.runner import Method, run, run_on


def before_decomposition(program: ExportedProgram) -> ExportedProgram:
    """Return a copy of an ATen program that `to_edge` can convert.

    Call it from `transform_for_pre_decomposition`.
    """
    return run_on(programs.copy_program(program), stages.BEFORE_DECOMPOSITION)


def before_planning(program: ExportedProgram) -> ExportedProgram:
    """Return the program that `partition` should tag, with its stray tensors as buffers.

    Lowering takes tensors out of it, and not out of the caller's.
    """
    if not isinstance(program, ExportedProgram) or program.dialect != "EDGE":
        raise EtBackendError(
            "A partitioner takes an edge program. Call to_edge(export(model, args)) first, "
            "or use etbackend.lower()."
        )
    return run_on(_compat.detached_program(program), stages.BEFORE_PLANNING)


def write_plan(plan: Plan, partitioner: Partitioner) -> PartitionResult:
    """Tag the plan's program, and return what `partition` should.

    After `to_backend`, the result is validated and finished. That includes decomposing what
    `partitioner` kept whole and did not take.
    """
    tags = {node: partition.tag for partition in plan.partitions for node in partition.nodes}
    for node, tag in tags.items():
        node.meta[meta.TAG] = tag
    units = ((unit, partition.split) for partition in plan.partitions for unit in partition.units)
    for position, (unit, split) in enumerate(units):
        size = len(members(unit))
        mark = meta.Unit(plan.partitioner, position, size, unit.emitter, unit.scheme, split)
        for node in members(unit):
            node.meta[meta.UNIT], node.meta[meta.ABSORBED] = mark, node in unit.absorbed
    for node, refusal in plan.refusals.items():
        meta.add_refusal(node, refusal)
    for node, entry in programs.stored(plan.program).items():
        holders = {node: plan.owners[node]}
        if plan.owners[node].tag and node.graph is not plan.program.graph:
            # ExecuTorch copies a shared tensor for each reader in the top-level graph only.
            copies = graphs.copy_for_each_reader(node)
            holders = {copy: meta.Owner(tag=tags.get(next(iter(copy.users)))) for copy in copies}
        for holder, owner in holders.items():
            holder.meta.pop(meta.TAG, None)
            if owner.tag:
                holder.meta[meta.TAG] = owner.tag
            if owner.tag or owner.reason:
                holder.meta[meta.OWNER] = owner._replace(partitioner=plan.partitioner)
        if entry.is_state and not node.meta.get(meta.KEEP_INITIAL_VALUE):
            node.meta[meta.KEEP_INITIAL_VALUE] = meta.KEPT_BY_US  # Its value is fake here.
    result = PartitionResult(plan.program, {p.tag: p.spec for p in plan.partitions})
    return hand_over(result, partitioner, plan.partitioner, plan.backend)


def hand_over(
    result: PartitionResult, partitioner: Partitioner, name: str, backend: Backend | None
) -> PartitionResult:
    """Ready the tags, as they now are, for compiling, and arrange for what follows lowering."""
    if not isinstance(result, PartitionResult):
        raise EtBackendError(f"{name}.partition() must return what super() returned.")
    program, tags = result.tagged_exported_program, result.partition_tags
    job = backend and CompileJob(backend, frozenset(programs.updates(program)))
    for node in graphs.operators(program.graph_module):
        if node.meta.get(meta.TAG) in tags:
            node.meta.setdefault(meta.UNIT, meta.Unit(name))
            if job:
                node.meta.setdefault(meta.JOB, job)
        elif node.meta.pop(meta.UNIT, None):
            reason, op = f"{name}.partition() removed its tag", graphs.op_name(node)
            meta.add_refusal(node, meta.Refusal(name, meta.Kind.UNTAGGED, reason, op, node.name))

    def is_lowered(program: ExportedProgram) -> bool:
        return not any(
            node.op == "call_module"
            or (node.meta.get(meta.TAG) in tags and graphs.is_operator(node))
            for node in graphs.host_nodes(program.graph_module)
        )

    preserved_ops = set(filter(can_stay_whole, partitioner.ops_to_not_decompose(program)[0]))

    def finish(program: ExportedProgram) -> None:
        exir.release_graphs()
        validation.check_own_delegates(program)
        _warn_of_alignment(program)
        method = Method(program, preserved_ops=preserved_ops)
        run(stages.AFTER_LOWERING + stages.FOR_THE_HOST, [method])

    exir.watch(program, is_lowered, finish)
    return result


def _warn_of_alignment(program: ExportedProgram) -> None:
    delegates = graphs.delegates(program.graph_module).values()
    wanted = max((each for delegate in delegates for each in exir.alignments(delegate)), default=1)
    if wanted > ExecutorchBackendConfig().segment_alignment:
        warn(
            f"A backend wants its data aligned to {wanted} bytes, which a plain to_executorch() "
            f"ignores. Use etbackend.save(), or a config with segment_alignment={wanted}."
        )
