"""Small models, and unwrapped PyTorch stepping on the mean of the ranks' gradients."""

import warnings
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from zero_core import ZeroPlugin, ZeroWarning

STAGES = (0, 1, 2, 3)


def mlp():
    return nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 5))


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 11), nn.Linear(11, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    def __init__(self, reentrant=None, depth=3):
        super().__init__()
        self.first = nn.Linear(7, 7)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(7, 5)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x * self.gain)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def build(make_model=mlp, seed=0):
    torch.manual_seed(seed)
    return make_model()


def batch(step, rank=None, micro=0):
    """This rank's rows of a global batch of 12, which is the same at every world size."""
    generator = torch.Generator().manual_seed(1000 * step + micro)
    x, y = torch.randn(12, 7, generator=generator), torch.randn(12, 5, generator=generator)
    rank, world = dist.get_rank() if rank is None else rank, dist.get_world_size()
    return x[rank::world], y[rank::world]


def mse(model, step, rank=None, micro=0):
    x, y = batch(step, rank, micro)
    return (model(x).float() - y).pow(2).mean()


def listed(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


def reference_backward(model, step, loss=mse, micros=1):
    world = dist.get_world_size()
    for rank in range(world):
        for micro in range(micros):
            (loss(model, step, rank, micro) / world).backward()


def reference_steps(model, optimizer, steps, loss=mse, micros=lambda step: 1, max_norm=None, norm_type=2.0):
    norms = []
    for step in steps:
        reference_backward(model, step, loss, micros(step))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm or 1e30, norm_type).item())
        for each in listed(optimizer):
            each.step()
        model.zero_grad()
    return norms


def zero_steps(model, optimizer, steps, loss=mse, micros=lambda step: 1, no_sync=False):
    norms, first = [], listed(optimizer)[0]
    for step in steps:
        count = micros(step)
        for micro in range(count):
            with model.no_sync() if no_sync and micro < count - 1 else nullcontext():
                first.backward(loss(model, step, dist.get_rank(), micro))
        for each in listed(optimizer):
            each.step()
            each.zero_grad()
        norms.append(first.grad_norm)
    return norms


def plugin(**options):
    """Tests vary one option against many others, some of which leave it nothing to do."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ZeroWarning)
        return ZeroPlugin(**{"reduce_bucket_size": 300, **options})


def wrap(make_model=mlp, make_optimizer=adamw, seed=0, **options):
    """Each rank starts from other weights, so that only a working `configure` makes them agree."""
    model = build(make_model, seed + dist.get_rank())
    zero = plugin(**options)
    return (zero, *zero.configure(model, make_optimizer(model)))


def plain(make_model=mlp, make_optimizer=adamw, seed=0):
    model = build(make_model, seed)
    return model, make_optimizer(model)


def assert_close(model, reference, tolerance=1e-5):
    state = model.full_state_dict()
    torch.testing.assert_close(
        state, reference.state_dict(), atol=tolerance, rtol=tolerance, check_dtype=False
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@contextmanager
def case(*labels):
    try:
        yield
    except BaseException as error:
        error.add_note(f"in the case {labels}")
        raise


def compare(
    make_model=mlp,
    make_optimizer=adamw,
    *,
    steps=3,
    loss=mse,
    micros=lambda step: 1,
    no_sync=False,
    tolerance=1e-5,
    **options,
):
    """Train under ZeRO and unwrapped, and check weights and gradient norms."""
    with case(make_model, make_optimizer, options):
        _, model, optimizer = wrap(make_model, make_optimizer, **options)
        reference, reference_optimizer = plain(make_model, make_optimizer)
        clipping = {key: options[key] for key in ("max_norm", "norm_type") if key in options}
        expected = reference_steps(reference, reference_optimizer, range(steps), loss, micros, **clipping)
        norms = zero_steps(model, optimizer, range(steps), loss, micros, no_sync)
        assert_close(model, reference, tolerance)
        torch.testing.assert_close(norms, expected, rtol=10 * tolerance, atol=10 * tolerance)
        return model, optimizer, reference, reference_optimizer
