"""Layers with saving or loading code of their own. Each maps (..., width) to (..., width).

Plain PyTorch resumes every one of them exactly. `LAYERS` has them by name, as functions of the width.
"""

from functools import partial

import torch
from torch import nn
from torch.nn.utils import parametrizations


class Split(nn.Module):
    """Keeps one weight, and shows it as two: as views, or interleaved as copies."""

    def __init__(self, width, interleaved=False):
        super().__init__()
        self.both, self.interleaved = nn.Parameter(torch.randn(2 * width, width) / 3), interleaved
        self.register_state_dict_post_hook(lambda m, state, prefix, _: m.split(state, prefix))
        self.register_load_state_dict_pre_hook(lambda m, state, prefix, *_: m.join(state, prefix))

    def split(self, state, prefix):
        both = state.pop(prefix + "both")
        pair = (both[0::2].clone(), both[1::2].clone()) if self.interleaved else both.chunk(2)
        state[prefix + "gate"], state[prefix + "up"] = pair

    def join(self, state, prefix):
        if prefix + "gate" in state and prefix + "up" in state:
            pair = [state.pop(prefix + "gate"), state.pop(prefix + "up")]
            both = torch.stack(pair, 1).flatten(0, 1) if self.interleaved else torch.cat(pair)
            state[prefix + "both"] = both.to(self.both.dtype)

    def forward(self, x):
        gate, up = (x @ self.both.T).chunk(2, -1)
        return gate.tanh() * up


class Fused(nn.Module):
    """Keeps two weights and shows them as one, by overriding methods that write into the parameters."""

    def __init__(self, width):
        super().__init__()
        self.left, self.right = (nn.Parameter(torch.randn(width, width) / 3) for _ in range(2))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "pair"] = torch.cat([self.left, self.right]).detach()

    def _load_from_state_dict(self, state, prefix, *_):
        left, right = state[prefix + "pair"].chunk(2)
        self.left.data.copy_(left)
        self.right.data[:1].copy_(right[:1])
        self.right.data[1:] = right[1:]

    def forward(self, x):
        return (x @ self.left).tanh() + x @ self.right


class Summed(nn.Module):
    """Loads its weights by other writes than `copy_`."""

    def __init__(self, width):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(width, width) / 3) for _ in range(3))

    @torch.no_grad()
    def _load_from_state_dict(self, state, prefix, *_):
        torch._foreach_copy_([self.a], [state[prefix + "a"]])
        torch.cat(state[prefix + "b"].to(self.b.device).chunk(2), out=self.b.data)
        self.c.zero_()
        self.c.data += state[prefix + "c"].to(self.c.device)

    def forward(self, x):
        return ((x @ self.a).tanh() @ self.b).tanh() @ self.c


class Renamed(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Linear(width, width, bias=False)
        self.register_buffer("gain", torch.rand(width) + 0.5)
        self.register_state_dict_post_hook(lambda _, s, p, __: s.update({p + "w": s.pop(p + "inner.weight")}))
        self.register_load_state_dict_pre_hook(
            lambda _, s, p, *__: s.update({p + "inner.weight": s.pop(p + "w")})
        )

    def forward(self, x):
        return (self.inner(x) * self.gain).tanh().to(x.dtype)


class Crossed(nn.Module):
    """Stores each of two weights under the other's key, one of them transposed."""

    def __init__(self, width):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(width, width) / 3) for _ in range(2))
        self.register_state_dict_post_hook(
            lambda _, s, p, __: s.update({p + "a": s[p + "b"].T, p + "b": s[p + "a"]})
        )
        self.register_load_state_dict_pre_hook(
            lambda _, s, p, *__: s.update({p + "b": s[p + "a"].T, p + "a": s[p + "b"]})
        )

    def forward(self, x):
        return (x @ self.a).tanh() @ self.b


class Copied(nn.Linear):
    """Gives copies under its own keys, and has no loading code."""

    def __init__(self, width):
        super().__init__(width, width)
        self.register_state_dict_post_hook(Copied.copy)

    def copy(self, state, prefix, _):
        state[prefix + "weight"] = state[prefix + "weight"].cpu().clone()
        state[prefix + "bias"] = torch.from_numpy(state[prefix + "bias"].cpu().double().numpy()).float()


