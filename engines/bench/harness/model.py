"""A GPT-2 in plain PyTorch, so that the training benchmarks need no other package."""

from __future__ import annotations

import math

import torch
from torch import nn
from torch.nn import functional

from engines.bench.harness.settings import GPT2_BYTES

POSITIONS = 1024
_GPT2_LAYERS, _GPT2_WIDTH, _GPT2_VOCABULARY = 12, 768, 50257
_LORA_RANK = 16


def _quick(x: torch.Tensor) -> torch.Tensor:
    """In fp32 on a CPU, where a step in bf16 takes minutes without instructions for it."""
    return x.float() if x.is_cpu else x


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return functional.linear(_quick(x), _quick(weight), None if bias is None else _quick(bias)).to(x.dtype)


class _Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _linear(input, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // math.gcd(width, 64)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv: nn.Module = _Linear(width, 3 * width)
        self.mix = _Linear(width, width)
        self.mlp = nn.Sequential(_Linear(width, 4 * width), nn.GELU(), _Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = _quick(qkv).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True).to(x.dtype)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(self.mlp_norm(x))
        return result


class Gpt(nn.Module):
    """Returns the loss of predicting each next token. The head is tied to the embedding."""

    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.width, self.vocabulary = width, vocabulary
        self.tokens = nn.Parameter(torch.empty(vocabulary, width).uniform_(-0.03, 0.03))
        self.positions = nn.Parameter(torch.empty(POSITIONS, width).uniform_(-0.03, 0.03))
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    @classmethod
    def of_size(cls, size: int, device: str) -> Gpt:
        """GPT-2 small, made wider or narrower so that it has about `size` bytes with Adam's moments."""
        # A GPU's fast kernels need round sizes.
        width_step, vocabulary_step = (64, 64) if device == "cuda" else (16, 1)
        width = max(1, round(_GPT2_WIDTH * math.sqrt(size / GPT2_BYTES) / width_step)) * width_step
        vocabulary = _GPT2_VOCABULARY * width // _GPT2_WIDTH
        return cls(_GPT2_LAYERS, width, vocabulary - vocabulary % vocabulary_step)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        logits = _linear(self.norm(x), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1).float(), ids.roll(-1, 1).flatten())

    def add_lora(self) -> None:
        self.requires_grad_(False)
        for block in self.modules():
            if isinstance(block, Block):
                block.qkv = _Adapted(block.qkv, self.width, 3 * self.width)


def batch_shape(tokens: int, longest: int) -> tuple[int, int]:
    """Whole sequences that hold at least `tokens`."""
    return -(-tokens // longest), min(tokens, longest)


class _Adapted(nn.Module):
    def __init__(self, base: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = base
        self.lora_A = _Linear(inputs, _LORA_RANK, bias=False)
        self.lora_B = _Linear(_LORA_RANK, outputs, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.base(x) + self.lora_B(self.lora_A(x))
        return result
