"""A frozen base model's linear layers in 4 or 8 bits, on bitsandbytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zero_core.errors import ZeroError
from zero_core.precision import DTYPES


@dataclass(frozen=True)
class Quantization:
    bits: int
    compute_dtype: torch.dtype
    kind: str = "nf4"
    double: bool = False
    threshold: float = 6.0
    skipped: Sequence[str] = ()

    @classmethod
    def of(cls, value: Any, precision: str) -> Quantization:
        """From "4bit", "8bit", 4, 8, a `BitsAndBytesConfig` or a dict of its keywords."""
        if isinstance(value, Mapping):
            from transformers import BitsAndBytesConfig

            value = BitsAndBytesConfig(**value)
        if getattr(value, "load_in_4bit", False):
            # The config's default is fp32, which would undo half precision.
            dtype = value.bnb_4bit_compute_dtype if precision == "fp32" else DTYPES[precision]
            skipped = value.llm_int8_skip_modules or ()
            return cls(4, dtype, value.bnb_4bit_quant_type, value.bnb_4bit_use_double_quant, skipped=skipped)
        if getattr(value, "load_in_8bit", False):
            skipped = value.llm_int8_skip_modules or ()
            return cls(8, DTYPES[precision], threshold=value.llm_int8_threshold, skipped=skipped)
        bits = {"4": 4, "4bit": 4, "nf4": 4, "8": 8, "8bit": 8, "int8": 8}.get(str(value).lower())
        if bits is None:
            raise ZeroError(f'quantization must be "4bit", "8bit" or a BitsAndBytesConfig, not {value!r}.')
        return cls(bits, DTYPES[precision])

    def apply(self, model: nn.Module, trained: Sequence[str], device: torch.device) -> None:
        """Replace the linear layers, but for the output head, tied ones and those that will be trained."""
        try:
            import bitsandbytes
        except ImportError as error:
            raise ZeroError(
                "quantization needs bitsandbytes: pip install 'zero-ckpt[quantization]'"
            ) from error
        from transformers.pytorch_utils import Conv1D

        uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        spared = [*trained, *self.skipped]
        chosen = [
            (name, layer)
            for name, layer in model.named_modules()
            if name
            and type(layer) in (nn.Linear, Conv1D)
            and layer is not head
            and uses[layer.get_parameter("weight")] == 1
            and not any(f".{part}." in f".{name}." for part in spared)
        ]
        if not chosen:
            raise ZeroError("the model has no linear layer to quantize. Leave quantization out.")
        if empty := [name for name, layer in chosen if layer.get_parameter("weight").is_meta]:
            raise ZeroError(
                f"{empty[0]} is on the meta device, and has no values to quantize. Load it first."
            )
        for name, layer in chosen:
            weight = layer.get_parameter("weight").detach().cpu()
            matrix = weight.T if isinstance(layer, Conv1D) else weight
            quantized = self._layer(bitsandbytes.nn, matrix.contiguous())
            quantized.bias = layer.bias
            # bitsandbytes quantizes on the first move.
            model.set_submodule(name, quantized.to(device).train(layer.training))
        # PEFT picks its layer classes by this.
        setattr(model, f"is_loaded_in_{self.bits}bit", True)

    def _layer(self, layers: Any, matrix: torch.Tensor) -> nn.Module:
        outputs, inputs = matrix.shape
        if self.bits == 8:
            layer = layers.Linear8bitLt(
                inputs, outputs, bias=False, has_fp16_weights=False, threshold=self.threshold, device="meta"
            )
            layer.weight = layers.Int8Params(matrix, requires_grad=False, has_fp16_weights=False)
        else:
            options = {"compress_statistics": self.double, "quant_type": self.kind}
            layer = layers.Linear4bit(inputs, outputs, False, self.compute_dtype, device="meta", **options)
            layer.weight = layers.Params4bit(matrix, requires_grad=False, module=layer, **options)
        result: nn.Module = layer
        return result
