"""One flipped bit in a replica, and what a resume makes of it."""

import random
import shutil

import torch.distributed as dist

from tests.soak.lost_nodes import check_directory, make, nebula, resume
from tests.soak.ranks import Log, run

GROUP = 20


def _flip(rng, path):
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def trials(seeds, storage, rng):
    """The directory has step 1 and perhaps step 2, and the tiers have step 2. Each seed starts from that.

    The node whose part the replica holds is lost in two trials of three, so that it is the only copy there.
    """
    home, log = storage.home / "job", Log(storage.home / "log")
    nodes, size = [f"node{number}" for number in range(3 + seeds[0] // GROUP % 2)], rng.choice([50, 60_000])

    # Only the directory is compressed, so a rank's files there differ from those in the tiers.
    compression = ["zstd", "none"][seeds[0] // (2 * GROUP) % 2]

    def on_rank_zero(work, *arguments):
        dist.barrier()
        if dist.get_rank() == 0:
            work(*arguments)
        dist.barrier()

    def harm(rng, lost, persisted):
        shutil.rmtree(home)
        shutil.copytree(storage.home / "saved", home)
        if not persisted:
            shutil.rmtree(home / "run/step-00000002")
        origin = rng.randrange(len(nodes))
        path = rng.choice(sorted(home.glob(f"node*/*/replicas/*-rank{origin:05d}-*/*")))
        _flip(rng, path)
        if lost:
            shutil.rmtree(home / nodes[origin])
        outcome = "another copy" if not lost else "the directory" if persisted else "the step before"
        log.add("flipped", path.suffix if path.name != "manifest.json" else "manifest", f"left to {outcome}")

    def job(rank):
        with nebula(home, nodes[rank], compression=compression) as ckpt:
            assert ckpt.save(1, make(1, size)).wait_persisted()
            assert ckpt.save(2, make(2, size)).wait_replicated()
        on_rank_zero(shutil.copytree, home, storage.home / "saved")
        for seed in seeds:
            rng = random.Random(seed)
            lost, persisted, order = rng.random() < 2 / 3, rng.random() < 0.5, rng.sample(nodes, len(nodes))
            on_rank_zero(harm, rng, lost, persisted)
            with nebula(home, order[rank], compression=compression) as ckpt:
                step, from_directory = resume(ckpt, size)
            assert step == (1 if lost and not persisted else 2), f"seed {seed} resumed from {step}"
            assert lost or not from_directory, f"seed {seed} read {from_directory}"
            on_rank_zero(check_directory, home, size)
            assert (home / f"run/step-{step:08d}/manifest.json").exists()

    run(job, len(nodes), log)
    return log.all("flipped")
