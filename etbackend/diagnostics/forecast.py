"""What `legalize` would gain a backend that has it off, from trying it on a copy of the program."""

import warnings

from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import editing, feedback, graphs, meta, programs
from etbackend.diagnostics.placements import Forecast
from etbackend.legalization.driver import fit
from etbackend.lowering import tracing


@tracing.exclusively()
def forecast(lowered: ExportedProgram) -> Forecast | None:
    target = lowered.graph_module.meta.get(meta.TARGET)
    on_host = graphs.operators(lowered.graph_module)
    hopeful = (node for node in on_host if not feedback.was_refused(node))
    refusals = (refusal for node in hopeful for refusal in meta.refusals(node))
    if not target or target.rewriting.is_enabled or not any(map(meta.is_rewritable, refusals)):
        return None
    program = programs.copy_program(lowered)
    feedback.make_final(program.graph_module)
    for call, delegate in graphs.delegates(program.graph_module).items():
        inner = delegate.original_module
        units = {node.meta.get(meta.UNIT, meta.Unit("")) for node in inner.graph.nodes}
        if target.name in {unit.partitioner for unit in units} and not programs.updates(inner):
            _inline(call, inner)
    editing.sweep(program.graph_module)
    programs.restore_invariants(program)
    try:
        with warnings.catch_warnings(action="ignore"):
            target = target.with_rewriting()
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
