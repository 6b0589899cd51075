"""Translates a DeepSpeed config into our two sections, with DeepSpeed's defaults for what it leaves out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from engines.config.deepspeed_auto import is_auto, lines_to_paste
from engines.config.deepspeed_blocks import Block, Findings
from engines.config.deepspeed_keys import LEFT_TO_THE_SCRIPT, own_signs
from engines.config.fields import Size
from engines.config.problems import located
from engines.config.sections import Sections, section_of
from engines.config.zero import ZeroConfig
from engines.errors import ConfigError, warn

_Count = Annotated[int, Field(ge=1)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def translate(
    document: Mapping[Any, Any], signs: list[str], origin: str | None, keywords: Sections, training: bool
) -> Sections:
    """Without `training`, only the keys about checkpoints are read: the rest are somebody else's job."""
    if ours := own_signs(document) + [key for key in document if section_of(key)]:
        problem = (
            f"the config mixes DeepSpeed's keys ({', '.join(signs)}) with zero-ckpt's ({', '.join(ours)}). "
            "Keep to one dialect: rename the keys of the other, or pass zero-ckpt's as keywords."
        )
        raise ConfigError(located(origin, problem))
    findings = Findings(keywords["zero"] | keywords["checkpoint"])
    top = Block(document, "", findings)
    sections = {"zero": _training(top, findings) if training else {}, "checkpoint": _saving(top, findings)}
    if training:
        top.close(strict=False)
    if findings.errors:
        advice = lines_to_paste(findings.needed, findings.keywords, origin) if findings.needed else []
        raise ConfigError("\n".join([*(located(origin, error) for error in findings.errors), *advice]))
    if findings.idle:
        findings.notes.insert(0, f"These DeepSpeed keys have no effect here: {', '.join(findings.idle)}.")
        if LEFT_TO_THE_SCRIPT.intersection(findings.idle):
            findings.notes.insert(1, "Your script sets the batch size, the optimizer and the scheduler.")
    if findings.notes:
        warn(located(origin, " ".join(findings.notes)))
    return {name: _given(values) for name, values in sections.items()}


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _training(top: Block, findings: Findings) -> dict[str, Any]:
    zero = _precision(top, findings)
    zero |= _sharding(top, findings, 4 if zero["precision"] == "fp32" else 2)
    zero["max_norm"] = top.take("gradient_clipping", _NotNegative, keyword="max_norm") or None
    if "gradient_clipping" not in top.values and "max_norm" not in findings.keywords and zero["stage"]:
        findings.notes.append(
            "Without gradient_clipping nothing is clipped, while DeepSpeed 0.20 would clip at 1.0."
        )
    dtypes = Literal["fp32", "bf16", "fp16"]
    zero["communication_dtype"] = top.take("communication_data_type", dtypes, keyword="communication_dtype")

    if (top.take("gradient_accumulation_steps", _Count, tuning=True) or 1) > 1:
        reason = "would change results: here every step() steps, so accumulate by calling it less often"
        top.refuse("gradient_accumulation_steps", reason)
    if top.take("gradient_allreduce_op", Literal["mean", "sum"]) == "sum":
        top.refuse("gradient_allreduce_op", "would change results: gradients are averaged here")
    if (top.take("sequence_parallel_size", _Count) or 1) > 1:
        top.refuse("sequence_parallel_size", "would change results, and has no counterpart here")
    parallel = top.block("tensor_parallel")
    if (degree := parallel.take("autotp_size", int) or 1) > 1:
        if "tp_size" not in findings.keywords:
            findings.needed["tp_size"] = degree
        parallel.refuse("autotp_size", "would change which ranks share a batch", "tp_size")
    parallel.close(strict=False)
    types = top.block("data_types")
    for key in ("grad_accum_dtype", "param_dtype", "buffer_dtype", "keep_in_fp32_modules"):
        if types.raw(key) in (None, "auto", [], zero["precision"]):
            types.idle(key)
        else:
            types.refuse(key, "would change results: the precision sets every dtype here")
    types.close()
    return zero


def _precision(top: Block, findings: Findings) -> dict[str, Any]:
    fp16 = top.block("fp16")
    old_name = top.raw("bf16") is None and top.raw("bfloat16") is not None
    bf16 = Block(top.raw("bfloat16" if old_name else "bf16"), "bf16", findings)
    blocks = {"fp16": fp16, "bf16": bf16}
    switches = {name: block.raw("enabled") for name, block in blocks.items()}
    # Beside a precision that is switched on, "auto" can only mean off.
    asked = [name for name in blocks if not (is_auto(switches[name]) and True in switches.values())]
    enabled = [name for name in asked if blocks[name].take("enabled", bool, keyword="precision")]
    if len(enabled) > 1:
        findings.errors.append("fp16.enabled and bf16.enabled are both true. Enable one of them.")
    chosen = findings.keywords.get("precision", enabled[0] if enabled else "fp32")
    try:
        precision = ZeroConfig.model_validate({"precision": chosen}).precision
    except ValueError:
        precision = "fp32"  # The keyword's fault is reported when its section is validated.
    # Both are read, so that a mistake in the block that is switched off shows too.
    settings = {
        "fp16": _fp16(fp16, precision == "fp16"),
        "bf16": _bf16(bf16, precision == "bf16"),
        "fp32": {},
    }
    return {"precision": precision, **settings[precision]}


