"""What the ranks do with one architecture."""

import itertools
import random
import warnings

import numpy as np
import torch
import torch.distributed as dist
import transformers

import engines
from tests.sweep.architectures import ARCHITECTURES
from tests.zero_core.reference import assert_equal, case
from zero_core import ZeroError, ZeroPlugin

SETTINGS = list(itertools.product((2, 3), ("fp32", "bf16")))

warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()


class Refused(Exception):
    pass


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def loss_of(model, name):
    output = model(**ARCHITECTURES[name].inputs())
    if isinstance(output, torch.Tensor):
        return output.float().square().mean()
    return output["loss"] if "loss" in output else output["audio_values"].float().square().mean()


def step(model, optimizer, name):
    optimizer.backward(loss := loss_of(model, name))
    assert loss.isfinite()
    optimizer.step()
    optimizer.zero_grad()


def start(name, folder, stage, precision, number):
    seed(number)
    net = ARCHITECTURES[name].make().train()
    # From here on the ranks draw different data, masks and dropped layers.
    seed(number + 1 + dist.get_rank())
    zero = ZeroPlugin(stage=stage, precision=precision, checkpoint={"directory": folder, "writer": "pinned"})
    try:
        return zero, *zero.configure(net, torch.optim.AdamW(net.parameters(), lr=1e-3))
    except ZeroError as error:
        zero.close()
        raise Refused(str(error)) from None


def whole(model, optimizer):
    return {"model": dict(model.full_state_dict()), "optimizer": optimizer.state_dict()["state"]}


def plain_gradients(name):
    seed(0)
    net, world = ARCHITECTURES[name].make().train(), dist.get_world_size()
    for rank in range(world):
        seed(1 + rank)
        (loss_of(net, name) / world).backward()
    return {key: param.grad for key, param in net.named_parameters() if param.grad is not None}


def resumes(name, root):
    """Trains as plain PyTorch does, and a resumed run is bit-equal. Returns the reason for any refusal."""
    expected = plain_gradients(name)
    for stage, precision in SETTINGS:
        with case(stage, precision):
            folder, ends = root / f"{stage}-{precision}", []
            for number in (0, 10):
                try:
                    zero, model, optimizer = start(name, folder, stage, precision, number)
                except Refused as refusal:
                    return str(refusal)
                with zero:
                    if not zero.resume():
                        optimizer.backward(loss_of(model, name))
                        if precision == "fp32":
                            torch.testing.assert_close(model.full_grads(), expected, atol=1e-4, rtol=1e-3)
                        optimizer.step(), optimizer.zero_grad()
                        zero.save(1)
                        saved = whole(model, optimizer)
                        if zero.rank == 0:
                            torch.save(saved, folder.with_suffix(".pt"))
                    step(model, optimizer, name), step(model, optimizer, name)
                    ends.append(whole(model, optimizer))
            assert_equal(*ends)
    return None


def reshards(name, root):
    """Every bit arrives at another world size and the other stage, and in the plain model."""
    for stage, precision in SETTINGS:
        with case(stage, precision):
            folder = root / f"{stage}-{precision}"
            saved = torch.load(folder.with_suffix(".pt"))
            zero, model, optimizer = start(name, folder, 5 - stage, precision, 20)
            with zero:
                assert zero.resume() == 1
                assert_equal(whole(model, optimizer), saved)
                step(model, optimizer, name)
    net = ARCHITECTURES[name].make()
    with engines.Checkpointer(folder) as ckpt:
        ckpt.load({"model": net})
    torch.testing.assert_close(dict(net.state_dict()), saved["model"], atol=0, rtol=0, check_dtype=False)
