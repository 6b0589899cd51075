"""torchtitan's own trainer, Llama, optimizer and data loader, made tiny and adapted to run on a CPU.

torchtitan 0.4 is written for GPUs and for torch 2.15. Nothing that is replaced here touches checkpoints.
"""

import json
import os
import types
from dataclasses import dataclass
from unittest import mock

import torch
from torch.distributed import fsdp, pipelining


def _adapt_torch():
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, None)
    policy, shard = fsdp.MixedPrecisionPolicy, fsdp.fully_shard
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **options: policy(**options)
    fsdp.fully_shard = lambda module, mesh, dp_mesh_dims=None, **options: shard(
        module, mesh=mesh["dp_shard"], **options
    )
    fsdp.FSDPModule.set_gradient_divide_factor = lambda self, factor: None  # gloo has no PREMUL_SUM.


def _adapt_torchtitan():
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", mock.Mock()
    utils.device_module.configure_mock(
        **{
            "current_device.return_value": 0,
            "device_count.return_value": 1,
            "get_device_name.return_value": "cpu",
            "get_device_properties.return_value": types.SimpleNamespace(total_memory=1 << 30),
            "memory_stats.return_value": {},
        }
    )
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import VarlenInnerAttention

    def attention(self, q_THK, k_THK, v_THV, **options):
        heads_first = [tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV)]
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)

    VarlenInnerAttention.forward, distributed.set_pg_timeouts = attention, lambda **options: None


def set_up(root):
    """Once in each rank, before anything of torchtitan's is imported."""
    os.environ.update(HF_HOME=str(root / "hf"), HF_HUB_OFFLINE="1")
    os.chdir(root)
    data = root / "tests/assets/c4_test/data.json"  # Where its recipe looks.
    if torch.distributed.get_rank() == 0 and not data.exists():
        data.parent.mkdir(parents=True)
        data.write_text("\n".join(json.dumps({"text": f"{n * n} is a square. " * 3}) for n in range(300)))
    torch.distributed.barrier()
    _adapt_torch()
    _adapt_torchtitan()


def trainer(folder, checkpointer, steps):
    from torchtitan.components.tokenizer import BaseTokenizer
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    class Bytes(BaseTokenizer):
        @dataclass(kw_only=True, slots=True)
        class Config(BaseTokenizer.Config):
            pass

        def __init__(self, config, tokenizer_path):
            super().__init__()
            self.bos_id, self.eos_id = 1, 2

        def encode(self, text, **options):
            return [1, *text.encode(), 2]

        def decode(self, tokens):
            return bytes(tokens).decode()

        def get_vocab_size(self):
            return 256

    config = llama3_debugmodel(seq_len=8)
    config.model.layers, config.model.local_compile_regions = config.model.layers[:1], []
    config.tokenizer, config.checkpointer, config.dump_folder = Bytes.Config(), checkpointer, str(folder)
    config.training.steps, config.training.disable_cuda_graphs, config.debug.seed = steps, True, 0
    config.training.mixed_precision_param, config.activation_remat = "float32", None
    config.dataloader.max_num_documents = 16
    return config.build()
