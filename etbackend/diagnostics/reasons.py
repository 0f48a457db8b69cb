"""Why an operator is on the host, from the refusals that the plans left on it."""

from dataclasses import dataclass

from torch import fx

from etbackend._ir import graphs, meta, traits
from etbackend._ir.meta import Kind, Refusal


@dataclass(frozen=True)
class Why:
    operator: str
    """The operator that was refused. For a part of one that was then decomposed, the whole."""
    call: tuple[fx.Graph, str, str]
    """Equal for the parts of one call of that operator."""
    reason: str
    kinds: frozenset[Kind]


def why_on_host(node: fx.Node) -> Why:
    name = graphs.op_name(node)
    refusals = _telling(meta.refusals(node), name)
    if reason := traits.obstacle(node):
        refusals = [Refusal("", Kind.HOST_ONLY, reason, name, node.name)]
    elif not refusals:
        refusals = [Refusal("", Kind.UNTAGGED, "no partitioner took it", name, node.name)]
    subject = next((refusal for refusal in refusals if refusal.operator != name), refusals[0])
    several = len({r.partitioner for r in refusals}) > 1 and len({r.reason for r in refusals}) > 1
    texts = []
    for refusal in refusals:
        who = f"{refusal.partitioner}: " if several else ""
        form = "" if refusal.operator == subject.operator else f"as {refusal.operator}, "
        texts.append(who + form + refusal.reason)
    if left := meta.why_left_out(node, meta.REWRITE):
        blocked = left.text
        for refusal in refusals:
            blocked = blocked.replace(f", since {refusal.reason}", " for the same reason")
        texts.append(blocked)
    call = node.graph, subject.operator, subject.node if subject.operator != name else node.name
    kinds = frozenset(refusal.kind for refusal in refusals)
    return Why(subject.operator, call, "; ".join(dict.fromkeys(texts)), kinds)


def _telling(refusals: list[Refusal], name: str) -> list[Refusal]:
    """Choose between what each partitioner said of a whole operator and of its part, `name`.

    The whole matters more, unless the part is itself excluded. A part's own reason is added if an
    author wrote it.
    """
    of_whole = {r.partitioner for r in refusals if r.operator != name}
    excluding = {r.partitioner for r in refusals if (r.operator, r.kind) == (name, Kind.EXCLUDED)}

    def is_telling(refusal: Refusal) -> bool:
        if refusal.operator != name:
            return refusal.partitioner not in excluding
        return refusal.partitioner not in of_whole or refusal.kind in (Kind.EXCLUDED, Kind.AUTHOR)

    return list(filter(is_telling, refusals))
