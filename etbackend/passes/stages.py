"""Every pass, in the order in which it runs. docs/architecture.md says when each stage does."""

from etbackend.passes.anchor_as_strided import anchor_as_strided
from etbackend.passes.attach_integers import attach_integers
from etbackend.passes.attach_quantization import attach_quantization
from etbackend.passes.avoid_reserved_names import avoid_reserved_names
from etbackend.passes.convert_to_edge import convert_to_edge
from etbackend.passes.copy_unsafe_results import copy_unsafe_results
from etbackend.passes.decompose_left_on_host import decompose_left_on_host
from etbackend.passes.decompose_refused import decompose_refused
from etbackend.passes.drop_unread_tensors import drop_unread_tensors
from etbackend.passes.expand_intx import expand_intx
from etbackend.passes.fix_attribute_shapes import fix_attribute_shapes
from etbackend.passes.flatten_nonzero import flatten_nonzero
from etbackend.passes.fold_constants import fold_constants
from etbackend.passes.keep_initial_values import keep_initial_values
from etbackend.passes.keep_numbers_exact import keep_numbers_exact
from etbackend.passes.keep_old_values import keep_old_values
from etbackend.passes.legalize import legalize
from etbackend.passes.lift_literals import lift_literals
from etbackend.passes.load_host_kernels import load_host_kernels
from etbackend.passes.make_dense import make_dense
from etbackend.passes.mark_shared_state import mark_shared_state
from etbackend.passes.move_channels_last import move_channels_last
from etbackend.passes.move_into_branches import move_into_branches
from etbackend.passes.name_quantized_weights import name_quantized_weights
from etbackend.passes.name_ties import name_ties
from etbackend.passes.protect_cond_results import protect_cond_results
from etbackend.passes.protect_old_values import protect_old_values
from etbackend.passes.recover_linear import recover_linear
from etbackend.passes.refuse_aliased_state import refuse_aliased_state
from etbackend.passes.refuse_changed_weights import refuse_changed_weights
from etbackend.passes.refuse_unrunnable import refuse_unrunnable
from etbackend.passes.refuse_without_data import refuse_without_data
from etbackend.passes.register_strays import register_strays
from etbackend.passes.remove_tags import remove_tags
from etbackend.passes.replace_wrong_kernels import replace_wrong_kernels
from etbackend.passes.resolve_lazy_views import resolve_lazy_views
from etbackend.passes.round_numbers import round_numbers
from etbackend.passes.runner import Stage, all_methods, all_programs, each_method, each_program
from etbackend.passes.saturate_quantizes import saturate_quantizes
from etbackend.passes.separate_updates import separate_updates
from etbackend.passes.split_uncopyable import split_uncopyable
from etbackend.passes.store_views import store_views
from etbackend.passes.straighten_nonzero import straighten_nonzero
from etbackend.passes.unify_names import unify_names
from etbackend.passes.use_plain_containers import use_plain_containers
from etbackend.passes.use_row_major import use_row_major
from etbackend.passes.verify import verify
from etbackend.passes.widen_long_sums import widen_long_sums
from etbackend.passes.zero_unwritten import zero_unwritten

# Folding makes constants to move into branches, where there may be more to fold.
_FOLD = (all_methods(fold_constants), each_program(move_into_branches))

AFTER_EXPORT: Stage = [
    each_program(refuse_without_data),
    each_program(avoid_reserved_names),
    each_program(name_ties),
    each_program(separate_updates),
    all_programs(unify_names),
    all_programs(refuse_aliased_state),
]

BEFORE_DECOMPOSITION: Stage = [
    each_program(refuse_unrunnable),
    each_program(drop_unread_tensors),  # to_edge fails on an unread alias of a mutated tensor.
    each_program(lift_literals),
    each_program(anchor_as_strided),
    each_program(keep_numbers_exact),
    each_program(straighten_nonzero),
    each_program(resolve_lazy_views),
    each_program(make_dense),
]

TO_EDGE: Stage = [each_method(convert_to_edge, calls_author=True)]

ON_EDGE: Stage = [
    each_program(register_strays),
    each_program(name_quantized_weights),
    all_programs(mark_shared_state),
    each_method(recover_linear),
    _FOLD,
    all_methods(attach_integers, calls_author=True),
    each_method(decompose_refused, calls_author=True),
    _FOLD,
    all_methods(attach_integers, calls_author=True),
    each_program(attach_quantization),
    each_program(copy_unsafe_results),
    each_program(verify),
]

BEFORE_EACH_PARTITIONER: Stage = [
    each_program(remove_tags),
    all_methods(legalize, calls_author=True),
    all_methods(move_channels_last, calls_author=True),
    each_program(copy_unsafe_results),
    each_program(drop_unread_tensors),
    each_program(split_uncopyable),
]

# What comes of these is traced again. So no branch may hold a tensor.
_LEGALIZED: Stage = [
    each_program(register_strays),
    all_methods(fold_constants),
    all_methods(attach_integers, calls_author=True),
    each_method(decompose_refused, calls_author=True),
    all_methods(fold_constants),
    all_methods(attach_integers, calls_author=True),
    each_program(attach_quantization),
    all_methods(legalize, calls_author=True),
]
_TRACEABLE: Stage = [each_program(lift_literals), each_program(drop_unread_tensors)]

BEFORE_MEASURING: Stage = [
    *AFTER_EXPORT,
    *BEFORE_DECOMPOSITION,
    *TO_EDGE,
    each_program(zero_unwritten),
]

BEFORE_QUANTIZING: Stage = [
    *_LEGALIZED,
    each_program(zero_unwritten),
    *_TRACEABLE,
    each_program(split_uncopyable),
]

# What `lower` will do to a quantized program, for `quantize` to see what is then refused.
AFTER_QUANTIZING: Stage = [
    all_methods(attach_integers, calls_author=True),
    each_program(attach_quantization),
    all_methods(move_channels_last, calls_author=True),
    each_program(split_uncopyable),
]

# For to_edge_transform_and_lower.
THERE_AND_BACK: Stage = [
    *TO_EDGE,
    *_LEGALIZED,
    all_methods(move_channels_last, calls_author=True),
    each_program(copy_unsafe_results),
    *_TRACEABLE,
]

# These run inside partition(), so they may change the signature and the metadata, but no graph.
BEFORE_PLANNING: Stage = [
    each_program(refuse_unrunnable),
    each_program(register_strays),
    each_program(remove_tags),
]

AFTER_LOWERING: Stage = [
    each_program(remove_tags),
    each_method(decompose_left_on_host),
    each_program(protect_cond_results),
    each_program(protect_old_values),
    each_program(drop_unread_tensors),
    all_programs(mark_shared_state),
    each_program(keep_initial_values),
    each_program(load_host_kernels),
    each_program(fix_attribute_shapes),
]

LEAVING_LOWER: Stage = [all_programs(keep_old_values)]

# These run once no more will be delegated: at `save`, or at the end of a stock route.
FOR_THE_HOST: Stage = [
    each_program(expand_intx),
    each_program(drop_unread_tensors),
    each_program(load_host_kernels),
    each_program(flatten_nonzero),
    each_program(replace_wrong_kernels),
    each_program(round_numbers),
    each_program(widen_long_sums),
    each_program(use_row_major),
]

# These run on the copy that is serialized, before `FOR_THE_HOST` has packed any of its weights.
BEFORE_SAVING: Stage = [
    each_program(refuse_changed_weights),
    each_program(use_plain_containers),
    each_program(saturate_quantizes),
]

FOR_A_DATA_FILE: Stage = [each_program(store_views), each_program(drop_unread_tensors)]
