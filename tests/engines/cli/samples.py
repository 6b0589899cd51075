import torch

import engines


def state(step):
    weight = torch.arange(600.0).view(20, 30) + step
    return {
        "model": {"embed.weight": weight, "head.weight": weight, "bias": torch.ones(5, dtype=torch.bfloat16)},
        "optimizer": {"state": {0: {"exp_avg": torch.zeros(7)}}, "lr": 0.1 / step},
        "own": engines.PerRank(torch.tensor([3, 4])),
    }


def fill(directory, losses, **keys):
    """A checkpoint for each step in `losses`, in that order."""
    with engines.Checkpointer(directory, **keys) as checkpointer:
        for step, loss in losses.items():
            checkpointer.save(step, state(step), metrics={"loss": loss})
    return directory


def folder(directory, step):
    return directory / f"step-{step:08d}"


def flip(checkpoint):
    (file,) = checkpoint.glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    return file


def from_the_future(checkpoint):
    (checkpoint / "manifest.json").write_text('{"version": 99}')


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
