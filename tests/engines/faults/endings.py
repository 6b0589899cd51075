"""A script that ends in many ways. It imports torch once and forks, and each child leaves as a script does.

`python -m tests.engines.faults.endings HOME` leaves a folder for each ending and engine, with each rank's
exit status and stderr.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

import engines
import engines.checkpointer.front
from tests.engines.faults.disk import DATA, Disk
from tests.engines.faults.states import make

_kept = []


def start(home, writer, *, fail=False):
    disk = Disk(home).__enter__()
    disk.slow(0.4, times=1)
    if fail:
        disk.fail("pwrite", DATA)
    ckpt = engines.Checkpointer(disk.root, writer=writer)
    _kept.append(ckpt)
    ckpt.save(1, make(1))
    return ckpt


def interrupt_later(*delays):
    def send():
        for delay in delays:
            time.sleep(delay)
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=send, daemon=True).start()


def falls_off(home, writer):
    start(home, writer)


def raises(home, writer):
    start(home, writer)
    raise ValueError("the user's own")


def exits(home, writer):
    start(home, writer)
    sys.exit(3)


def ctrl_c(home, writer):
    start(home, writer)
    os.killpg(0, signal.SIGINT)
    time.sleep(60)


def ctrl_c_in_the_save(home, writer):
    disk = Disk(home).__enter__()
    disk.slow(0.6, times=1)
    ckpt = engines.Checkpointer(disk.root, writer=writer)
    threading.Thread(target=lambda: (disk.reached(disk._rules()[0][0]), interrupt_later(0))).start()
    ckpt.save(1, make(1)).wait()


def ctrl_c_in_the_exit(home, writer):
    disk = Disk(home)
    disk.hold()
    start(home, writer)
    interrupt_later(0.3)
    threading.Thread(target=lambda: (time.sleep(1), disk.mend()), daemon=True).start()


def ctrl_c_until_it_gives_up(home, writer):
    Disk(home).hold()
    start(home, writer)
    interrupt_later(0.3, 0.3)


def dropped(home, writer):
    start(home, writer)
    _kept.clear()


def saves_in_an_exit_handler(home, writer):
    atexit.register(start, home, writer)


def saves_on_a_thread(home, writer):
    threading.Thread(target=lambda: (time.sleep(0.2), start(home, writer))).start()


def in_a_child_process(home, writer, **keys):
    child = multiprocessing.get_context("fork").Process(target=start, args=(home, writer), kwargs=keys)
    child.start()
    child.join()
    sys.exit(child.exitcode)


def destroys_the_group(home, writer, **keys):
    rank = int(os.environ["RANK"])
    port = home / "port"
    if rank == 0:  # As without torchrun, the store goes with rank 0.
        store = dist.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
        port.with_suffix(".new").write_text(str(store.port))
        port.with_suffix(".new").rename(port)
    else:
        while not port.exists():
            time.sleep(0.01)
        store = dist.TCPStore("127.0.0.1", int(port.read_text()), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    start(home, writer, **(keys if rank else {}))
    dist.destroy_process_group()


def fails(home, writer):
    atexit.register(print, "an earlier exit handler ran", file=sys.stderr)
    start(home, writer, fail=True)


def fails_and_exits_with_zero(home, writer):
    with start(home, writer, fail=True):
        sys.exit(0)


def fails_and_raises(home, writer):
    with start(home, writer, fail=True):
        raise ValueError("the user's own")


def fails_dropped(home, writer):
    start(home, writer, fail=True)
    _kept.clear()


def fails_in_a_child_process(home, writer):
    in_a_child_process(home, writer, fail=True)


def fails_on_the_other_rank(home, writer):
    destroys_the_group(home, writer, fail=True)


def fails_and_is_handled(home, writer):
    try:
        start(home, writer, fail=True).wait()
    except engines.SaveFailed:
        return


def fork_each(top, cases):
    """Returns in each child, with what it is to do, and in the parent with nothing."""
    running = {}

    def reap():
        pid, status = os.wait()
        running.pop(pid).write_text(str(os.waitstatus_to_exitcode(status)))

    for case in cases:
        name, writer = case.split("-")
        (home := top / case).mkdir()
        while len(running) >= 4:
            reap()
        for rank in range(2 if name in ("destroys_the_group", "fails_on_the_other_rank") else 1):
            if (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
                os.dup2(os.open(home / f"stderr-{rank}", os.O_WRONLY | os.O_CREAT), 2)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.alarm(90)
                return globals()[name], home, writer
            running[pid] = home / f"status-{rank}"
    while running:
        reap()
    return None


if __name__ == "__main__":
    import gc

    gc.freeze()  # Halves what each child's exit costs.
    if chosen := fork_each(Path(sys.argv[1]), sys.argv[2:]):
        chosen[0](*chosen[1:])
