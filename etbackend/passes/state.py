"""The passes that need to see every method's use of a buffer, and so run only under `lower`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import fx
from torch.export import ExportedProgram

from etbackend._compat import exir, fakes
from etbackend._ir import editing, graphs, meta, programs, quantization, traits
from etbackend.forms.propagation import DEQUANTIZE, QUANTIZE
from etbackend.passes.runner import Method
from etbackend.target import integer_rules


class Use(NamedTuple):
    """What one method does with a buffer."""

    program: ExportedProgram
    entry: programs.Stored
    update: fx.Node | None

    @property
    def readers(self) -> list[fx.Node]:
        """The operators that need its values, and not only its shape."""
        node = self.entry.node
        return [user for user in node.users if not _takes_only_the_shape(user, node)]


def buffers(methods: Sequence[Method]) -> Iterator[list[Use]]:
    """Yield the uses of each buffer that a method changes."""
    uses: dict[str, list[Use]] = defaultdict(list)
    for program in (method.program for method in methods):
        updates = programs.updates(program)
        for entry in programs.stored(program).values():
            if entry.is_used:
                uses[entry.name].append(Use(program, entry, updates.get(entry.name)))
    for each in uses.values():
        if any(use.update for use in each) and not any(use.entry.is_trained for use in each):
            yield each


def forget_scratch_buffers(methods: Sequence[Method]) -> None:
    """A buffer that every call overwrites before it reads it is no state."""
    for uses in list(buffers(methods)):
        is_all_it_does = any(len(graphs.results(use.program.graph)) == 1 for use in uses)
        if is_all_it_does or any(use.readers for use in uses):
            continue
        for program, entry, update in uses:
            kept = [(spec, x) for spec, x in programs.outputs(program) if spec.target != entry.name]
            entry.node.meta.pop(meta.SHARED_STATE, None)
            programs.set_outputs(program, kept)
            for copy in filter(_is_a_plain_copy, list(entry.node.users)):
                copy.replace_all_uses_with(copy.all_input_nodes[1])
                editing.erase_unread(copy)
            if update:
                editing.erase_unread(update)


def hold_state_in_integers(methods: Sequence[Method]) -> None:
    """Where all its readers quantize a buffer alike, its writers do so instead.

    That changes no number. The conversions at either end cancel with their neighbours.
    """
    if not all(any(each and integer_rules(each) for each in m.targets) for m in methods):
        return
    for uses in list(buffers(methods)):
        readers = [reader for use in uses for reader in use.readers]
        are_quantizes = all(reader.target is QUANTIZE for reader in readers)
        if not are_quantizes or len(forms := {reader.args[1:] for reader in readers}) != 1:
            continue
        form = forms.pop()
        integers = exir.unwrap(QUANTIZE)(uses[0].entry.tensor.detach(), *form)
        for program, entry, update in uses:
            programs.replace_tensor(program, entry, integers)
            entry.node.meta["val"] = fakes.fake(integers, program.graph)
            entry.node.meta.pop("tensor_meta", None)
            readers = list(entry.node.users)
            real = graphs.add_call(graphs.place_after(entry.node), DEQUANTIZE, entry.node, *form)
            for reader in readers:
                reader.replace_input_with(entry.node, real)
            if update:
                _update_with_integers(program, entry.name, update, form)


def _update_with_integers(
    program: ExportedProgram, name: str, update: fx.Node, form: tuple[object, ...]
) -> None:
    given = update
    while traits.is_idle(update) or _is_a_plain_copy(update):
        update = update.all_input_nodes[-1]
    if quantization.is_dequantize(update) and update.args[1:] == form:
        held = update.all_input_nodes[0]
    else:
        held = graphs.add_call(program.graph.output_node(), QUANTIZE, update, *form)
    if held in graphs.results(program.graph):  # The signature cannot name one node twice.
        held = graphs.add_copy(program.graph.output_node(), held, fakes.dim_order(held.meta["val"]))
    outputs = programs.outputs(program)
    programs.set_outputs(program, [(s, held if s.target == name else x) for s, x in outputs])
    editing.erase_unread(given)


def _takes_only_the_shape(user: fx.Node, node: fx.Node) -> bool:
    is_first_only = user.args[:1] == (node,) and node not in user.args[1:]
    return is_first_only and graphs.family(user) in ("copy", "full_like", "empty_like", "fill")


def _is_a_plain_copy(node: fx.Node) -> bool:
    """Whether it gives its source as it is."""
    if graphs.family(node) != "copy" or len(node.all_input_nodes) != 2:
        return False
    source, result = node.all_input_nodes[1].meta["val"], node.meta["val"]
    kinds = {str((x.dtype, x.shape, x.stride())) for x in (source, result)}
    return len(kinds) == 1
