"""The hazards that need not train exactly, and where. Every other pair of a hazard and a rule must."""

RUNS_FORWARD_AGAIN = {"full", "reentrant"}

# By the mode of the module that has the hazard.
REFUSED = {
    "func_grad_inside_forward": {"full", "selective", "reentrant", "none"},
    "backward_inside_forward": RUNS_FORWARD_AGAIN,
}

# State that a snapshot need not reach, so long as a check notices it.
HIDDEN_HOLDERS = [
    "long_list",
    "large_numpy_array",
    "bytearray",
    "iterator",
    "generator",
    "object_with_a_lock",
    "deep_nesting",
]

# Exact or refused. The tile modes may also refuse these cases and those above, if `full` does.
MAY_BE_REFUSED = {
    **{f"held_in_{holder}": RUNS_FORWARD_AGAIN for holder in HIDDEN_HOLDERS},
}

# A compiled graph has no second derivative, and a copy of its input only where earlier steps asked for one.
REFUSED_WHEN_COMPILED = {
    "gradient_penalty",
    "batched_gradients",
    "input_first_overwritten_late_by_the_caller",
}

# A graph delivers its weights' gradients together, so hooks that draw get each other's numbers.
NOT_FOR_GRAPHS = {"gradient_hooks_that_draw", "gradient_hooks_of_the_head_that_draw"}

# `tiled` without `optional` may say that these "cannot be tiled".
MIXES_ROWS = [
    "batchnorm_stats",
    "ema_codebook",
    "large_buffer_written_through_data",
    "large_buffer_first_written_late",
    "fake_quantisation",
    "state_updated_with_gradients_on",
    "buffer_resized_between_steps",
    "reseeded_inside",
    "python_containers",
    "attribute_replaced_and_read_late",
    "aux_loss_attribute",
    "weights_binarised_through_data",
    "weight_swapped_and_put_back",
    "pruned_and_renormalised",
    "attention_kernel_chosen",
    "default_dtype_changed_inside",
    "routing_under_no_grad",
    "calls_itself",
    "microbatches_out_of_order",
    "transformer_encoder",
    "frozen_encoder_on_its_fast_path",
    "teacher_on_its_fast_path",
    "recurrent_kernel",
    "batch_norm_dense",
    "batch_norm_strided",
    "batch_norm_channels_last_in_bfloat16",
    "instance_norm",
    "scripted_batch_norm",
    "unusual_tensors",
    "jagged_tensor_made_inside",
    "branch_on_the_length_with_as_many_rows",
    "steered_by_mix_rows",
    "bilinear_under_autocast",
    "affine_grid_under_autocast",
]
TAKES_OR_GIVES_MORE_THAN_ROWS = [
    "keyword_and_nested_inputs",
    "structured_and_unused_outputs",
    "list_appended_later",
    "kv_cache",
    "distribution_as_an_argument",
    "deep_cache",
    "preallocated_cache",
    "jagged_input",
    "jagged_tensor_from_an_argument",
    "jagged_input_beside_its_offsets",
]
UNTILEABLE = {*MIXES_ROWS, *TAKES_OR_GIVES_MORE_THAN_ROWS}

# An accelerator has no copy-on-write, so these writes are seen only by a later check.
WRITTEN_LATE = {
    "large_buffer_first_written_late",
    "input_first_overwritten_late",
    "time_stepped_in_place_once_the_unroll_grows",
    "input_first_overwritten_late_by_the_caller",
}

# An accelerator's tensors have no `numpy`.
ONLY_ON_A_CPU = {"frozen_weight_first_written_late_through_numpy"}
