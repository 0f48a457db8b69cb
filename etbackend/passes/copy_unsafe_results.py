from torch import fx
from torch.export import ExportedProgram

from etbackend._ir import graphs, programs, state
from etbackend.backend.views import dim_order


def copy_unsafe_results(program: ExportedProgram) -> None:
    """Copy each result that merely aliases a stored tensor or an input, or has the wrong layout."""
    unsafe = dict(state.unsafe_results(program))
    targets = {spec.target or node.name: node for node, spec in programs.inputs(program).items()}
    for index, (spec, result) in enumerate(programs.outputs(program)):
        if spec.target or index in unsafe:  # An optimizer also wants a gradient laid out alike.
            like = targets[spec.target] if spec.target else result
            order = dim_order(like.meta["val"])
            if index in unsafe or order != dim_order(result.meta["val"]):
                _copy_result(program.graph, index, order)
    for body in list(graphs.bodies(program.graph_module))[1:]:
        for index, result in enumerate(graphs.results(body.graph)):
            if getattr(result, "op", None) == "get_attr":  # Control flow cannot return one.
                _copy_result(body.graph, index, dim_order(result.meta["val"]))


def _copy_result(graph: fx.Graph, index: int, order: tuple[int, ...]) -> None:
    results = graphs.results(graph)
    results[index] = graphs.add_copy(graph.output_node(), results[index], order)
    graph.output_node().args = (tuple(results),)