class Cached(nn.Module):
    """Keeps a value that is derived from a frozen weight, and makes it anew after every load."""

    def __init__(self, width):
        super().__init__()
        # Exact in half precision, so that the cache is the same before and after a cast.
        self.table = nn.Parameter(torch.randint(1, 64, (width,)) / 32, requires_grad=False)
        self.linear = nn.Linear(width, width)
        self.refresh()
        self.register_load_state_dict_post_hook(Cached.refresh)

    def refresh(self, keys=None):
        assert keys is None or not keys.missing_keys
        self.gate = self.table.detach().float().sigmoid()

    def forward(self, x):
        return self.linear(x * self.gate.to(x))


class Growing(nn.Linear):
    """Has a buffer that grows with each training step, and one that the first step makes."""

    def __init__(self, width):
        super().__init__(width, width)
        self.register_buffer("history", torch.zeros(0, dtype=torch.long))
        self.register_buffer("offset", None)

    def _load_from_state_dict(self, state, prefix, *rest):
        for name in ("history", "offset"):
            if prefix + name in state:
                setattr(self, name, torch.empty_like(state[prefix + name]))
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        if self.training:
            self.history = torch.arange(len(self.history) + 1, device=x.device)
            self.offset = self.history[-1:] + (0 if self.offset is None else self.offset)
        offset = 0 if self.offset is None else self.offset.to(x.dtype) / 50
        return super().forward(x) * (1 + len(self.history) / 10) + offset


class Counting(nn.Linear):
    """Has extra state that changes its form: None, then a tensor that grows, in a dict or by itself."""

    def __init__(self, width, nested=False):
        super().__init__(width, width)
        self.calls, self.nested = 0, nested

    def get_extra_state(self):
        marks = torch.ones(self.calls, dtype=torch.uint8)
        return ({"marks": marks} if self.calls else None) if self.nested else marks

    def set_extra_state(self, state):
        self.calls = 0 if state is None else len(state["marks"] if self.nested else state)

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + self.calls / 10)


class Versioned(nn.Linear):
    """Version 1 had the opposite sign in its weight."""

    _version = 2

    def __init__(self, width):
        super().__init__(width, width)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Upgrading(nn.Module):
    """Also loads the checkpoints of `Outdated`."""

    def __init__(self, width):
        super().__init__()
        self.proj = nn.Linear(width, width)

    def _load_from_state_dict(self, state, prefix, *rest):
        for key in [key for key in state if key.startswith(prefix + "fc.")]:
            state[prefix + "proj." + key.removeprefix(prefix + "fc.")] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return self.proj(x)


class Outdated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(width, width)

    def forward(self, x):
        return self.fc(x)


class Replacing(nn.Linear):
    """Loads by pointing one parameter at the saved tensor."""

    def __init__(self, width):
        super().__init__(width, width)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data = state[prefix + "weight"].to(self.weight.device)
        super()._load_from_state_dict(state, prefix, *rest)


class Prefixed(nn.Module):
    """For the outermost place only: overrides both public methods, with none of their options."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict(prefix="net/")

    def load_state_dict(self, state):
        versions = getattr(state, "_metadata", {})
        state = type(state)((key.removeprefix("net/"), value) for key, value in state.items())
        state._metadata = {key.removeprefix("net").removeprefix("/"): each for key, each in versions.items()}
        self.inner.load_state_dict(state)

    def forward(self, x):
        return self.inner(x)


def _parametrized(apply, width):
    return apply(nn.Linear(width, width))


LAYERS = {
    "split": Split,
    "interleaved": partial(Split, interleaved=True),
    "fused": Fused,
    "summed": Summed,
    "renamed": Renamed,
    "crossed": Crossed,
    "copied": Copied,
    "cached": Cached,
    "growing": Growing,
    "counting": Counting,
    "counting in a dict": partial(Counting, nested=True),
    "versioned": Versioned,
    "upgrading": Upgrading,
    "replacing": Replacing,
    "weight_norm": partial(_parametrized, parametrizations.weight_norm),
    "spectral_norm": partial(_parametrized, parametrizations.spectral_norm),
    "old spectral_norm": partial(_parametrized, nn.utils.spectral_norm),
    "orthogonal": partial(_parametrized, parametrizations.orthogonal),
}
