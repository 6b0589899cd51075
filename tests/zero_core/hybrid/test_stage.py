"""What a pipeline's first pass refuses and admits, with both stages in one process."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

from tests.zero_core.hybrid.llama import batch, llama
from tests.zero_core.reference import Block, build
from zero_core import ZeroError
from zero_core.hybrid.batches import loss_of
from zero_core.hybrid.generators import Generators
from zero_core.hybrid.split import plan_split
from zero_core.hybrid.stage import Stage

CPU = torch.device("cpu")


class Layer(Block):
    def forward(self, x, visit=None, notes=None):
        x = nn.functional.dropout(super().forward(x), 0.2)
        return x if visit is None else visit(self, x, notes)


class Net(nn.Module):
    """Each layer calls `visit`, and the loss is multiplied by what `draw` gave before the first."""

    def __init__(self, visit=None, draw=lambda: 1.0, call=lambda layer, *args: layer(*args)):
        super().__init__()
        self.first, self.layers = nn.Linear(7, 7), nn.ModuleList([Layer(), Layer()])
        self.visit, self.draw, self.call = visit, draw, call

    def forward(self, x):
        factor, notes = self.draw(), []
        x = nn.functional.dropout(self.first(x), 0.2)
        for layer in self.layers:
            x = self.call(layer, x, self.visit, notes)
        return x.pow(2).mean() * factor


def _probe(make_model, micro=None):
    micro = torch.ones(4, 7) if micro is None else micro
    outlines, incoming = {}, None
    for index in range(2):
        model = build(make_model)
        stage = Stage(model, plan_split(model, None, 2), index, CPU)
        stage.outlines, stage.incoming, before = outlines, incoming, Generators.now(CPU)
        output = stage.probe(partial(loss_of, model, micro, None))
        assert Generators.now(CPU).same_as(before)
        incoming = torch.zeros(output.shape, requires_grad=True)


def _keep(value):
    return lambda layer, x, notes: (setattr(layer, "balance", value(x)), x)[1]


def _note(value):
    return lambda layer, x, notes: (notes.append(value(x)), x)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"visit": _keep(torch.mean)}, "auxiliary loss in layers.0.balance"),
        ({"visit": _keep(lambda x: {"z": [x.mean()]})}, "auxiliary loss in layers.0.balance"),
        ({"visit": _note(torch.mean)}, "layers.0 puts a result into a list"),
        ({"draw": partial(torch.rand, ())}, "random numbers that forward draws before layers.1"),
        ({"draw": random.random}, "random numbers"),
        ({"draw": np.random.rand}, "random numbers"),
        ({"call": lambda layer, *args: layer(layer(*args))}, "called layers.1 2 times"),
        ({"call": partial(checkpoint, use_reentrant=True)}, "use_reentrant=False"),
    ],
)
def test_what_a_split_would_change_is_refused(options, message):
    with pytest.raises(ZeroError, match=message):
        _probe(partial(Net, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"visit": _keep(lambda x: x.mean().detach())},
        {"visit": _keep(lambda x: x.softmax(-1))},
        {"visit": _note(lambda x: x.mean().detach())},
        {"call": partial(checkpoint, use_reentrant=False)},
    ],
)
def test_dropout_and_values_kept_for_logging_pass(options):
    _probe(partial(Net, **options))


def test_hugging_face_models_pass_with_dropout():
    _probe(partial(llama, attention_dropout=0.2), batch(0))
    _probe(lambda: GPT2LMHeadModel(GPT2Config(vocab_size=37, n_embd=16, n_layer=2, n_head=2)), batch(0))


@pytest.mark.parametrize("flag", ["output_hidden_states", "output_router_logits"])
def test_hugging_face_recordings_are_refused(flag):
    with pytest.raises(ZeroError, match=flag):
        _probe(llama, batch(0) | {flag: True})
    with pytest.raises(ZeroError, match=flag):
        _probe(partial(llama, **{flag: True}), batch(0))
    _probe(partial(llama, **{flag: True}), batch(0) | {flag: False})
