"""Architectures from transformers and timm, made tiny. All but their sizes are the libraries' defaults."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch
import transformers


class Architecture(NamedTuple):
    kind: str
    make: Callable
    inputs: Callable
    """Gives the keywords of a forward pass, from torch's global generator."""


SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
PAIR = {
    "vocab_size": 50,
    "d_model": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    "decoder_start_token_id": 1,
}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "decoder_start_token_id": 0}
T5 |= {"num_layers": 2, "num_decoder_layers": 2}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
WAVES = TEXT | {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8), "mask_time_length": 2}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}


def ids():
    return torch.randint(3, 40, (2, 8))


def text():
    return {"input_ids": (tokens := ids()), "labels": tokens}


def images(size=16):
    return {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.randint(2, (2,))}


def waves():
    return {"input_values": torch.randn(2, 400), "labels": ids()[:, :3]}


def captions():
    return {"input_ids": ids(), "pixel_values": torch.randn(2, 3, 16, 16), "return_loss": True}


def chat(count=4):
    tokens = torch.cat([torch.full((2, count), 45), ids()], 1)
    return {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(2, 3, 16, 16)}


def boxes():
    target = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.25, 0.25]])}
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": [target, target]}


def hf(kind, name, inputs, settings=None, **more):
    cls = getattr(transformers, name)
    return name, Architecture(kind, lambda: cls(cls.config_class(**(settings or {}) | more)), inputs)


def from_timm(name, size=32, **settings):
    """`name` is a registered model's, or a class's where that takes no other sizes."""
    create = partial(timm.create_model, name) if timm.is_model(name) else getattr(timm.models, name)
    make = partial(create, num_classes=3, **settings)
    return f"timm/{name}", Architecture("vision", make, lambda: {"x": torch.randn(2, 3, size, size)})


RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 2]}
ARCHITECTURES = dict(
    [
        hf("dense", "LlamaForCausalLM", text, DECODER),
        hf("dense", "GPT2LMHeadModel", text, vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=16),
        hf("dense", "Gemma3ForCausalLM", text, DECODER),
        hf("dense", "Qwen3ForCausalLM", text, DECODER, tie_word_embeddings=True),
        hf("dense", "Phi3ForCausalLM", text, DECODER),
        hf("dense", "GPTNeoXForCausalLM", text, TEXT),
        hf(
            "dense",
            "FalconForCausalLM",
            text,
            vocab_size=50,
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
        ),
        hf("dense", "BertForMaskedLM", text, TEXT),
        hf("dense", "AlbertForMaskedLM", text, TEXT, embedding_size=8),
        hf("dense", "ModernBertForMaskedLM", text, TEXT, cls_token_id=1, sep_token_id=2),
        hf("dense", "DebertaV2ForMaskedLM", text, TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]),
        hf("dense", "EsmForMaskedLM", text, TEXT, position_embedding_type="rotary", mask_token_id=44),
        hf(
            "dense",
            "FNetForMaskedLM",
            text,
            vocab_size=50,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=2,
        ),
        hf("dense", "T5ForConditionalGeneration", text, T5),
        hf("dense", "BartForConditionalGeneration", text, PAIR),
        hf("MoE", "MixtralForCausalLM", text, DECODER, num_local_experts=4, output_router_logits=True),
        hf("MoE", "Qwen3MoeForCausalLM", text, DECODER | EXPERTS, num_experts=4),
        hf("MoE", "GptOssForCausalLM", text, DECODER, num_local_experts=4, num_experts_per_tok=2),
        hf(
            "MoE",
            "DeepseekV3ForCausalLM",
            text,
            TEXT
            | EXPERTS
            | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
            num_key_value_heads=2,
            q_lora_rank=8,
            kv_lora_rank=8,
            qk_rope_head_dim=4,
            qk_nope_head_dim=4,
            v_head_dim=8,
        ),
        hf(
            "MoE",
            "SwitchTransformersForConditionalGeneration",
            text,
            T5 | {"num_experts": 8, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        ),
        hf(
            "state-space",
            "MambaForCausalLM",
            text,
            vocab_size=50,
            hidden_size=16,
            num_hidden_layers=2,
            state_size=4,
        ),
        hf(
            "state-space",
            "Mamba2ForCausalLM",
            text,
            {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
            num_heads=4,
            head_dim=8,
            n_groups=1,
            chunk_size=4,
        ),
        hf(
            "state-space",
            "JambaForCausalLM",
            text,
            TEXT
            | {"num_key_value_heads": 2, "num_experts": 4, "mamba_d_state": 4, "use_mamba_kernels": False},
            attn_layer_period=2,
            attn_layer_offset=1,
        ),
        hf("state-space", "RwkvForCausalLM", text, vocab_size=50, hidden_size=16, num_hidden_layers=2),
        hf("speech", "Wav2Vec2ForCTC", waves, WAVES),
        hf("speech", "WavLMForCTC", waves, WAVES),
        hf("speech", "Wav2Vec2ConformerForCTC", waves, WAVES, conv_depthwise_kernel_size=3),
        hf(
            "speech",
            "WhisperForConditionalGeneration",
            lambda: {"input_features": torch.randn(2, 8, 16), "labels": ids()},
            PAIR | {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16},
        ),
        hf(
            "speech",
            "EncodecModel",
            lambda: {"input_values": torch.randn(2, 1, 64)},
            {"hidden_size": 8, "num_filters": 4, "upsampling_ratios": [2, 2], "codebook_size": 16},
            sampling_rate=400,
            target_bandwidths=[1.0],
        ),
        hf("vision", "ViTForImageClassification", images, VISION),
        hf("vision", "ResNetForImageClassification", images, RESNET),
        hf(
            "vision",
            "Swinv2ForImageClassification",
            images,
            image_size=16,
            embed_dim=8,
            depths=[2, 2],
            num_heads=[2, 2],
            window_size=2,
        ),
        hf(
            "vision",
            "DetrForObjectDetection",
            boxes,
            {key: value for key, value in PAIR.items() if "token" not in key and key != "vocab_size"},
            backbone_config={"model_type": "resnet", **RESNET},
            num_queries=4,
        ),
        hf("multimodal", "CLIPModel", captions, text_config=TEXT, vision_config=VISION, projection_dim=8),
        hf("multimodal", "SiglipModel", captions, text_config=TEXT, vision_config=VISION),
        hf(
            "multimodal",
            "LlavaForConditionalGeneration",
            chat,
            text_config=DECODER | {"model_type": "llama"},
            vision_config=VISION | {"model_type": "clip_vision_model"},
            image_token_index=45,
        ),
        hf(
            "multimodal",
            "Gemma3ForConditionalGeneration",
            lambda: (given := chat()) | {"token_type_ids": (given["input_ids"] == 45).long()},
            {
                "text_config": DECODER,
                "vision_config": VISION,
                "mm_tokens_per_image": 4,
                "image_token_index": 45,
            },
        ),
        from_timm("test_resnet"),
        from_timm("test_efficientnet"),
        from_timm("test_nfnet"),
        from_timm("test_convnext", drop_path_rate=0.2),
        from_timm("test_mambaout"),
        from_timm("test_vit3", img_size=32, depth=2),
        from_timm("eva02_tiny_patch14_224", 28, img_size=28, embed_dim=24, depth=2),
        from_timm("MlpMixer", img_size=32, embed_dim=16, num_blocks=2),
        from_timm(
            "swin_tiny_patch4_window7_224",
            img_size=32,
            embed_dim=8,
            depths=(2, 2),
            num_heads=(2, 2),
            window_size=4,
        ),
        from_timm(
            "levit_128s", 64, img_size=64, embed_dim=(16, 32), key_dim=8, depth=(1, 2), num_heads=(2, 2)
        ),
    ]
)
