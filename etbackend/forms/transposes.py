"""Two ways to be rid of a permute that no neighbouring one cancels."""

import math
from typing import NamedTuple

import torch
from torch import fx

from etbackend._ir import binding, graphs, traits
from etbackend._ir.constants import Constant
from etbackend._ir.graphs import PERMUTE, VIEW
from etbackend.forms import chains, weights
from etbackend.forms.rank import only_reorders
from etbackend.forms.worklist import Worklist


def channels_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def shorten_chain(last: fx.Node, work: Worklist) -> bool:
    """Replace a permute and the views and permutes before it, if fewer permutes will do."""
    declares = work.target.declares
    if declares(graphs.op_name(last)) and not declares("aten.view_copy.default"):
        return False  # The views would cut the delegate.
    chain = [last]
    while only_reorders(step := work.previous(chain[0])) and step not in work.fixed:
        chain.insert(0, step)
    for start in range(len(chain)):
        if found := _shorter(chain[start:], work):
            _replace_chain(chain[start:], *found, work)
            return True
    return False


def _shorter(steps: list[fx.Node], work: Worklist) -> tuple[list[int], list[int]] | None:
    """Return what `chains.shortest` does, if it saves a permute and adds no dimension."""
    sizes = steps[0].all_input_nodes[0].meta["val"].shape
    is_static = all(isinstance(size, int) and size for size in sizes)
    if not is_static or not (found := chains.shortest(steps)):
        return None
    going = steps[-1:]  # A step whose result has another reader would stay.
    for step in reversed(steps[:-1]):
        if work.only_reader(step) is not going[-1]:
            break
        going.append(step)
    rank, permutes = len(found[0]), sum(step.target is PERMUTE for step in going)
    is_shorter = permutes > 1 and rank <= max(step.meta["val"].dim() for step in steps)
    return found if rank <= 1 or is_shorter else None


def _replace_chain(
    steps: list[fx.Node], shape: list[int], order: list[int], work: Worklist
) -> None:
    """The last step becomes a view of what the first one reads, permuted if it has to be."""
    last = steps[-1]
    for _ in steps[:-1]:
        work.skip_previous(last)
    source = last.all_input_nodes[0]
    if len(shape) > 1:
        is_enclosed = work.commutes(source) and all(map(work.commutes, last.users))
        view = work.add(last, VIEW, source, shape)
        source = work.add(last, PERMUTE, view, order)
        if is_enclosed or last in work.enclosed:
            work.enclosed |= {view, source}
    last.target, last.args = VIEW, (source, list(last.meta["val"].shape))
    work.touch(last)


class Layer(NamedTuple):
    product: fx.Node
    roles: traits.Roles
    weight: fx.Node


def layer_after(flatten: fx.Node, work: Worklist) -> Layer | None:
    """Return the product that alone reads a flattened image, if its weight can be reordered."""
    if flatten.target is not VIEW or flatten in work.fixed:
        return None
    _, *sizes = flatten.all_input_nodes[0].meta["val"].shape or [1]
    is_static = all(isinstance(size, int) for size in (*sizes, *flatten.meta["val"].shape[1:]))
    if not is_static or flatten.meta["val"].shape[1:] != (math.prod(sizes),):
        return None
    product = work.only_reader(flatten)
    roles = traits.roles(product) if product and traits.has(product, traits.Trait.PRODUCT) else None
    if not product or not roles:
        return None
    args = binding.arguments(product)
    x, weight = args[roles.input], args[roles.weight]
    is_its_input = x is flatten or (work.commutes(x) and work.previous(x) is flatten)
    is_its_own = all(len(each.users) == 1 for each in (weight, *weight.all_input_nodes[:1]))
    can_reorder = weights.can_reorder(weight, 1 - roles.axis, work)
    return Layer(product, roles, weight) if is_its_input and is_its_own and can_reorder else None


def merge_into_weight(permute: fx.Node, work: Worklist) -> None:
    """A layer after a `flatten` can read the features in their old order, if its weight does."""
    flatten, order = work.only_reader(permute), graphs.order_of(permute)
    layer = layer_after(flatten, work) if flatten and order[:1] == (0,) else None
    if not flatten or not layer:
        return
    sizes = permute.all_input_nodes[0].meta["val"].shape[1:]
    places = torch.arange(math.prod(sizes)).view(1, *sizes).permute(order).flatten()
    change = torch.ops.aten.index_select.default, 1 - layer.roles.axis
    reordered = weights.fold(
        layer.weight, layer.product, work, *change, Constant.literal(places.argsort())
    )
    binding.set_argument(layer.product, layer.roles.weight, reordered)
    work.discard(layer.weight)
    work.skip_previous(flatten, flatten.args[1])
