"""Faults at the level of `os` calls, for this process and the writer processes that it starts.

Rules live in a file, so that a writer process follows them too, also after its trainer has died. This module
imports no torch, since writers load it.
"""

import collections
import contextlib
import errno
import fcntl
import itertools
import json
import os
import pickle
import re
import secrets
import signal
import threading
import time
from pathlib import Path

CHANGES = "create|pwrite|ftruncate|fsync|replace|link|unlink|mkdir|rmdir"
DATA = r"\.(safetensors|pt)$"
MANIFEST = r"manifest\.json$"

_PATH_ARGUMENT = dict.fromkeys(("open", "unlink", "mkdir", "rmdir", "listdir", "lstat"), 0)
_PATH_ARGUMENT |= {"replace": 1, "link": 1}
_BY_DESCRIPTOR = ("pwrite", "preadv", "ftruncate", "fsync")
_REAL = {name: getattr(os, name) for name in (*_PATH_ARGUMENT, *_BY_DESCRIPTOR)}


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {seconds} s")
        time.sleep(0.003)
    return value


class Disk:
    """Watches `home`/run. `op` and `name` are patterns for the call and for its path."""

    def __init__(self, home, rank=None):
        self.home, self.root = Path(home), Path(home, "run")
        self.rank = int(os.environ.get("RANK", 0)) if rank is None else rank
        self._file = self.home / f"rules-{self.rank}"
        self._counts = collections.defaultdict(itertools.count)

    def __enter__(self):
        from engines.builtin.decoupled import engine

        self._engine, self._start = engine, engine._START
        hook = f"import {__name__} as d; d.Disk({str(self.home)!r}, {self.rank}).install(); from engines"
        engine._START = self._start.replace("from engines", hook)
        self.install()
        return self

    def __exit__(self, *error):
        self.mend()
        self._engine._START = self._start
        vars(os).update(_REAL)

    def install(self):
        for name in _REAL:
            setattr(os, name, self._wrap(name))

    def fail(self, op, name="", code=errno.ENOSPC, **when):
        return self._add("fail", op, name, code, **when)

    def hold(self, op="pwrite", name=DATA, **when):
        """Block such calls until `mend`."""
        return self._add("hold", op, name, None, **when)

    def slow(self, seconds, op="pwrite", name=DATA, **when):
        return self._add("slow", op, name, seconds, **when)

    def kill(self, pids, op=CHANGES, name="", **when):
        """SIGKILL just before the first such call. Pid 0 is the process that makes it."""
        return self._add("kill", op, name, pids, times=1, **when)

    def record(self):
        """Note the whole tree after each change, in `journal`."""
        (self.home / "vault").mkdir(exist_ok=True)
        return self._add("record", CHANGES, "", None)

    def sync_all(self):
        """Put what was there before `record` in the journal, as durable."""
        for path in (self.home, self.root, *self.root.rglob("*")):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def note(self, value):
        with self._journal() as file:
            pickle.dump(("note", value, None), file)

    def journal(self):
        with open(self.home / "journal", "rb") as file, contextlib.suppress(EOFError):
            while True:
                yield pickle.load(file)

    def mend(self):
        self._file.unlink(missing_ok=True)

    def hit(self, rule):
        """The pid of a process that has met the rule, if one has."""
        file = self.home / f"hit-{rule}"
        return int(file.read_text() or 0) if file.exists() else 0

    def reached(self, rule):
        return until(lambda: self.hit(rule))

    def _add(self, action, op, name, value, skip=0, times=1 << 30):
        rule, new = secrets.token_hex(4), self._file.with_suffix(".new")
        new.write_text(json.dumps([*self._rules(), (rule, action, op, name, value, skip, times)]))
        new.replace(self._file)
        return rule

    def _rules(self):
        try:
            return json.loads(self._file.read_bytes())
        except FileNotFoundError:
            return []

    def _wrap(self, call):
        def wrapped(*args, **kwargs):
            if call in _BY_DESCRIPTOR:
                path = os.readlink(f"/proc/self/fd/{args[0]}")
            else:
                path = str(args[_PATH_ARGUMENT[call]]) if args else ""
            op = "create" if call == "open" and args[1] & os.O_CREAT else call
            watched = f"{path}/".startswith(f"{self.root}/") or (op, path) == ("fsync", str(self.home))
            if not (watched and self._obey(op, path)):
                return _REAL[call](*args, **kwargs)
            # One call at a time over all processes, so that each entry is a state that the disk was in.
            with self._journal() as file:
                result = _REAL[call](*args, **kwargs)
                pickle.dump((op, os.path.relpath(path, self.home), self._tree()), file)
                return result

        return wrapped

    def _obey(self, op, path):
        recording = False
        for rule, action, ops, name, value, skip, times in self._rules():
            if not (re.fullmatch(ops, op) and re.search(name, path)):
                continue
            if action == "record":
                recording = True
            elif threading.current_thread().name == "zero-ckpt-history":
                continue  # It works at moments of its own, and would take faults that are meant for a save.
            elif skip <= next(self._counts[rule]) < skip + times:
                if not self.hit(rule):
                    (self.home / f"hit-{rule}").write_text(str(os.getpid()))
                elif action == "kill":
                    continue
                self._act(rule, action, value, path)
        return recording

    def _act(self, rule, action, value, path):
        if action == "fail":
            raise OSError(value, os.strerror(value), path)
        if action == "slow":
            time.sleep(value)
        elif action == "hold":
            until(lambda: all(other[0] != rule for other in self._rules()), 120)
        else:
            for pid in sorted(value, key=lambda pid: pid in (0, os.getpid())):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid or os.getpid(), signal.SIGKILL)

    @contextlib.contextmanager
    def _journal(self):
        with open(self.home / "journal", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _tree(self):
        """By path: `None` for a folder, and a file's inode and bytes."""
        tree = {}
        for folder, _, files in os.walk(self.root):
            tree[os.path.relpath(folder, self.home)] = None
            for path in (Path(folder, name) for name in files):
                inode = path.stat().st_ino
                with contextlib.suppress(FileExistsError):  # A second name keeps the number from reuse.
                    _REAL["link"](path, self.home / "vault" / str(inode))
                tree[os.path.relpath(path, self.home)] = inode, path.read_bytes()
        return tree
