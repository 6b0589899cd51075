"""Engines with one fault each, of the kinds that the core cannot prevent."""

import contextlib
import itertools
import os
import threading
import time

from engines.sdk import Commit, Engine, Tier


class Sound(Engine):
    api_version = 1
    asynchronous = True

    def stage(self, file, ticket):
        data = bytearray(file.size)
        file.read_into(0, data)
        return data

    def write(self, snapshot, ticket):
        return self.store([self.stage(file, ticket) for file in snapshot.files], ticket)

    def store(self, copies, ticket):
        with ticket.begin() as transaction:
            for spec, data in zip(ticket.files, copies, strict=True):
                transaction.create(spec).write(0, data)
            return transaction.commit()


class LosesLargeOffsets(Sound):
    def stage(self, file, ticket):
        data = super().stage(file, ticket)
        data[8 << 20 :] = bytes(len(data[8 << 20 :]))
        return data


class NeedsSteps(Sound):
    def write(self, snapshot, ticket):
        self.next_step = ticket.summary.step + 1
        return super().write(snapshot, ticket)


class KeepsLiveTensors(Sound):
    def keeps(self, file):
        return True

    def write(self, snapshot, ticket):
        staged = []
        for file in snapshot.files:
            with file.tensors() as pieces:
                staged.append([t if self.keeps(file) else t.clone() for t in pieces.values()])
        with ticket.begin() as transaction:
            for spec, tensors in zip(ticket.files, staged, strict=True):
                sink = transaction.create(spec, extension="bin")
                with sink.stream() as stream:
                    for tensor in tensors:
                        stream.write(tensor.reshape(-1).numpy())
                sink.finish([0, *itertools.accumulate(t.nbytes for t in tensors)][:-1])
            return transaction.commit()


class KeepsDeferredTensors(KeepsLiveTensors):
    def keeps(self, file):
        return file.deferred


class SharesOneBuffer(Sound):
    max_in_flight = 2
    buffer = None

    def stage(self, file, ticket):
        self.buffer = self.buffer or memoryview(bytearray(16 << 20))
        file.read_into(0, self.buffer[: file.size])
        return self.buffer[: file.size]


class StartsSlowlyAndSharesOneBuffer(SharesOneBuffer):
    def write(self, snapshot, ticket):
        if self.buffer is None:
            time.sleep(1)
        return super().write(snapshot, ticket)


class KeepsEverything(Sound):
    def write(self, snapshot, ticket):
        self.seen = ticket.spare = [*getattr(self, "seen", []), ticket.id]
        return super().write(snapshot, ticket)


class TrustsRankZero(Sound):
    def stage(self, file, ticket):
        data = super().stage(file, ticket)
        return bytes(len(data)) if ticket.rank else data


class SwallowsErrors(Sound):
    def write(self, snapshot, ticket):
        with contextlib.suppress(Exception):
            return super().write(snapshot, ticket)
        return Commit(ticket.id, ticket.folder_name, None, 0)


class StaysBroken(Sound):
    busy = False

    def write(self, snapshot, ticket):
        if self.busy:
            raise RuntimeError("busy")
        self.busy = True
        commit = super().write(snapshot, ticket)
        self.busy = False
        return commit


class ConfirmsEarly(Sound):
    def store(self, copies, ticket):
        if ticket.summary.step == 1:
            return super().store(copies, ticket)
        threading.Thread(target=super().store, args=(copies, ticket), daemon=True).start()
        return Commit(ticket.id, ticket.folder_name, None, 0)


class LeavesALock(Sound):
    def write(self, snapshot, ticket):
        lock = os.path.join(self.config.directory, "lock")
        os.mkdir(lock)
        commit = super().write(snapshot, ticket)
        os.rmdir(lock)
        return commit


class Hoards(Sound):
    def store(self, copies, ticket):
        self.hoard = [getattr(self, "hoard", None), copies, os.open(os.devnull, os.O_RDONLY)]
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        return super().store(copies, ticket)


class NeverCloses(Sound):
    def __init__(self, options, config):
        super().__init__(options, config)
        os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "10")


class Hangs(Sound):
    def close(self):
        time.sleep(60)


class StartsOnlyOnRankZero(Sound):
    def __init__(self, options, config):
        if os.environ.get("RANK") != "0":
            raise OSError("no such device")
        super().__init__(options, config)


class TierOnlyOnRankZero(StartsOnlyOnRankZero):
    def tier(self):
        return Tier(os.path.join(os.path.dirname(self.config.directory), "tier"), 2)
