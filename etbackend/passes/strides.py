"""The passes for views and memory layouts that PyTorch has and ExecuTorch lacks."""

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from etbackend import _compat
from etbackend._compat import fakes
from etbackend._ir import graphs, mutation, programs, tensors
from etbackend._ir.sources import source_of, standing_for
from etbackend.backend.views import dim_order
from etbackend.errors import EtBackendError

aten = torch.ops.aten
_EAGER = {
    aten.conj.default: aten.conj_physical.default,
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}


def anchor_as_strided(program: ExportedProgram) -> None:
    """Have `as_strided` read the tensor that owns the memory, in the order of that memory.

    Its strides count in memory that a view shares, and `to_edge` turns every view into a copy.
    """
    for node in graphs.operators(program.graph_module):
        if node.target in (aten.as_strided.default, aten.as_strided_copy.default):
            source = node.all_input_nodes[0]
            owner, view = _owner(source), source.meta["val"]
            if owner is source and view.is_contiguous():
                continue
            offset = _offset(node, owner)
            order = list(dim_order(owner.meta["val"]))
            flat = graphs.add_call(node, aten.permute.default, owner, order)
            if not isinstance(offset, int) or not flat.meta["val"].is_contiguous():
                raise EtBackendError(
                    f"The as_strided at {graphs.source_line(node)} counts in the memory of a view, "
                    "which ExecuTorch does not keep. Call it on x.clone(), with strides to match."
                )
            node.args, node.kwargs = (flat, *node.args[1:3], offset), {}


def _owner(node: fx.Node) -> fx.Node:
    """Return the nearest tensor behind `node` that spans their common memory, or else the first."""
    val = node.meta["val"]
    if _spans_its_memory(val):
        return node
    for source in graphs.producer(node).all_input_nodes[:1]:
        if _compat.storage_id(source.meta["val"]) == _compat.storage_id(val):
            return _owner(source)
    return node


def _spans_its_memory(val: Tensor) -> bool:
    size = val.numel() * val.element_size()
    return 0 not in val.stride() and str(size) == str(val.untyped_storage().nbytes())


def _offset(node: fx.Node, owner: fx.Node) -> object:
    given = node.args[3] if len(node.args) > 3 else node.kwargs.get("storage_offset")
    start = node.all_input_nodes[0].meta["val"].storage_offset() if given is None else given
    return start if isinstance(start, fx.Node) else start - owner.meta["val"].storage_offset()


def straighten_nonzero(program: ExportedProgram) -> None:
    """Make a row-major copy of what `nonzero` returns. `to_edge` cannot cast its own layout."""
    for node in graphs.operators(program.graph_module):
        is_search = node.target in (aten.nonzero.default, aten.argwhere.default)
        if is_search and node.meta["val"].shape[1] > 1:
            graphs.pass_through(node, aten.clone.default, memory_format=torch.contiguous_format)


def resolve_lazy_views(program: ExportedProgram) -> None:
    """Compute each conjugate and negation that PyTorch would only note on a view."""
    for body in graphs.bodies(program.graph_module):
        bases, written = mutation.bases(body.graph), mutation.written(body.graph)
        for node in body.graph.nodes:
            if node.op == "call_function" and node.target in _EAGER and bases[node] not in written:
                node.target = _EAGER[node.target]


def make_dense(program: ExportedProgram) -> None:
    """Lay out the stored tensors as the runtime can hold them.

    ExecuTorch skips parameters, and in 1.5 it does this too late for some tensors and operators.
    """
    lifted = [entry for node, entry in programs.stored(program).items() if node.op == "placeholder"]
    strided = [entry for entry in lifted if not tensors.is_dense(entry.tensor)]
    for entry in strided:
        dense = standing_for(source_of(entry.tensor), tensors.row_major(entry.tensor.detach()))
        programs.replace_tensor(program, entry, dense)
        entry.node.meta["val"] = fakes.fake(dense, program.graph)
    for node in graphs.operators(program.graph_module):
        if strided and node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default  # It may have relied on the old strides.
