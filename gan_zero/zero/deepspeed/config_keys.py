"""What becomes of the keys of a DeepSpeed config that gan_zero does not act on. `config` reads the others."""

from typing import Any

# These tune DeepSpeed's own step, reduction, checkpoints or logging. So do the keys of `zero_optimization` that
# DeepSpeed knows and that are neither read nor refused.
WITHOUT_EFFECT = {
    "activation_checkpointing",  # It only configures `deepspeed.checkpointing`, for a model that calls that.
    "aio",
    "allgather_size",
    "autotuning",
    "checkpoint",
    "comet",
    "comms_logger",
    "compile",
    "csv_monitor",
    "dataloader_drop_last",
    "datastates_ckpt",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "flops_profiler",
    "fp32_allreduce",
    "gradient_predivide_factor",
    "graph_harvesting",
    "log_level",
    "managed_gradient_accumulation",
    "memory_breakdown",
    "nebula",
    "prescale_gradients",
    "seq_parallel_communication_data_type",
    "sparse_gradients",
    "steps_per_print",
    "tensorboard",
    "timers",
    "trackio",
    "use_data_before_expert_parallelism",
    "vocabulary_size",
    "wall_clock_breakdown",
    "wandb",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    # Today's DeepSpeed rejects these. Earlier releases read them or passed over them, so files still have them.
    "bf16.opt_level",
    "fp16.fp16",
    "fp16.opt_level",
    "zero_optimization.aio",
    "zero_optimization.allgather_size",
    "zero_optimization.comm_overlap",
    "zero_optimization.contigious_gradients",
    "zero_optimization.grad_hooks",
    "zero_optimization.max_elements_per_comm",
    "zero_optimization.mics_hierarchical_params_gather",
    "zero_optimization.offload_optimizer.pipeline",
    "zero_optimization.stage3_param_persitence_threshold",
}

_ACCUMULATION = (
    'would put off updates, but here each `step()` makes one. Set it to 1 or "auto", and use the schedule\'s '
    "`accumulate` or `micro_batches`, or call backward several times per step."
)
_PARALLELISM = "asks for another kind of parallelism. Only data parallelism is known to keep training exact. Remove it."
_QUANTIZED = "would break exactness. Quantized weights or gradients give another result. Remove it."
_ANOTHER_MODEL = "would have DeepSpeed change the model or its data. Remove it, and do that in your own code."
_HALF_MASTERS = "would break exactness. The masters and the optimizer's state are always fp32. Remove it."
_OTHER_DTYPE = "is not supported: the precision sets the dtype of all weights and buffers. Remove it."
_SUBGROUPS = "is not supported. Remove it, and pass `shard_size=` to shard within groups of ranks."
_ASYNCHRONOUS = "would break exactness. It updates the weights in the background. Remove it."

# For each key, its harmless values and what is wrong with any other. A section that is not enabled is harmless too.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "gradient_accumulation_steps": ((1,), _ACCUMULATION),
    "gradient_allreduce_op": (("mean",), "would break exactness. Remove it, and multiply the loss instead."),
    "amp": ((), 'asks for Apex. Remove it, and pass `precision="16-mixed"`.'),
    "deterministic_mode": ((), "is not applied. Remove it, and call `torch.use_deterministic_algorithms(True)`."),
    "elasticity": ((), "would choose the batch size. Remove it. A checkpoint resumes on any number of ranks."),
    "pipeline": ((), _PARALLELISM),
    "expert_parallel": (({},), _PARALLELISM),
    "hybrid_engine": (({},), _PARALLELISM),
    "sequence_parallel_size": ((1,), _PARALLELISM),
    "tensor_parallel.autotp_size": ((0, 1), _PARALLELISM),
    "tensor_parallel.tp.tp_size": ((1,), _PARALLELISM),
    "compression_training": (({},), _QUANTIZED),
    "quantization": (({},), _QUANTIZED),
    "quantize_training": (({},), _QUANTIZED),
    "weight_quantization": (({},), _QUANTIZED),
    "hifloat8": (({},), _QUANTIZED),
    "low_precision": (({},), _QUANTIZED),
    "eigenvalue": (({},), _QUANTIZED),
    "curriculum_learning": (({},), _ANOTHER_MODEL),
    "data_efficiency": (({},), _ANOTHER_MODEL),
    "progressive_layer_drop": (({},), _ANOTHER_MODEL),
    "sparse_attention": (({},), _ANOTHER_MODEL),
    "data_types.param_dtype": ((), _OTHER_DTYPE),
    "data_types.buffer_dtype": ((), _OTHER_DTYPE),
    "data_types.keep_in_fp32_modules": (([],), _OTHER_DTYPE),
    "fp16.fp16_master_weights_and_grads": ((), _HALF_MASTERS),
    "bf16.bf16_master_weights_and_grads": ((), _HALF_MASTERS),
    "bf16.bf16_optimizer_states": ((), _HALF_MASTERS),
    "zero_optimization.zero_quantized_weights": ((), _QUANTIZED),
    "zero_optimization.zero_quantized_nontrainable_weights": ((), _QUANTIZED),
    "zero_optimization.zero_quantized_gradients": ((), _QUANTIZED),
    "zero_optimization.zeropp_loco_param": ((), _QUANTIZED),
    "zero_optimization.zero_hpz_partition_size": ((0, 1), _SUBGROUPS),
    "zero_optimization.mics_shard_size": ((-1, 0), _SUBGROUPS),
    "zero_optimization.zenflow": ((), _ASYNCHRONOUS),
    "zero_optimization.reflow": ((), _ASYNCHRONOUS),
}
