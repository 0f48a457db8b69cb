"""Every key that etbackend uses in `node.meta`, and the records that a plan leaves under them."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from torch import fx


class Mark(NamedTuple):
    """A key inside a node's "custom" dict, which alone survives a decomposition and an export."""

    key: str

    def is_on(self, node: fx.Node) -> bool:
        return self.key in node.meta.get("custom", {})

    def of(self, node: fx.Node | fx.GraphModule, default: Any = None) -> Any:
        return node.meta.get("custom", {}).get(self.key, default)

    def put(self, node: fx.Node | fx.GraphModule, value: object = True) -> None:
        """Copies of a node share its dict, so this replaces the dict."""
        node.meta["custom"] = {**node.meta.get("custom", {}), self.key: value}

    def remove(self, node: fx.Node) -> None:
        if self.is_on(node):
            node.meta["custom"] = {k: v for k, v in node.meta["custom"].items() if k != self.key}


# ExecuTorch's keys.
TAG = "delegation_tag"
KEEP_INITIAL_VALUE = "et_init_buffer"
KEPT_BY_US = "etbackend"  # Its value when we set it, which is as true as a user's True.
EXTERNAL = "constant_tag"
SPAN = "etbackend_span"  # Ours: the `Span` of a result that is to be quantized.
KEPT = "etbackend_kept"  # Ours: on what a mask keeps, or a masked softmax in float, the axis.
RESULT = frozenset({"val", "tensor_meta", SPAN, KEPT})  # They describe a value, not its origin.
HANDLE = "debug_handle"

FEEDBACK = "etbackend_feedback"  # Under `lower`: see `_ir.feedback`.
PLACE = ("stack_trace", "nn_module_stack", HANDLE, FEEDBACK)  # Where in the model a node is from.

# Written by passes.
SHARED_STATE = "etbackend_shared_state"  # On a buffer that one method changes and another uses.
IN_THE_RUNTIME = "etbackend_in_the_runtime"  # On the same in a delegate: the runtime shares it.
FOLLOWS = "etbackend_follows"  # "reader" or "producer": the neighbour to stay with.
DIGEST = "etbackend_digest"  # On a weight that the model still shares: its identity and its hash.
CORRECTED = "etbackend_corrected"  # On the parts of a workaround, which need no other.
NAME = "etbackend_name"  # On a get_attr: the user's name for the tensor.
ORIGINS = "etbackend_origins"  # On a computed constant: see `Stored.origins`.

# Written by legalization.
PRECOMPUTED = "etbackend_precomputed"  # On a stored tensor that is made from shapes, not weights.
_MERGED = "etbackend_merged"  # The handles of the other operators that a node has taken in.
REWRITTEN = Mark("etbackend_rewritten")  # On the parts of a rewrite.
_LEFT_OUT = Mark("etbackend_left_out")  # A `Reason` for each step that passed a node over.
REWRITE, INTEGERS = "rewrite", "integers"  # Two such steps. The others are named after their forms.
ARRANGEMENT = Mark("etbackend_arrangement")  # The moves from a part's result to the model's.
_REWRITES = Mark("etbackend_rewrites")  # The log of a graph's rewrites.

# Written by quantization.
TO_QUANTIZE = Mark("etbackend_to_quantize")  # Checks see it in integers. Any preferred scheme.
PINNED = Mark("etbackend_pinned")  # On an operator that the caller wants in float.
INSISTS = "etbackend_insists"  # While rewrites are sought: it may not have fewer bits than that.
FAINT = Mark("etbackend_faint")  # On an operator whose results span little in calibration.
QUANTIZED = Mark("etbackend_quantized")  # On an operator that was quantized: its name at the time.
SCHEME = Mark("etbackend_scheme")  # On the same: its scheme's repr, which a .pt2 file can hold.
MASK = "etbackend_mask"  # On what the host computes of a mask.
MASK_VARIES = "etbackend_mask_varies"  # On a softmax whose mask depends on the call, and its parts.
MASKING = "etbackend_masking"  # On what applies a mask. Its scores keep their scale.
SATURATES = Mark("etbackend_saturates")  # On a result whose range stops where its reader is flat.
DIVISORS = Mark("etbackend_divisors")  # On an equalized result: what its channels were divided by.
FINDINGS = Mark("etbackend_findings")  # On a graph: how close it stays to the float model.
ROTATED = Mark("etbackend_rotated")  # On a result that is in a rotated stream, unlike the model's.
METHOD = "etbackend_method"  # While methods are in one graph: the one that a node is from.
TWINS = "etbackend_twins"  # Likewise: a number for the operators that compute the same in each.
LIKE = "etbackend_like"  # On an operator that was added since planning: whose scheme it has.
CHOSEN = "etbackend_chosen"  # How an operator is to be annotated.
BUILT_IN = "etbackend_built_in"  # On the graph module: the tensors that were taken as constants.

# Written from a plan.
ABSORBED = "etbackend_absorbed"  # On a quantize, dequantize or permute that is inside a unit.
UNIT = "etbackend_unit"  # On a delegated operator: its `Unit`.
JOB = "etbackend_job"  # On a delegated operator, until it is compiled: who compiles it.
TARGET = "etbackend_target"  # On the graph module: who planned last, for `explain` to try more.
PROBED = "etbackend_probed"  # Likewise, for each partitioner that is not ours.
TURN = "etbackend_turn"  # On an operator that such a one has tagged: which of them, from 1.
ARTIFACTS = "etbackend_artifacts"  # On a delegate's graph module: what its compiler also wrote.
OWNER = "etbackend_owner"  # On a stored tensor: its `Owner`.
_REFUSALS = Mark("etbackend_refusals")


