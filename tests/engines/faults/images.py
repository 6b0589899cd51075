"""From a `Disk` journal, the states that a kill or a power cut could leave."""

import os
import shutil


def kills(journal):
    """The tree after each call, with the newest version whose `wait()` had returned on any rank."""
    promised, tree = 0, {}
    for op, subject, after in journal:
        if op == "note":
            promised = max(promised, subject)
        else:
            tree = after
        yield {path: file and file[1] for path, file in tree.items()}, promised


def power_cuts(journal, rng):
    """What may be left after each call. A file has the bytes of its last fsync, and each name is as at its
    folder's last fsync or as at any later moment: first all at the earliest, then each at random.
    """
    promised, synced, histories = 0, {}, {}
    for op, subject, tree in journal:
        if op == "note":
            promised = max(promised, subject)
        else:
            for path in histories.keys() | tree.keys():
                now = "absent" if path not in tree else tree[path][0] if tree[path] else "folder"
                history = histories.setdefault(path, ["absent"])
                if op == "fsync" and (os.path.dirname(path) or ".") == subject:
                    history[:] = [now]
                elif now != history[-1]:
                    history.append(now)
            if op == "fsync" and tree.get(subject):
                synced.update([tree[subject]])
        for choose in (lambda history: history[0], rng.choice):
            left = {}
            for path, history in sorted(histories.items()):
                if (kind := choose(history)) != "absent" and os.path.dirname(path) in ("", *left):
                    left[path] = None if kind == "folder" else synced.get(kind, b"")
            yield left, promised


def restored(images, home):
    """Put each image on the disk in turn, but for those that differ only in heartbeats and temporaries."""
    seen = set()
    for tree, promised in images:
        key = (promised, *((p, d) for p, d in sorted(tree.items()) if not _fleeting(p)))
        key += (frozenset(os.path.dirname(path) for path in tree if _fleeting(path)),)
        if key not in seen:
            seen.add(key)
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            for path, data in sorted(tree.items()):
                (home / path).mkdir() if data is None else (home / path).write_bytes(data)
            yield home / "run", promised


def _fleeting(path):
    return path.endswith(".tmp") or "lease" in path