def _fp16(block: Block, used: bool) -> dict[str, Any]:
    static = block.take("loss_scale", _NotNegative)
    power = block.take("initial_scale_power", Annotated[int, Field(ge=0, le=127)])
    initial = static or 2.0 ** (16 if power is None else power)
    least = block.take("min_loss_scale", _Positive) or 1.0
    zero = {
        "initial_scale": initial,
        "min_scale": static or min(least, initial),
        "max_scale": static or max(initial, ZeroConfig.model_fields["max_scale"].default),
        "growth_interval": block.take("loss_scale_window", _Count) or 1000,
        "hysteresis": block.take("hysteresis", _Count) or 2,
        "cast_inputs": block.take("auto_cast", bool),
    }
    if block.take("consecutive_hysteresis", bool) and used and not static:
        block.refuse("consecutive_hysteresis", "would change when the scale falls", "hysteresis")
    if block.take("fp16_master_weights_and_grads", bool) and used:
        reason = "would change results: optimizer state has the dtype of the weights here"
        block.refuse("fp16_master_weights_and_grads", reason, "master_weights")
    block.close()
    return zero


def _bf16(block: Block, used: bool) -> dict[str, Any]:
    masters, states = (
        block.take(k, bool) for k in ("bf16_master_weights_and_grads", "bf16_optimizer_states")
    )
    if used and bool(masters) != bool(states):
        reason = "would change results: master weights and optimizer state have one dtype here"
        key = "bf16_master_weights_and_grads" if masters else "bf16_optimizer_states"
        block.refuse(key, reason, "master_weights")
    block.close(strict=False)
    return {"master_weights": False} if masters and states else {}


def _sharding(top: Block, findings: Findings, element_size: int) -> dict[str, Any]:
    written = top.raw("zero_optimization")
    block = Block(
        {"stage": int(written)} if isinstance(written, bool) else written, "zero_optimization", findings
    )
    elements = block.take("reduce_bucket_size", _Count, keyword="reduce_bucket_size", tuning=True)
    offloads = [block.take(key, bool) for key in ("cpu_offload", "cpu_offload_param", "cpu_offload_params")]
    for key in ("offload_optimizer", "offload_param"):
        offload = block.block(key)
        device = offload.take("device", Literal["none", "cpu", "nvme"], keyword="cpu_offload")
        if device == "nvme":
            offload.refuse("device", "is nvme, but state is offloaded to host memory only", "cpu_offload")
        offload.close(strict=False)
        offloads.append(device == "cpu")
    zero = {
        "stage": block.take("stage", Literal[0, 1, 2, 3], keyword="stage") or 0,
        "reduce_bucket_size": elements and elements * element_size,
        "overlap_communication": block.take("overlap_comm", bool, tuning=True),
        "cpu_offload": any(offloads) or None,
    }
    block.close()
    return zero


def _saving(top: Block, findings: Findings) -> dict[str, Any]:
    """The first of a writer, Nebula and DataStates that is switched on wins, and otherwise torch.save."""
    checkpoint = top.block("checkpoint")
    has_writer = checkpoint.raw("writer") is not None
    checkpoint.close()
    nebula = top.block("nebula")
    has_nebula = nebula.take("enabled", bool)
    has_datastates = top.raw("datastates_ckpt") is not False and "datastates_ckpt" in top.values
    saving: dict[str, Any] = {"writer": "torch"}
    if has_writer:
        saving = _writer(checkpoint.block("writer"))
        top.idle(*["nebula"] * bool(has_nebula), *["datastates_ckpt"] * has_datastates)
    elif has_nebula:
        saving = _nebula(nebula)
        top.idle(*["datastates_ckpt"] * has_datastates)
    elif has_datastates:
        written = top.raw("datastates_ckpt")
        saving = _datastates(Block(None if written is True else written, "datastates_ckpt", findings))
    if nebula.values and "enabled" not in nebula.values:
        top.idle("nebula")
    if "writer" in findings.keywords:
        saving.pop("fallback", None)
    return saving


def _writer(block: Block) -> dict[str, Any]:
    kind = block.take("type", Literal["mock", "python", "fast"]) or "fast"
    if kind == "mock":
        block.refuse("type", "is mock, which would write no checkpoints", "writer")
    engine = "decoupled" if block.take("decoupled", bool) else "torch" if kind == "python" else "fast"
    writer: dict[str, Any] = {"type": engine}
    if engine != "torch":
        size = block.take("io_buffer_size", Size, tuning=True)
        double = block.take("io_buffer_double", bool, tuning=True)
        if size or double is not None:
            # DeepSpeed's size is that of all its buffers together, and ours is one thread's.
            threads = 1 if double is False else 2
            writer |= _given({"io_threads": threads, "io_buffer_size": size and -(-size // threads)})
    units = block.take("data_parallel", Literal["replica", "socket", "machine"])
    block.close()
    return {"writer": writer, "data_parallel": units}


def _nebula(block: Block) -> dict[str, Any]:
    directory = block.take("persistent_storage_path", str, keyword="directory")
    for key in ("nebula_load_path", "load_path"):
        path = block.take(key, str)
        if path and path.rstrip("/") != (directory or "").rstrip("/"):
            block.refuse(
                key, "differs from persistent_storage_path, but one directory serves both", "directory"
            )
    interval = block.take("persistent_time_interval", _NotNegative)
    writer = {
        "type": "nebula",
        "persistent_time_interval": 100 if interval is None else interval,
        "num_of_version_in_retention": block.take("num_of_version_in_retention", _Count) or 2,
    }
    block.close()
    return {"directory": directory, "writer": writer, "fallback": "torch"}


def _datastates(block: Block) -> dict[str, Any]:
    gibibytes = block.take("host_cache_size", Annotated[_Positive, Field(le=1 << 16)]) or 1
    block.close(strict=False)
    writer = {"type": "datastates", "host_cache_size": round(gibibytes * 2**30)}
    return {"writer": writer, "fallback": "torch"}
