"""What `legalize` would gain a backend that has it off, from trying it on a copy of the program."""

import warnings

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import editing, feedback, graphs, meta, programs
from etbackend.diagnostics.placements import Forecast
from etbackend.legalization.driver import fit
from etbackend.lowering import tracing
from etbackend.passes.targeting import remove_tags
from etbackend.target import KeptTarget


@tracing.exclusively()
def forecast(lowered: ExportedProgram) -> Forecast | None:
    """Of several partitioners, it tells of the one that would leave least on the host."""
    notes = lowered.graph_module.meta
    targets = filter(None, [*notes.get(meta.PROBED, ()), notes.get(meta.TARGET)])
    found = (_tried(lowered, target) for target in targets if not target.rewriting.is_enabled)
    return min(filter(None, found), key=lambda then: then.host_operators, default=None)


def _tried(lowered: ExportedProgram, kept: KeptTarget) -> Forecast | None:
    on_host = graphs.operators(lowered.graph_module)
    hopeful = (node for node in on_host if not feedback.was_refused(node))
    refusals = (refusal for node in hopeful for refusal in meta.refusals(node))
    if not any(on_host if kept.rewriting.is_weighed else map(meta.is_rewritable, refusals)):
        return None
    program = programs.copy_program(lowered)
    feedback.make_final(program.graph_module)
    for call, delegate in graphs.delegates(program.graph_module).items():
        if kept.has_made(delegate) and not programs.updates(delegate.original_module):
            _inline(call, delegate.original_module)
    remove_tags(program)
    editing.sweep(program.graph_module)
    programs.restore_invariants(program)
    try:
        with warnings.catch_warnings(action="ignore"):
            target = kept.with_rewriting()
            (program,) = fit([program], [target], wraps=False)
            partitions, refused, _ = target.plan(program)
    except Exception:  # The author's hooks were not written for this, and the rest is worth having.
        return None
    then = Forecast(len(partitions) + len(graphs.delegates(program.graph_module)), len(refused))
    has_fewer = then.delegates < len(graphs.delegates(lowered.graph_module))
    return then if has_fewer or then.host_operators < len(on_host) else None


def _inline(call: fx.Node, inner: ExportedProgram) -> None:
    """Put a delegate's operators back in the place of its call."""
    copies = dict(zip(programs.user_inputs(inner), call.args[1:], strict=True))
    for node, entry in programs.stored(inner).items():
        copies[node] = graphs.add_attribute(call, entry.name, entry.tensor)
    with call.graph.inserting_before(call):
        for node in inner.graph.nodes:
            if node.op == "call_function":
                copies[node] = call.graph.node_copy(node, copies.__getitem__)
    graphs.replace_results(call, [copies[result] for result in programs.user_outputs(inner)])
