"""Every pass, in the order in which it runs. docs/architecture.md says when each stage does."""

from etbackend._compat.exir import verify
from etbackend._ir.programs import drop_unread_tensors
from etbackend.host import intx, kernels, rounding, shapes, sums
from etbackend.passes import (
    control_flow,
    decomposing,
    integers,
    mutations,
    names,
    refusing,
    state,
    stored,
    strides,
    targeting,
)
from etbackend.passes.fold_constants import fold_constants
from etbackend.passes.keep_numbers_exact import keep_numbers_exact
from etbackend.passes.runner import Edits, all_methods, each_method, each_program, stage
from etbackend.passes.use_plain_containers import use_plain_containers

NOTHING, TENSORS = Edits.NOTHING, Edits.TENSORS  # What a pass may edit, if not the graph.

AFTER_EXPORT = stage(
    "ATEN",
    each_program(refusing.refuse_without_data, NOTHING),
    each_program(names.avoid_reserved_names, TENSORS),
    each_program(names.name_ties, TENSORS),
    each_program(mutations.separate_updates),
    all_methods(names.unify_names, TENSORS),
    all_methods(refusing.refuse_aliased_state, NOTHING),
)

BEFORE_DECOMPOSITION = stage(
    "ATEN",
    each_program(refusing.refuse_unrunnable, NOTHING),
    each_program(drop_unread_tensors),  # to_edge fails on an unread alias of a mutated tensor.
    each_program(control_flow.lift_literals),
    each_program(strides.anchor_as_strided),
    each_program(keep_numbers_exact),
    each_program(strides.straighten_nonzero),
    each_program(strides.resolve_lazy_views),
    each_program(strides.make_dense),
)

TO_EDGE = stage("ATEN", each_method(decomposing.convert_to_edge, calls_author=True))

_FOLD_AND_PROPAGATE = stage(
    "EDGE",
    # Folding makes constants to move into branches, where there may be more to fold.
    (all_methods(fold_constants), each_method(control_flow.move_into_branches)),
    all_methods(integers.propagate_qdq, calls_author=True),
)

ON_EDGE = stage(
    "EDGE",
    each_program(stored.register_strays, TENSORS),
    each_program(names.name_quantized_weights, TENSORS),
    all_methods(mutations.mark_shared_state, NOTHING),
    each_method(integers.recover_linear),
    *_FOLD_AND_PROPAGATE,
    each_method(decomposing.decompose_refused, calls_author=True),
    *_FOLD_AND_PROPAGATE,
    each_program(integers.mark_followers),
    each_program(mutations.copy_unsafe_results),
    each_program(verify, NOTHING),
)

# Under `lower`, no other method can join these.
WHOLE_FILE = stage(
    "EDGE",
    all_methods(state.forget_scratch_buffers),
    all_methods(state.hold_state_in_integers),
    all_methods(integers.propagate_qdq, calls_author=True),
    each_program(integers.mark_followers),
)

FOR_A_PARTITIONER = stage(
    "EDGE",
    each_program(targeting.remove_tags, NOTHING),
    all_methods(targeting.fit_to_target, calls_author=True),
    each_program(mutations.copy_unsafe_results),
    each_program(drop_unread_tensors),
    each_program(stored.split_uncopyable),
)

# What has been through this can be traced again.
TO_ATEN = stage("EDGE", each_program(control_flow.lift_literals), each_program(drop_unread_tensors))

# These run inside partition(), which may change no graph.
BEFORE_PLANNING = stage(
    "EDGE",
    each_program(refusing.refuse_unrunnable, NOTHING),
    each_program(stored.register_strays, TENSORS),
    each_program(targeting.remove_tags, NOTHING),
)

AFTER_LOWERING = stage(
    "EDGE",
    each_program(targeting.remove_tags, NOTHING),
    each_method(decomposing.decompose_left_on_host),
    each_program(control_flow.protect_cond_results),
    each_program(mutations.protect_old_values),
    each_program(drop_unread_tensors),
    all_methods(mutations.mark_shared_state, NOTHING),
    each_program(mutations.keep_initial_values, NOTHING),
    each_program(kernels.load_host_kernels, NOTHING),
    each_program(stored.fix_attribute_shapes, NOTHING),
)

# These run on the copy that is serialized, before `FOR_THE_HOST` has packed any of its weights.
BEFORE_SAVING = stage(
    "EDGE",
    each_program(refusing.refuse_changed_weights, NOTHING),
    each_program(use_plain_containers, NOTHING),
    each_program(rounding.saturate_quantizes),
)

# These run once no more will be delegated: at `save`, or at the end of a stock route.
FOR_THE_HOST = stage(
    "EDGE",
    each_program(intx.expand_intx),
    each_program(drop_unread_tensors),
    each_program(kernels.load_host_kernels, NOTHING),
    each_program(shapes.flatten_nonzero),
    each_program(kernels.replace_wrong_kernels),
    each_program(rounding.round_numbers),
    each_program(sums.widen_long_sums),
    each_program(shapes.use_row_major),
)

# Each of these is one route's own.
KEEP_OLD_VALUES = stage("EDGE", all_methods(stored.keep_old_values, TENSORS))
STORE_VIEWS = stage("EDGE", each_program(stored.store_views), each_program(drop_unread_tensors))
ZERO_UNWRITTEN = stage("EDGE", each_program(integers.zero_unwritten))
MARK_SHARED_STATE = stage("EDGE", all_methods(mutations.mark_shared_state, NOTHING))
