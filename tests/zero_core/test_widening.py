"""Half precision runs each layer that `model.bfloat16()` or autocast can run."""

import copy
import inspect
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from engines.testing.ranks import run_ranks
from tests.zero_core.reference import case, plugin, sgd
from zero_core import widening


class Between(nn.Module):
    """`body(layer, x)` between two linear layers."""

    def __init__(self, layer, body=lambda layer, x: layer(x), recompute=False):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(8, 8), layer, nn.Linear(8, 3)
        self.body, self.recompute = body, recompute

    def forward(self, x):
        x = self.first(x)
        x = checkpoint(self.layer, x, use_reentrant=False) if self.recompute else self.body(self.layer, x)
        return self.last(x)


class Own(nn.Module):
    def __init__(self, body, buffered=True):
        super().__init__()
        self.weight, self.body = nn.Parameter(torch.randn(8, 8) / 3), body
        if buffered:
            self.register_buffer("table", torch.rand(8) + 0.5)

    def forward(self, x):
        return self.body(self, x)


def _scatter(m, x):
    out = m.table.expand(len(x), 8).clone()
    out[torch.arange(2)] = x[:2] @ m.weight
    return out


def _average(m, x):
    m.table.lerp_(x.detach().mean(0), 0.0)
    return x @ m.weight


def _fourier(m, x):
    return torch.fft.irfft(torch.fft.rfft(x), 8) @ m.weight


def _in_sequence(layer, x):
    return layer(torch.fft.fft(x).real[None])[0][0]


LAYERS = {
    "spectral_norm": lambda: Between(parametrizations.spectral_norm(nn.Linear(8, 8))),
    "old spectral_norm": lambda: Between(nn.utils.spectral_norm(nn.Linear(8, 8))),
    "recomputed spectral_norm": lambda: Between(nn.utils.spectral_norm(nn.Linear(8, 8)), recompute=True),
    **{
        name: lambda name=name: Between(parametrizations.orthogonal(nn.Linear(8, 8), orthogonal_map=name))
        for name in ("matrix_exp", "cayley", "householder")
    },
    "pruned": lambda: Between(prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)),
    "dot": lambda: Between(Own(lambda m, x: x * torch.dot(m.weight[0], m.table) + m.weight.mv(m.table))),
    "norm by a buffer": lambda: Between(Own(lambda m, x: F.layer_norm(x, [8], m.table, m.weight[0]))),
    "index_put": lambda: Between(Own(_scatter)),
    "moving average": lambda: Between(Own(_average)),
    "fft": lambda: Between(Own(_fourier, False)),
    "recomputed fft": lambda: Between(Own(_fourier, False), recompute=True),
    "inverse": lambda: Between(Own(lambda m, x: x @ (m.weight / 4 + torch.eye(8).to(x)).inverse(), False)),
    "made in forward": lambda: Between(Own(lambda m, x: (x + torch.ones(8)) @ m.weight, False)),
    "casts itself": lambda: Between(nn.Linear(8, 8), lambda layer, x: layer.float()(x.float()).to(x.dtype)),
    "recurrent": lambda: Between(nn.LSTM(8, 8), _in_sequence),
}


def _trains_like_fp32():
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))
    for name, make in LAYERS.items():
        for stage in (2, 3):
            with case(name, stage):
                torch.manual_seed(0)
                reference = make()
                torch.manual_seed(0)
                model, optimizer = plugin(stage=stage, precision="bf16").configure(net := make(), sgd(net))
                for each, its in ((model, optimizer), (reference, sgd(reference))):
                    for _ in range(2):
                        each(x).float().square().mean().backward()
                        each(x).float().mean().backward()
                        its.step(), its.zero_grad()
                with torch.no_grad():
                    found, expected = model.eval()(x).float(), reference.eval()(x)
                torch.testing.assert_close(found, expected, atol=0.03, rtol=0.03)
                assert all(b.dtype == torch.float32 for b in model.buffers())


def test_layers_that_mix_dtypes_or_lack_half_kernels():
    run_ranks(_trains_like_fp32, 2)


def _torch_layers():
    """Each class of `torch.nn`, with the first arguments and the first input that it takes."""
    arguments = [
        (),
        (4,),
        (4, 4),
        (4, 4, 2),
        (4, 4, 4),
        (2,),
        (2, 4),
        (4, 2),
        (2, 0.0),
        (4, 2, 8),
        ((2, 2), 2),
    ]
    shapes = [(4, 4), (4, 4, 4), (4, 4, 4, 4), (4, 4, 4, 4, 4)]
    for name, kind in vars(nn).items():
        if not inspect.isclass(kind) or not issubclass(kind, nn.Module) or name.startswith(("Lazy", "Data")):
            continue
        tries = [(args, shape, count) for args in arguments for shape in shapes for count in (1, 2, 3)]
        for args, shape, count in tries:
            try:
                _through(Fed(kind(*args), count), torch.rand(shape))
            except Exception:
                continue
            yield name, partial(lambda *given: Fed(given[0](*given[1]), given[2]), kind, args, count), shape
            break


class Fed(nn.Module):
    def __init__(self, layer, count):
        super().__init__()
        self.gain, self.layer, self.count = nn.Parameter(torch.full([4], 0.9)), layer, count

    def forward(self, x):
        x = x * self.gain
        out = self.layer(x, *[x.detach().flip(0)] * (self.count - 1))
        return out[0] if isinstance(out, tuple) else out


def _through(model, x):
    torch.manual_seed(0)
    (out := model(x)).float().sum().backward()
    return out.float()


def _all_of_torch():
    warnings.simplefilter("ignore")
    ran = []
    for name, make, shape in _torch_layers():
        with case(name):
            net, x = make(), torch.rand(shape)
            expected = _through(copy.deepcopy(net), x)
            model, optimizer = plugin(stage=2, precision="bf16").configure(net, sgd(net))
            found = _through(model, x)
            optimizer.step()
            assert found.shape == expected.shape and found.isfinite().all()
            if "Dropout" not in name and "Transformer" not in name and name != "RReLU":
                torch.testing.assert_close(found, expected, atol=0.15, rtol=0.05)
            ran.append(name)
    return ran


@pytest.mark.slow
def test_the_layers_of_torch_nn():
    ran = run_ranks(_all_of_torch, 1)[0]
    assert len(ran) > 110 and {"AvgPool3d", "LSTM", "MultiheadAttention", "LocalResponseNorm"} <= set(ran)


def _watches():
    watched, original = [], widening._Retry.__torch_function__
    widening._Retry.__torch_function__ = lambda *args: watched.append(args[1]) or original(*args)
    model, _ = plugin(stage=0, precision="bf16").configure(Between(nn.Linear(8, 8)))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(2, 5))
    model(torch.ones(2, 8))
    first = len(watched)
    model(torch.ones(2, 8))
    assert 0 < first == len(watched)
    model, _ = plugin(stage=0, precision="bf16").configure(LAYERS["dot"]())
    model(torch.ones(2, 8))
    watched.clear()
    model(torch.ones(2, 8))
    assert torch.dot in watched and F.linear not in watched


def test_only_the_modules_that_may_need_it_stay_watched_and_real_errors_pass():
    run_ranks(_watches, 1)