class Unit(NamedTuple):
    """The operator, or the operators of a pattern, that one declaration took."""

    partitioner: str
    position: int = 0
    size: int = 0
    """The number of its nodes, or 0 for one that was tagged outside any plan."""
    emitter: str = ""
    scheme: Any = None
    split: str = ""
    """Why its partition is only a piece of what could have been one."""


class Owner(NamedTuple):
    """The partition that was given a tensor, or else why it stays with the host."""

    partitioner: str = ""
    tag: str | None = None
    reason: str = ""


class Kind(StrEnum):
    """Who or what refused an operator."""

    HOST_ONLY = "host-only"  # No backend can take it.
    EXCLUDED = "excluded"
    UNDECLARED = "undeclared"  # Neither the backend nor `ops` names it.
    AUTHOR = "author"  # A check, `supports`, the compiler, or a pattern that does not occur.
    TOO_LARGE = "too-large"  # It does not fit even in a partition of its own.
    NEIGHBOURS = "neighbours"  # It is acceptable, but its partition or its neighbour is not.
    FORM = "form"  # It is declared, but in other integers, or with none.
    UNPREPARED = "unprepared"  # It would be taken if the graph had been edited for the backend.
    BOUNDARY = "boundary"  # It converts between the host's floats and the backend's integers.
    UNTAGGED = "untagged"  # Somebody else's code did not tag it, and gave no reason.


class Reason(NamedTuple):
    text: str
    kind: Kind = Kind.FORM


class Refusal(NamedTuple):
    """One partitioner's "no". The parts of a decomposed operator inherit it unchanged."""

    partitioner: str
    kind: Kind
    reason: str
    operator: str
    node: str


Refusals = Mapping[fx.Node, Refusal]


def is_rewritable(refusal: Refusal | None) -> bool:
    """Whether a rewrite may answer it. Nothing gets round `exclude`."""
    return refusal is not None and refusal.kind in (Kind.UNDECLARED, Kind.AUTHOR, Kind.FORM)


class Rewrite(NamedTuple):
    """What became of a node, under the user's own name for its operator."""

    operator: str
    node: str
    source: str | None
    note: str = ""
    into: tuple[str, ...] = ()


def owner(node: fx.Node) -> Owner:
    return node.meta.get(OWNER, Owner())


def handles(node: fx.Node) -> list[int]:
    """Return the debug handles of the model's operators that a node computes, wholly or in part."""
    return list(filter(None, [node.meta.get(HANDLE), *node.meta.get(_MERGED, ())]))


def merge_handles(node: fx.Node, others: Iterable[fx.Node]) -> None:
    found = {handle for each in (node, *others) for handle in handles(each)}
    node.meta[_MERGED] = tuple(sorted(found - {node.meta.get(HANDLE)}))


def refusals(node: fx.Node) -> list[Refusal]:
    return [Refusal(*fields) for fields in _REFUSALS.of(node, ())]


def add_refusal(node: fx.Node, refusal: Refusal) -> None:
    _REFUSALS.put(node, tuple(dict.fromkeys([*refusals(node), refusal])))


def why_left_out(node: fx.Node, step: str) -> Reason | None:
    """Return why a node was not rewritten, or not given the form of this name."""
    found = _LEFT_OUT.of(node, {}).get(step)
    return found and Reason(found[0], Kind(found[1]))


def leave_out(node: fx.Node, step: str, reason: Reason) -> None:
    _LEFT_OUT.put(node, {**_LEFT_OUT.of(node, {}), step: tuple(reason)})


def why_in_float(node: fx.Node) -> str | None:
    reason = why_left_out(node, INTEGERS)
    return reason.text if reason else None


def leave_in_float(node: fx.Node, reason: str) -> None:
    TO_QUANTIZE.remove(node)
    leave_out(node, INTEGERS, Reason(reason))


def rewrites(module: fx.GraphModule) -> dict[str, list[Rewrite]]:
    """Return the log of each partitioner that has legalized a graph."""
    logs = on_graph(_REWRITES, module) or {}
    return {name: [Rewrite(*row) for row in log] for name, log in logs.items()}


def set_rewrites(module: fx.GraphModule, logs: dict[str, list[Rewrite]]) -> None:
    put_on_graph(_REWRITES, module, logs)


def on_graph(mark: Mark, module: fx.GraphModule) -> Any:
    return mark.of(module.graph.output_node(), mark.of(module))


def put_on_graph(mark: Mark, module: fx.GraphModule, value: object) -> None:
    """Export keeps only the module's metadata, and `to_edge` only that of the output node."""
    mark.put(module, value)
    mark.put(module.graph.output_node(), value)


def keep_records(old: fx.GraphModule, new: fx.GraphModule) -> None:
    """Carry over what `quantize` has noted."""
    for mark in (_REWRITES, FINDINGS):
        if found := on_graph(mark, old):
            put_on_graph(mark, new, found)
