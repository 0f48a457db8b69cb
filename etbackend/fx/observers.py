"""Quantize a shared embedding table once, for all of its readers."""

import copy
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from etbackend._ir.quantization import operator_name
from etbackend.errors import EtBackendError
from etbackend.fx.attributes import fetch, install, require_graph_module, share_copy, tensor_reads
from etbackend.fx.quantized import LOOKUPS, SLICES

_VIEWS = SLICES | {f"aten::{op}" for op in ("t", "transpose", "permute", "numpy_T", "detach")}


def share_table_observers(prepared: GraphModule) -> GraphModule:
    """Return a copy in which all readers of an embedding table see one quantization of it.

    Call it between `prepare_pt2e` or `prepare_qat_pt2e` and calibration. One observer then sees
    the whole table, and readers take their slices afterwards, even those that the quantizer left
    in floating point. A projection's observer is preferred to a lookup's, since integer matrix
    kernels accept fewer grids.
    """
    require_graph_module(prepared, "share_table_observers")
    observers = {node.target for node in prepared.graph.nodes if _is_observer(prepared, node)}
    if not observers:
        raise EtBackendError(
            "The graph module has no observers. Call share_table_observers() on the result of "
            "prepare_pt2e() or prepare_qat_pt2e(), before calibration."
        )
    result = share_copy(prepared)
    # Calibration writes to the observers' tensors, so the copy needs its own.
    memo: dict[int, Any] = {}
    for target in observers:
        install(result, target, copy.deepcopy(fetch(prepared, target), memo))
    for target, reads in tensor_reads(result).items():
        _share(result, target, reads)
    result.recompile()
    return result


def _is_observer(module: GraphModule, node: Node) -> bool:
    called = fetch(module, str(node.target)) if node.op == "call_module" else None
    return hasattr(called, "calculate_qparams")


def _share(module: GraphModule, target: str, reads: list[Node]) -> None:
    # Each node that holds the table or a part of it, and whether its rows are still the table's.
    upright = dict.fromkeys(reads, True)
    observers, readers = [], []
    pending = list(reads)
    for node in pending:
        for user in node.users:
            if _is_observer(module, user):
                observers.append(user)
            elif operator_name(user) not in _VIEWS:
                readers.append((user, node))
                continue
            upright[user] = upright[node] and operator_name(user) not in _VIEWS - SLICES
            pending.append(user)
    is_table = any(_is_lookup(reader) and reader.args[0] is node for reader, node in readers)
    if not is_table or not observers or len(readers) == 1:
        return

    chosen = min(observers, key=lambda node: (not upright[node], all(map(_is_lookup, node.users))))
    _check(module, target, observers, chosen, upright[chosen])
    for node in observers:
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
    users = {user: read for read in reads for user in read.users}
    with module.graph.inserting_after(reads[0]):
        whole = module.graph.call_module(str(chosen.target), (reads[0],))
    for user, read in users.items():
        user.replace_input_with(read, whole)


def _is_lookup(node: Node) -> bool:
    return operator_name(node) in LOOKUPS


def _check(
    module: GraphModule, target: str, observers: list[Node], chosen: Node, upright: bool
) -> None:
    observer: nn.Module = fetch(module, str(chosen.target))
    ranges = [getattr(part, "min_val", None) for part in observer.modules()]
    if any(low is not None and torch.isfinite(low).any() for low in ranges):
        raise EtBackendError(
            f"The observer of {target!r} has already seen data. Call share_table_observers() "
            "straight after preparing the model, and calibrate its result."
        )
    if not upright and "per_channel" in str(getattr(observer, "qscheme", "")):
        raise EtBackendError(
            f"{target!r} is quantized per channel only after a transpose, so that observer does "
            "not fit the table. Have the quantizer annotate the embedding too."
        )
    # A bias may take its scale from the weight's observer, and then needs that observer's rows.
    changed = [n for n in observers if n is not chosen or n.all_input_nodes[0].op != "get_attr"]
    changed_ids = {id(fetch(module, str(node.target))) for node in changed}
    for part in module.modules():
        if any(id(source) in changed_ids for source in getattr(part, "obs_or_fqs", ())):
            raise EtBackendError(
                f"The quantizer derives a bias's scale from a slice of {target!r}. Leave that "
                "bias in floating point, or project with the whole table and slice the result."
            )
