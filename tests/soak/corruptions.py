"""Random harm to one file of the newest checkpoint, and what every rank makes of it."""

import random
import warnings

import torch.distributed as dist

import engines
from tests.engines.faults.states import ENGINES, blank, folder, make, version_of
from tests.soak.ranks import Log, run

GROUP = 20


def _harm(rng, file, others):
    data = bytearray(sound := file.read_bytes())
    at, kind = (
        rng.randrange(len(data)),
        rng.choice(["flip", "flip", "zero", "cut", "extend", "delete", "swap"]),
    )
    if kind == "delete":
        file.unlink()
        return kind
    if kind == "zero":
        data[at : at + 512] = bytes(len(data[at : at + 512]))
    elif kind == "cut":
        del data[at:]
    elif kind == "extend":
        data += rng.randbytes(rng.randint(1, 5000))
    elif kind == "swap":
        data[:] = rng.choice([other for other in others if other.suffix == file.suffix]).read_bytes()
    if data == sound:
        kind = "flip"
        data[at] ^= 1 << rng.randrange(8)
    file.write_bytes(data)
    return kind


def trials(seeds, home):
    """One job saves two steps, and then serves the seeds of one group. Returns words for each tally."""
    group, root, log = seeds[0] // GROUP, home / "run", Log(home / "log")
    writer, world = ENGINES[group % 4], 1 + group // 4 % 3
    size = random.Random(group).choice([50, 30_000, 400_000])

    def barrier():
        if world > 1:
            dist.barrier()

    def job(rank):
        with engines.Checkpointer(root, writer=writer) as ckpt:
            for step in (1, 2):
                ckpt.save(step, make(step, size)).wait()
            barrier()
            files, older = (sorted(folder(root, step).iterdir()) for step in (2, 1))
            barrier()
            for seed in seeds:
                rng = random.Random(seed)
                file = rng.choice(files)
                if rank == 0:
                    sound = file.read_bytes()
                    kind = _harm(rng, file, [other for other in files + older if other != file])
                barrier()
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    step = ckpt.resume(state := blank(size))
                assert step == version_of(state) == 1, f"seed {seed}: {file.name} was not found damaged"
                assert [file.name in str(w.message) for w in caught] == [True], (seed, caught[0].message)
                if rank == 0:
                    file.write_bytes(sound)
                    log.add("found", kind)
            barrier()
            assert ckpt.resume(state := blank(size)) == version_of(state) == 2

    run(job, world, log)
    return [(f"{writer} at {world}", kind) for (kind,) in log.all("found")]
