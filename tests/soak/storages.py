"""The three storages of the soak. Each lasts for one group of trials."""

import contextlib
import mmap
import os
import random
import re
import signal
import time
import warnings

import engines
from engines.storage.resolve import resolve
from tests import s3
from tests.engines.faults.disk import Disk
from tests.engines.faults.states import blank, version_of
from tests.rigs.mount import mounted
from tests.rigs.weather import Weather


class LocalDisk:
    name, options = "disk", {}
    pace, changes = 1, 80
    """How much longer than on a disk a save takes, and about how many changes a few saves make."""
    hiccups = ()

    def __init__(self, home):
        self.home = home
        self.truth = str(home / "run")
        """The directory, with no cache in between."""

    @contextlib.contextmanager
    def running(self, rng, *, cached_sizes=True):
        yield self

    def directory(self, rank):
        return self.truth

    def open(self, rank=0, **keys):
        return engines.Checkpointer(self.directory(rank), storage_options=self.options, **keys)

    def watch(self, rank):
        """A `Disk` whose rules apply to this process and to the writers that it forks."""
        disk = Disk(self.home, rank)
        disk.root = self.directory(rank)
        disk.mend()
        disk.install()
        return disk

    def folder(self, step=None):
        root = resolve(self.truth, self.options).within(60)
        return root if step is None else root.child(f"step-{step:08d}")

    def resumed(self, size):
        """The step and version that a new job starts from, and its warnings."""
        state = {key: value for key, value in blank(size).items() if key != "own"}
        with warnings.catch_warnings(record=True) as caught, self.open() as ckpt:
            warnings.simplefilter("always", engines.CheckpointWarning)
            step = ckpt.resume(state)
        return (
            step,
            version_of(state),
            [str(w.message) for w in caught if w.category is engines.CheckpointWarning],
        )

    def contents(self):
        """The version of each listed step. Every value of each is loaded and checked."""
        with engines.Checkpointer(self.truth, storage_options=self.options, collective=False) as ckpt:
            paths = {step: self.folder(step).path() for step in ckpt.steps()}
        return {
            step: version_of(engines.load(path, storage_options=self.options)) for step, path in paths.items()
        }

    def debris(self):
        """All that is in a step's folder, and is no part of a committed checkpoint."""
        found = []
        for folder in [
            self.folder().child(name) for name in self.folder().names() if name.startswith("step-")
        ]:
            everything = folder.names() + folder.temporaries()
            names = [name for name in everything if not name.startswith(".zero-ckpt-history-")]
            if everything and not names:
                continue
            if "manifest.json" not in names:
                found += [folder.path(), *names]
                continue
            with engines.open_checkpoint(folder.path(), self.options) as checkpoint:
                ours = rf"manifest\.json|{checkpoint.summary.id}-rank[0-9-]+\.(json|safetensors|pt|frames)"
            found += [folder.path(name) for name in names if not re.fullmatch(ours, name)]
        return found


class CachingMount(LocalDisk):
    """Even and odd ranks have a client each. Both cache, and stall for a moment now and then."""

    name, pace = "mount", 3
    hiccups = ("stall", "stall-writes", "stale")

    @contextlib.contextmanager
    def running(self, rng, *, cached_sizes=True):
        caches = {"names": rng.choice([0, 1, 60]), "misses": rng.choice([1, 5, 60])}
        caches["attributes"] = rng.choice([0, 1, 60]) * cached_sizes
        self.truth = str(self.home / "server" / "run")
        with contextlib.ExitStack() as stack:
            self._clients = [
                stack.enter_context(mounted(self.home / "server", self.home / f"client{number}", **caches))
                for number in range(2)
            ]
            stack.enter_context(_in_a_process(lambda: self._stutter(random.Random())))
            yield self

    def _stutter(self, rng):
        while True:
            time.sleep(rng.uniform(0.1, 1))
            rng.choice(self._clients).hiccup(rng.uniform(0, 0.05), "stutter")

    def directory(self, rank):
        return str(self._clients[rank % 2].path / "run")

    def hiccup(self, kind, seconds, rng):
        with contextlib.ExitStack() as stack:
            for client in rng.sample(self._clients, rng.randint(1, 2)):
                stack.enter_context(client.disturbed(kind))
            time.sleep(seconds)


class _SharedWeather(Weather):
    """Ranks set it for a front in another process."""

    def __init__(self, **fields):
        self._times = memoryview(mmap.mmap(-1, 16)).cast("d")
        super().__init__(**fields)

    busy_until = property(lambda self: self._times[0], lambda self, at: self._times.__setitem__(0, at))
    silent_until = property(lambda self: self._times[1], lambda self, at: self._times.__setitem__(1, at))


class FaultyS3(LocalDisk):
    """One request in fifty is refused, and the answer to another one is lost."""

    name, pace, changes = "s3", 6, 18
    hiccups = ("outage", "silence")

    @contextlib.contextmanager
    def running(self, rng, *, cached_sizes=True):
        self._weather, (reading, writing) = _SharedWeather(busy=0.02, lost=0.02), os.pipe()

        def serve():
            server = s3.Server()
            server.client.create_bucket(Bucket="soak")
            server.weather = self._weather
            os.write(writing, server.endpoint.encode())
            signal.pause()

        with _in_a_process(serve):
            os.close(writing)
            endpoint = os.read(reading, 100).decode()
            os.close(reading)
            assert endpoint, "the S3 front did not start"
            self.truth = "s3://soak/run"
            self.options = {"endpoint_url": endpoint, "key": s3.KEY, "secret": s3.SECRET}
            self.options["client_kwargs"] = {"verify": False}  # Plain HTTP needs no certificates loaded.
            yield self

    def watch(self, rank):
        from engines.storage.remote.s3_client import S3Client

        disk, call = Disk(self.home, rank), S3Client.call
        disk.mend()

        def watched(client, method, at, *arguments, **parameters):
            if method.startswith(("put", "delete")):
                disk._obey("create", at.url)
            return call(client, method, at, *arguments, **parameters)

        S3Client.call = watched
        return disk

    def hiccup(self, kind, seconds, rng):
        getattr(self._weather, kind)(seconds)
        time.sleep(seconds)


@contextlib.contextmanager
def _in_a_process(function):
    """Not on a thread, since ranks are forked from this process."""
    if (pid := os.fork()) == 0:
        try:
            function()
        finally:
            os._exit(1)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


STORAGES = {kind.name: kind for kind in (LocalDisk, CachingMount, FaultyS3)}
