from torch.export import ExportedProgram

from etbackend._ir import meta, programs, tensors

_SMALL = 4096  # Bytes: a counter or a hidden state, but not a cache.


def keep_initial_values(program: ExportedProgram) -> None:
    """Have the file carry each state's initial value, unless zeroed memory is to stand for it.

    That is so for large zeros, and for those that methods share: loading one method would reset
    what another has written. A user's own request to keep a value holds.
    """
    for node, entry in programs.stored(program).items():
        if entry.is_state and node.meta.get(meta.KEEP_INITIAL_VALUE) is not True:
            is_cheap = entry.tensor.nbytes <= _SMALL and meta.SHARED_STATE not in node.meta
            keep = is_cheap or not tensors.is_blank(entry.tensor)
            node.meta[meta.KEEP_INITIAL_VALUE] = meta.KEPT_BY_US if keep else False
