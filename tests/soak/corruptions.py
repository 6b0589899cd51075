"""Random harm to one file of the newest checkpoint, and what every rank makes of it."""

import random
import warnings

import torch.distributed as dist

from tests.engines.faults.states import COMPRESSIONS, ENGINES, blank, make, version_of
from tests.soak.ranks import Log, run

GROUP = 20


def _harm(rng, folder, name, sound, others):
    data = bytearray(sound)
    at, kind = (
        rng.randrange(len(data)),
        rng.choice(["flip", "flip", "zero", "cut", "extend", "delete", "swap"]),
    )
    if kind == "delete":
        folder.delete(name)
        return kind
    if kind == "zero":
        data[at : at + 512] = bytes(len(data[at : at + 512]))
    elif kind == "cut":
        del data[at:]
    elif kind == "extend":
        data += rng.randbytes(rng.randint(1, 5000))
    elif kind == "swap":
        data[:] = rng.choice(others)
    if data == sound:
        kind = "flip"
        data[at] ^= 1 << rng.randrange(8)
    folder.write(name, data)
    return kind


def _files(folder):
    return {name: folder.read(name, 1 << 24) for name in sorted(folder.names()) if name[0] != "."}


def trials(seeds, storage, rng):
    """One job saves two steps, and then serves the seeds of one group. Returns words for each tally."""
    log = Log(storage.home / "log")
    writer, world, size = rng.choice(ENGINES), rng.randint(1, 3), rng.choice([50, 30_000, 400_000])
    compression = rng.choice(COMPRESSIONS)

    def barrier():
        if world > 1:
            dist.barrier()

    def job(rank):
        with storage.open(rank, writer=writer, compression=compression) as ckpt:
            for step in (1, 2):
                ckpt.save(step, make(step, size)).wait()
            barrier()
            folder = storage.folder(2)
            files, older = _files(folder), _files(storage.folder(1))
            barrier()
            for seed in seeds:
                rng = random.Random(seed)
                name = rng.choice(list(files))
                if rank == 0:
                    extension = name.rpartition(".")[2]
                    others = [
                        data
                        for other, data in [*files.items(), *older.items()]
                        if other.endswith(extension) and data is not files[name]
                    ]
                    kind = _harm(rng, folder, name, files[name], others)
                barrier()
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    step = ckpt.resume(state := blank(size))
                assert step == version_of(state) == 1, f"seed {seed}: {name} was not found damaged"
                assert [name in str(w.message) for w in caught] == [True], (seed, [str(w) for w in caught])
                barrier()
                if rank == 0:
                    folder.write(name, files[name])
                    log.add("found", kind)
            barrier()
            assert ckpt.resume(state := blank(size)) == version_of(state) == 2

    run(job, world, log)
    return [(f"{writer} at {world}", f"compression {compression}", kind) for (kind,) in log.all("found")]
