"""The checkpoints in `cases/`, the model that they are of, and the values that they should give."""

import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file

from engines import CheckpointWarning
from engines.convert import import_checkpoint

CASES = Path(__file__).parent / "cases"
TOY_CASES = sorted(case.name for case in CASES.glob("toy_*"))
GPT2_CASES = sorted(case.name for case in CASES.glob("*/") if case.name not in TOY_CASES)
TOKENS = torch.arange(24).view(2, 12)


def imported(source, directory, **options):
    """Import a case, by its name, or any other source."""
    source = CASES / source / "checkpoint" if isinstance(source, str) else source
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CheckpointWarning)
        return import_checkpoint(source, directory, **options)


def expected(case, kind="model"):
    values = load_file(CASES / case / "expected.safetensors")
    return {key.partition("/")[2]: value for key, value in values.items() if key.startswith(f"{kind}/")}


def gpt2(case=None):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config.from_pretrained(CASES)).eval()
    if case is not None:
        model.load_state_dict(expected(case))
    return model


def adamw(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1.0)


def moments(model, optimizer, kind):
    return {name: optimizer.state[p][kind] for name, p in model.named_parameters() if p.requires_grad}


def assert_same(actual, wanted):
    """Equal keys, dtypes and bits."""
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


def as_float(tensors):
    return {key: value.float() for key, value in tensors.items()}


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits
