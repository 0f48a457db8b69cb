"""Every pass, in the order in which it runs. docs/architecture.md says when each stage does."""

from etbackend.host.expand_intx import expand_intx
from etbackend.host.flatten_nonzero import flatten_nonzero
from etbackend.host.replace_wrong_kernels import replace_wrong_kernels
from etbackend.host.round_numbers import round_numbers
from etbackend.host.saturate_quantizes import saturate_quantizes
from etbackend.host.use_row_major import use_row_major
from etbackend.host.widen_long_sums import widen_long_sums
from etbackend.passes.anchor_as_strided import anchor_as_strided
from etbackend.passes.avoid_reserved_names import avoid_reserved_names
from etbackend.passes.convert_to_edge import convert_to_edge
from etbackend.passes.copy_unsafe_results import copy_unsafe_results
from etbackend.passes.decompose_left_on_host import decompose_left_on_host
from etbackend.passes.decompose_refused import decompose_refused
from etbackend.passes.drop_unread_tensors import drop_unread_tensors
from etbackend.passes.fit_to_target import fit_to_target
from etbackend.passes.fix_attribute_shapes import fix_attribute_shapes
from etbackend.passes.fold_constants import fold_constants
from etbackend.passes.keep_initial_values import keep_initial_values
from etbackend.passes.keep_numbers_exact import keep_numbers_exact
from etbackend.passes.keep_old_values import keep_old_values
from etbackend.passes.lift_literals import lift_literals
from etbackend.passes.load_host_kernels import load_host_kernels
from etbackend.passes.make_dense import make_dense
from etbackend.passes.mark_followers import mark_followers
from etbackend.passes.mark_shared_state import mark_shared_state
from etbackend.passes.move_into_branches import move_into_branches
from etbackend.passes.name_quantized_weights import name_quantized_weights
from etbackend.passes.name_ties import name_ties
from etbackend.passes.propagate_qdq import propagate_qdq
from etbackend.passes.protect_cond_results import protect_cond_results
from etbackend.passes.protect_old_values import protect_old_values
from etbackend.passes.recover_linear import recover_linear
from etbackend.passes.refuse_aliased_state import refuse_aliased_state
from etbackend.passes.refuse_changed_weights import refuse_changed_weights
from etbackend.passes.refuse_unrunnable import refuse_unrunnable
from etbackend.passes.refuse_without_data import refuse_without_data
from etbackend.passes.register_strays import register_strays
from etbackend.passes.remove_tags import remove_tags
from etbackend.passes.resolve_lazy_views import resolve_lazy_views
from etbackend.passes.runner import (
    Edits,
    all_methods,
    all_programs,
    each_method,
    each_program,
    stage,
)
from etbackend.passes.separate_updates import separate_updates
from etbackend.passes.split_uncopyable import split_uncopyable
from etbackend.passes.store_views import store_views
from etbackend.passes.straighten_nonzero import straighten_nonzero
from etbackend.passes.unify_names import unify_names
from etbackend.passes.use_plain_containers import use_plain_containers
from etbackend.passes.verify import verify
from etbackend.passes.zero_unwritten import zero_unwritten

NOTHING, TENSORS = Edits.NOTHING, Edits.TENSORS  # What a pass may edit, if not the graph.

AFTER_EXPORT = stage(
    "ATEN",
    each_program(refuse_without_data, NOTHING),
    each_program(avoid_reserved_names, TENSORS),
    each_program(name_ties, TENSORS),
    each_program(separate_updates),
    all_programs(unify_names, TENSORS),
    all_programs(refuse_aliased_state, NOTHING),
)

BEFORE_DECOMPOSITION = stage(
    "ATEN",
    each_program(refuse_unrunnable, NOTHING),
    each_program(drop_unread_tensors),  # to_edge fails on an unread alias of a mutated tensor.
    each_program(lift_literals),
    each_program(anchor_as_strided),
    each_program(keep_numbers_exact),
    each_program(straighten_nonzero),
    each_program(resolve_lazy_views),
    each_program(make_dense),
)

TO_EDGE = stage("ATEN", each_method(convert_to_edge, calls_author=True))

_FOLD_AND_PROPAGATE = stage(
    "EDGE",
    # Folding makes constants to move into branches, where there may be more to fold.
    (all_methods(fold_constants), each_method(move_into_branches)),
    all_methods(propagate_qdq, calls_author=True),
)

ON_EDGE = stage(
    "EDGE",
    each_program(register_strays, TENSORS),
    each_program(name_quantized_weights, TENSORS),
    all_programs(mark_shared_state, NOTHING),
    each_method(recover_linear),
    *_FOLD_AND_PROPAGATE,
    each_method(decompose_refused, calls_author=True),
    *_FOLD_AND_PROPAGATE,
    each_program(mark_followers),
    each_program(copy_unsafe_results),
    each_program(verify, NOTHING),
)

FOR_A_PARTITIONER = stage(
    "EDGE",
    each_program(remove_tags, NOTHING),
    all_methods(fit_to_target, calls_author=True),
    each_program(copy_unsafe_results),
    each_program(drop_unread_tensors),
    each_program(split_uncopyable),
)

# What has been through this can be traced again.
TO_ATEN = stage("EDGE", each_program(lift_literals), each_program(drop_unread_tensors))

# These run inside partition(), which may change no graph.
BEFORE_PLANNING = stage(
    "EDGE",
    each_program(refuse_unrunnable, NOTHING),
    each_program(register_strays, TENSORS),
    each_program(remove_tags, NOTHING),
)

AFTER_LOWERING = stage(
    "EDGE",
    each_program(remove_tags, NOTHING),
    each_method(decompose_left_on_host),
    each_program(protect_cond_results),
    each_program(protect_old_values),
    each_program(drop_unread_tensors),
    all_programs(mark_shared_state, NOTHING),
    each_program(keep_initial_values, NOTHING),
    each_program(load_host_kernels, NOTHING),
    each_program(fix_attribute_shapes, NOTHING),
)

# These run on the copy that is serialized, before `FOR_THE_HOST` has packed any of its weights.
BEFORE_SAVING = stage(
    "EDGE",
    each_program(refuse_changed_weights, NOTHING),
    each_program(use_plain_containers, NOTHING),
    each_program(saturate_quantizes),
)

# These run once no more will be delegated: at `save`, or at the end of a stock route.
FOR_THE_HOST = stage(
    "EDGE",
    each_program(expand_intx),
    each_program(drop_unread_tensors),
    each_program(load_host_kernels, NOTHING),
    each_program(flatten_nonzero),
    each_program(replace_wrong_kernels),
    each_program(round_numbers),
    each_program(widen_long_sums),
    each_program(use_row_major),
)

# Each of these is one route's own.
KEEP_OLD_VALUES = stage("EDGE", all_programs(keep_old_values, TENSORS))
STORE_VIEWS = stage("EDGE", each_program(store_views), each_program(drop_unread_tensors))
ZERO_UNWRITTEN = stage("EDGE", each_program(zero_unwritten))
