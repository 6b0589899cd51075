"""The `zero` section."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from engines.config.fields import Section, Size

_SPELLINGS = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


def _precision(value: Any) -> Any:
    """Take torch's names for a dtype, or the dtype itself, in any case."""
    if isinstance(value, str) or type(value).__name__ == "dtype":
        name = str(value).strip().lower().removeprefix("torch.")
        return _SPELLINGS.get(name, name)
    return value


_Precision = Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(_precision)]
_Scale = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ZeroConfig(Section):
    """How a model is sharded, and in what precision it trains."""

    stage: Literal[0, 1, 2, 3] = Field(
        default=1,
        description="What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too.",
    )
    extra_dp_size: int = Field(
        default=1, ge=1, description="The number of replica groups. State is sharded within a group only."
    )
    tp_size: int = Field(default=1, ge=1, description="The ranks that split each layer: tensor parallelism.")
    pp_size: int = Field(default=1, ge=1, description="The number of pipeline stages.")
    wrap: tuple[str, ...] | None = Field(
        default=None,
        description="Stage 3: the blocks that are gathered one at a time, as class names or as module "
        "names with wildcards. By default, the model's repeated blocks.",
    )
    reshard_after_forward: bool = Field(
        default=True, description="Stage 3: free a block's weights after its forward, and gather them again."
    )

    precision: _Precision = Field(default="fp32", description="The dtype of forward and backward.")
    master_weights: bool = Field(
        default=True, description="Under bf16 and fp16, step on fp32 copies of the weights."
    )
    cast_inputs: bool = Field(
        default=True, description="Under bf16 and fp16, cast the model's floating inputs."
    )
    communication_dtype: _Precision | None = Field(
        default=None, description="The dtype in which gradients travel. By default, their own."
    )
    fp8_communication: bool = Field(default=False, description="Send gradients as scaled float8.")
    use_fp8: bool = Field(default=False, description="Compute linear layers in float8, with torchao.")

    initial_scale: _Scale = Field(default=2.0**16, description="fp16: the loss scale at the start.")
    min_scale: _Scale = Field(default=1.0, description="fp16: the loss scale never falls below this.")
    max_scale: _Scale = Field(default=2.0**32, description="fp16: the loss scale never grows above this.")
    growth_factor: float = Field(
        default=2.0,
        ge=1,
        allow_inf_nan=False,
        description="fp16: what the scale grows by after enough good steps.",
    )
    backoff_factor: float = Field(
        default=0.5, gt=0, le=1, description="fp16: what the scale falls by on overflow."
    )
    growth_interval: int = Field(
        default=1000, ge=1, description="fp16: the good steps in a row before it grows."
    )
    hysteresis: int = Field(
        default=2, ge=1, description="fp16: the overflows that it takes to lower the scale."
    )

    max_norm: float | None = Field(
        default=None,
        ge=0,
        description="Clip the gradients to this norm at each step. 0 or unset: no clipping.",
    )
    norm_type: float = Field(default=2.0, gt=0, description="The p of that norm; may be inf.")

    reduce_bucket_size: Size = Field(
        default=16 * 2**20,
        gt=0,
        description="Stages 0 to 2: the bytes of gradients that are reduced together.",
    )
    overlap_communication: bool = Field(default=True, description="Reduce gradients while backward goes on.")
    overlap_allgather: bool = Field(
        default=False,
        description="Stages 1 and 2: gather the updated weights while the next forward goes on.",
    )
    cpu_offload: bool = Field(
        default=False,
        description="Keep reduced gradients, master weights and optimizer state in host memory.",
    )
    verbose: bool = Field(default=False, description="Log overflows, and each rank's memory by kind.")

    @field_validator("wrap", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        items = [value] if isinstance(value, str | type) else value
        if isinstance(items, list | tuple | set | frozenset):
            return tuple(item.__name__ if isinstance(item, type) else item for item in items)
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.min_scale <= self.initial_scale <= self.max_scale:
            raise ValueError(
                f"initial_scale ({self.initial_scale:g}) must lie between min_scale ({self.min_scale:g}) "
                f"and max_scale ({self.max_scale:g})"
            )
        if self.fp8_communication and self.communication_dtype is not None:
            raise ValueError(
                "fp8_communication and communication_dtype both say how gradients travel; set only one"
            )
        return self
