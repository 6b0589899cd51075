"""DeepSpeed's config keys (up to 0.20): how to know such a file, and the keys with no counterpart here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from engines.config.checkpoint import CheckpointConfig


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


WRITER_TYPES = ("mock", "python", "fast")

# Names such as `optimizer` are left out, since they may as well be the user's own sections.
_TELLING = _words(
    """aio bf16 bfloat16 comms_logger communication_data_type datastates_ckpt flops_profiler fp16
    gradient_clipping nebula prescale_gradients steps_per_print train_batch_size
    train_micro_batch_size_per_gpu wall_clock_breakdown zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer zero_optimization"""
)
_TELLING_IN_WRITER = _words("data_parallel decoupled io_buffer_double io_multiplier show_statistics")

LEFT_TO_THE_SCRIPT = _words(
    """activation_checkpointing dataloader_drop_last gradient_accumulation_steps optimizer pipeline scheduler
    micro_batch_size_per_gpu train_batch_size train_micro_batch_size_per_gpu"""
)

NO_EFFECT = {
    "": LEFT_TO_THE_SCRIPT
    | _words(
        """aio autotuning comet comms_logger compile csv_monitor disable_allgather disable_python_gc
        dump_state elasticity flops_profiler gradient_predivide_factor graph_harvesting hybrid_engine
        log_level managed_gradient_accumulation memory_breakdown prescale_gradients
        seq_parallel_communication_data_type sparse_gradients steps_per_print tensorboard timers
        use_data_before_expert_parallelism wall_clock_breakdown wandb zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer"""
    ),
    "zero_optimization": _words(
        """allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients
        cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks ignore_unused_parameters
        leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear
        mics_hierarchical_params_gather mics_shard_size override_module_apply parameter_alignment
        pipeline_loading_checkpoint reduce_scatter retain_gpu_grad_partition_until_step
        round_robin_gradients save_muon_momentum_buffer_in_memory sub_group_size
        use_multi_rank_bucket_allreduce zero_hpz_partition_size"""
    )
    | {
        prefix + key
        for prefix in ("", "stage3_")
        for key in _words(
            """allgather_sequential gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
            max_live_parameters max_reuse_distance model_persistence_threshold module_granularity_threshold
            param_persistence_threshold prefetch_bucket_size use_all_reduce_for_fetch_params"""
        )
    },
    "bf16": _words("check_grad_overflow check_overflow immediate_grad_update"),
    "checkpoint": _words(
        "checkpoint_serialization load_universal parallel_write tag_validation use_node_local_storage"
    ),
    "checkpoint.writer": _words("io_buffer_double io_buffer_size io_multiplier show_statistics"),
    "nebula": _words("enable_nebula_load"),
    "datastates_ckpt": _words("engine_type profile_engine"),
}
"""By block. These tune speed, memory or logging, or stand for something that the script does here."""

CHANGE_RESULTS = {
    "": {
        "amp": "precision",
        "torch_autocast": "precision",
        **dict.fromkeys(
            _words(
                """compression_training curriculum_learning data_efficiency eigenvalue expert_parallel
                progressive_layer_drop quantization quantize_training sparse_attention weight_quantization"""
            )
        ),
    },
    "zero_optimization": dict.fromkeys(
        _words(
            """reflow zenflow zero_quantized_gradients zero_quantized_nontrainable_weights
            zero_quantized_weights zeropp_loco_param"""
        )
    ),
}
"""By block: features that this library lacks, each with the keyword, if any, that takes its place."""


def deepspeed_signs(document: Mapping[Any, Any]) -> list[str]:
    signs = [key for key in document if key in _TELLING]
    checkpoint = document.get("checkpoint")
    if isinstance(checkpoint, Mapping):
        signs += [f"checkpoint.{key}" for key in checkpoint if key in NO_EFFECT["checkpoint"]]
        writer = checkpoint.get("writer")
        if isinstance(writer, Mapping) and (kind := _kind(writer)) in WRITER_TYPES:
            signs += [f"checkpoint.writer.{key}" for key in writer if key in _TELLING_IN_WRITER]
            signs += [f"checkpoint.writer.type {kind}"] if kind != "fast" else []
    return signs


def own_signs(document: Mapping[Any, Any]) -> list[str]:
    signs = ["zero"] if "zero" in document else []
    checkpoint = document.get("checkpoint")
    if isinstance(checkpoint, CheckpointConfig):
        return [*signs, "checkpoint"]
    if isinstance(checkpoint, Mapping):
        signs += [
            f"checkpoint.{k}" for k in checkpoint if k in CheckpointConfig.model_fields and k != "writer"
        ]
        writer = checkpoint.get("writer")
        if isinstance(writer, str):
            signs.append("checkpoint.writer as a name")
        elif isinstance(writer, Mapping):
            if _kind(writer) in ("torch", "pinned", "decoupled", "nebula", "datastates"):
                signs.append(f"checkpoint.writer.type {_kind(writer)}")
            signs += [
                f"checkpoint.writer.{k}" for k in ("io_threads", "copy_threads", "direct_io") if k in writer
            ]
    return signs


def _kind(writer: Mapping[Any, Any]) -> str:
    return str(writer.get("type", "fast")).strip().lower()
