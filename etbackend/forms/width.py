"""Width: the casts in which a rule wraps an operator, to give it int32 in place of int64."""

import torch
from torch import fx

from etbackend._ir import graphs
from etbackend.forms.form import Form
from etbackend.forms.worklist import Worklist


class Width(Form):
    name = "width"

    def converts(self, node: fx.Node) -> bool:
        return changes_width(node)

    def merge(self, conversion: fx.Node, work: Worklist) -> None:
        first = work.previous(conversion)
        widens = changes_width(first) and first.meta["val"].dtype == torch.int64
        if widens and work.may_merge(first, conversion):
            work.skip_previous(conversion)
            work.drop_if_idle(conversion)  # From int32 to int32, it is no longer one of ours.


def changes_width(node: fx.Node) -> bool:
    """Whether it casts between int64 and int32."""
    ends = (node, *node.all_input_nodes) if node.target is graphs.CAST else ()
    return {end.meta["val"].dtype for end in ends} == {torch.int64, torch.int32}
