"""One job, killed at a random moment, and what a restart finds at once."""

import os
import random
import signal
import threading
import time

import engines
from tests.engines.faults.disk import until
from tests.engines.faults.states import COMPRESSIONS, ENGINES, blank, gone, make, version_of
from tests.rigs.machines import become_machine
from tests.soak.ranks import HUNG_SECONDS, Hung, Log, run

GROUP = 10
_KEEP = 2


class Lost(Exception):
    pass


def trials(seeds, storage, rng):
    """Each job finds what those of the earlier seeds left, debris included. Yields words for each tally."""
    size, found = rng.choice([50, 70_000]), {}
    # A restart must then wait out the silence of the dead, where otherwise the process table tells it.
    apart = rng.random() < 0.1
    for seed in seeds:
        words, found = _trial(seed, storage, found, size=size, apart=apart)
        yield *words, *["on separate machines"] * apart


def _trial(seed, storage, before, *, size, apart):
    rng, log = random.Random(seed), Log(storage.home / "log")
    writer, world = ENGINES[seed % 4], 1 + seed // 4 % 3
    victims = rng.choice(
        ["all", "trainers", "trainers", "one", "writer"] if writer == "decoupled" else ["all", "one"]
    )
    trigger, by_clock = rng.randrange(world), victims != "writer" and rng.random() < 0.4
    moment, grace = rng.random(), None if victims == "writer" or rng.random() < 0.1 else rng.random() / 20
    saves = [(1000 * seed + n, rng.randrange(1, 5), rng.random() < 0.5) for n in range(1, 999)]
    saves = saves[:4] if victims == "writer" else saves
    compression = rng.choice(COMPRESSIONS)

    def job(rank):
        if apart:
            become_machine(f"node{rank}")
        disk = storage.watch(rank)
        ckpt = storage.open(rank, writer=writer, compression=compression, keep_last=_KEEP, timeout=15)
        state = {key: value for key, value in blank(size).items() if key != "own"}
        ckpt.resume(state)
        assert version_of(state) == max(before.values(), default=-1)
        process = getattr(ckpt._saver.choice.engine, "_writer", None)
        log.add("pids", rank, os.getpid(), process and process.process.pid)
        if rank == trigger:
            pids = sorted(until(lambda: len(found := log.all("pids")) == world and found))
            trainers, writers = [row[1] for row in pids], [row[2] for row in pids if row[2]]
            one = int(moment * 1000) % world
            chosen = {"all": trainers + writers, "trainers": trainers, "one": [trainers[one]]}
            chosen = chosen.get(victims) or [writers[one]]
            if by_clock:
                chosen.sort(key=lambda pid: pid == os.getpid())
                threading.Timer(
                    moment * 0.05 * world * storage.pace, lambda: [os.kill(p, signal.SIGKILL) for p in chosen]
                ).start()
            else:
                disk.kill(
                    chosen, name="step-", skip=int(moment * storage.changes / (1 + (victims == "writer")))
                )
        try:
            for version, step, waits in saves:
                handle = ckpt.save(step, make(version, size))
                handle.wait_staged()
                log.add("staged", version)
                if waits:
                    handle.wait()
                    log.add("committed", version)
            ckpt.close()
        except (engines.SaveFailed, engines.RankMismatch) as error:
            log.add("told", rank, str(error))

    run(job, world, log, grace)
    started = time.monotonic()
    step, version, warned = storage.resumed(size)
    waited = time.monotonic() - started
    try:
        until(lambda: all(gone(pid) for _, _, pid in log.all("pids") if pid), HUNG_SECONDS)
    except TimeoutError:
        raise Hung("a writer did not exit") from None

    staged = [version for (version,) in log.all("staged")]
    promised = [version for (version,) in log.all("committed")]
    if victims == "trainers" or (victims == "one" and writer == "decoupled"):
        promised += [version for version in staged if staged.count(version) == world]
    if version < max([*promised, *before.values()], default=-1):
        raise Lost(
            f"seed {seed}: resumed version {version}, though {promised} were promised "
            f"and {before} were there. The ranks "
            f"were told {log.all('told')}. The restart took {waited:.1f} s and warned {warned}. "
            f"Now there are {storage.contents()}, and the debris {storage.debris()}"
        )
    found = storage.contents()
    assert not warned and found.get(step, -1) == version, (warned, found)
    _check_retention(before, [save for save in saves if save[0] <= max(found.values(), default=0)], found)
    if seed % 5 == 0:
        with storage.open() as ckpt:
            ckpt.prepare(make(0, size))
        assert storage.debris() == [], storage.debris()
    waits = [f"the restart waited over {seconds} s" for seconds in (5, 15, 30) if waited > seconds]
    return [f"{writer} at {world}", f"killed {victims}", f"compression {compression}", *waits], found


def _check_retention(before, committed, found):
    most = least = before
    for version, step, _ in committed:
        most = least | {step: version}
        least = dict(sorted(most.items(), key=lambda item: item[1])[-_KEEP:])
    if not least.items() <= found.items():
        raise Lost(f"found {found}, but {least} must be there")
    assert found.items() <= most.items(), (found, most)
