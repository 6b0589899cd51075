"""A save and a resume, against `torch.save` and `load_state_dict` on each rank, and an unbroken run."""

import argparse
import collections
import dataclasses
import io
import random
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.two_tensor import TwoTensor

import engines
from tests.engines.state.test_values import Holder
from tests.resume.traits import WIDTH, Job
from zero_core import ZeroPlugin

# No stage means a `Checkpointer`.
SETTINGS = [(None, "fp32"), *((stage, precision) for stage in range(4) for precision in ("fp32", "bf16"))]


def seen(value):
    """All that a program could tell of `value`, in a form that compares with `==`."""
    if isinstance(value, engines.PerRank | Holder | argparse.Namespace):
        content = seen(vars(value))
    elif dataclasses.is_dataclass(value):
        content = [seen(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, TwoTensor):
        content = seen([value.a, value.b])
    elif isinstance(value, torch.Tensor | np.ndarray):
        content = value.dtype, value.shape, repr(value.tolist())
    elif isinstance(value, torch.Generator):
        content = value.get_state().tolist()
    elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        content = value.random()
    elif isinstance(value, io.BytesIO):
        content = value.getvalue(), value.tell()
    elif isinstance(value, dict):
        content = {key: seen(item) for key, item in value.items()}
    elif isinstance(value, list | tuple | collections.deque):
        content = list(map(seen, value))
    else:
        content = value
    return type(value), content


def same(ours, expected, what):
    assert seen(ours) == seen(expected), f"{what}: {ours!r} in the place of {expected!r}"


def by_torch(state):
    stream = io.BytesIO()
    torch.save(
        {key: v.state_dict() if hasattr(type(v), "state_dict") else v for key, v in state.items()}, stream
    )
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def load_by_torch(state, saved):
    for key, live in state.items():
        if hasattr(type(live), "load_state_dict"):
            live.load_state_dict(saved[key])
        else:
            state[key] = saved[key]


def train(state, steps, *, sharded=False):
    """Only under ZeRO does each rank have data of its own, since nothing else joins the gradients."""
    trace = []
    for step in steps:
        generator = torch.Generator().manual_seed(100 * step + sharded * dist.get_rank())
        loss = state["model"](torch.randn(4, WIDTH, generator=generator)).float().square().mean()
        loss.backward()
        state["optimizer"].step(), state["optimizer"].zero_grad(), state["scheduler"].step()
        trace.append(repr((loss.item(), state["average"].value.item())))
    return trace


def check_plain(job, folder):
    rank, later = dist.get_rank(), range(job.steps, job.steps + 3)
    first, ours, theirs = (
        job.start(0) | job.extra(5, rank),
        *(job.start(1) | job.extra(0, rank) for _ in "ab"),
    )
    train(first, range(job.steps))
    saved = by_torch(first)
    for state in (ours, theirs):
        train(state, range(job.stepped))
    with engines.Checkpointer(folder, **job.checkpoint) as checkpointer:
        checkpointer.save(job.steps, first)
        train(first, later)
        assert checkpointer.resume(ours) == job.steps
    load_by_torch(theirs, saved)
    # A scheduler wraps the optimizer's `step`, and the inner one that torch loads is a copy with its own.
    theirs["scheduler"].__dict__.get("then", [theirs["scheduler"]])[0].optimizer = theirs["optimizer"]
    for key in job.extra(0, rank):
        same(ours[key], theirs[key], key)
    same(ours["model"].state_dict(), theirs["model"].state_dict(), "model")
    same(train(ours, later), train(theirs, later), "losses")


def check_sharded(job, folder, stage, precision):
    rank, later, traces = dist.get_rank(), range(job.steps, job.steps + 3), []
    for seed, number in ((0, 5), (1, 0)):
        state, extra = job.start(seed), job.extra(number, rank)
        checkpoint = job.checkpoint | {"directory": str(folder)}
        with ZeroPlugin(stage=stage, precision=precision, checkpoint=checkpoint) as zero:
            state["model"], state["optimizer"] = zero.configure(*list(state.values())[:3])
            extra["average"] = state["average"]
            if seed == 0:
                train(state, range(job.steps), sharded=True)
                path, saved = zero.save(job.steps, extra).path, by_torch(extra)
            else:
                train(state, range(job.stepped), sharded=True)
                assert zero.resume(extra) == job.steps
                load_by_torch(theirs := job.extra(0, rank), saved)
                for key in theirs:
                    same(extra[key], theirs[key], key)
            traces.append(train(state, later, sharded=True))
    same(traces[1], traces[0], "losses")
    # What was saved is also a state dict that the unwrapped model takes.
    plain = job.start(2)["model"]
    with engines.FolderWriter() as writer:
        writer.load({"model": plain}, path)
    assert plain.state_dict().keys() == engines.load(path)["model"].keys()


def check(folder, cases):
    """Each case is a seed with a stage and a precision."""
    warnings.simplefilter("ignore")
    for seed, stage, precision in cases:
        job, place = Job.draw(seed), folder / f"{seed}-{stage}-{precision}"
        try:
            check_plain(job, place) if stage is None else check_sharded(job, place, stage, precision)
        except BaseException as error:
            error.add_note(f"Seed {seed}, stage {stage}, {precision}: {job}")
            raise
