"""The suites and flags of the command line."""

from __future__ import annotations

import argparse
import contextlib
import re
from collections.abc import Sequence
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from engines.bench.contenders.data_parallel import CONTENDERS
from engines.bench.harness import devices
from engines.bench.harness.suite import Suite
from engines.bench.suites import (
    comparison,
    compression,
    conversion,
    drift,
    first_save,
    goodput,
    incremental,
    object_store,
    overhead,
    pacing,
    replicas,
    simulation,
    tiers,
    training,
    zero_stages,
)
from engines.config import Size


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _words(text: str) -> list[str]:
    return [word for word in dict.fromkeys(word.strip().lower() for word in text.split(",")) if word]


def _names(text: str) -> list[str]:
    return [name for name in _words(text) if name != "none"]


def _size(text: str) -> int:
    try:
        size: int = TypeAdapter(Size).validate_python(text)
    except ValidationError:
        size = 0
    if size < 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size of 1MB or more, such as 200MB or 1.5GB")
    return size


def _rates(text: str) -> list[int]:
    return list(dict.fromkeys(0 if rate.strip() == "disk" else _size(rate) for rate in text.split(",")))


def _share(text: str) -> float:
    if not re.fullmatch(r"0?\.[0-9]*[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share between 0 and 1, such as 0.03")
    return float(text)


def _worlds(text: str) -> list[int]:
    return sorted(set(map(_positive, text.split(","))))


def _milliseconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of milliseconds below 10000")
    return float(text) / 1000


def _cache(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([^=]+)\.(\w+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form ENGINE.KEY")
    return found[1].lower(), found[2]


def _option(text: str) -> tuple[str, str, Any]:
    """The contender's name, which may be empty, the key, and the value as a config file would have it."""
    if not (found := re.fullmatch(r"(?:([^=]+)\.)?(\w+)=(.*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME.KEY=VALUE or KEY=VALUE")
    name, key, value = found.groups("")
    with contextlib.suppress(yaml.YAMLError):
        value = value if value.startswith(("{ram}", "{disk}")) else yaml.safe_load(value)
    return name.lower(), key, value


SUITES = {
    "compare": comparison.COMPARE,
    "train": training.TRAIN,
    "first": first_save.FIRST,
    "overhead": overhead.OVERHEAD,
    "compress": compression.COMPRESS,
    "tiny": comparison.TINY,
    "scaling": comparison.SCALING,
    "drift": drift.DRIFT,
    "incremental": incremental.INCREMENTAL,
    "throttle": tiers.THROTTLE,
    "pace": pacing.PACE,
    "replicas": replicas.REPLICAS,
    "goodput": goodput.GOODPUT,
    "simulate": simulation.SIMULATE,
    "zero": zero_stages.ZERO,
    "store": object_store.STORE,
    "convert": conversion.CONVERT,
}
"""By the flag that chooses each. `compare` runs when none is chosen."""
# The suites whose flag takes a value, which goes to the field of `Settings` with that name.
_SUITE_VALUES: dict[str, dict[str, Any]] = {
    "throttle": {"nargs": "?", "const": 100_000_000, "type": _size, "metavar": "RATE"},
    "store": {"nargs": "?", "const": "", "metavar": "URL"},
    "convert": {"metavar": "FOLDER"},
}


def parse(argv: Sequence[str] | None, prog: str, only: str | None) -> tuple[Suite, dict[str, Any]]:
    """The suite, and the flags that were given. With `only`, the command has that suite's flags alone."""
    parser = _parser(prog, only)
    given = vars(parser.parse_args(argv))
    name = only or next((name for name in SUITES if name in given), "compare")
    suite = SUITES[name]
    for key in given:
        if key != name and not suite.takes(key):
            flag = {"memory": "no-memory", "tuning": "no-tuning", "options": "option"}.get(key, key)
            users = [f"--{other}" for other in SUITES if other != "compare" and SUITES[other].takes(key)]
            parser.error(f"--{flag} has no effect on this benchmark. It goes with {', '.join(users)}.")
    if given.get("store") and "latency" in given:
        parser.error("--latency has no effect on a real server. Give --store no URL to simulate one.")
    if unknown := [peer for peer in given.get("peers", ()) if peer not in suite.peers]:
        parser.error(f"--peers: {unknown[0]} is not one of {', '.join(suite.peers)}, none.")
    options: dict[str, dict[str, Any]] = {}
    for contender, key, value in given.get("options", ()):
        if suite.takes("engines") and not contender:
            parser.error(f"--option {key}=... is not of the form NAME.KEY=VALUE.")
        options.setdefault(contender, {})[key] = value
    return suite, given | {"options": options, "cache": dict(given.get("cache", ()))}


def defaults(suite: Suite, device: str | None) -> dict[str, Any]:
    """What the suite runs with on that device, or on the best one, where no flag says otherwise."""
    device = (device or devices.default()) if suite.takes("device") else "cpu"
    devices.check(device, ranks=1)
    general = {"device": device, "peers": suite.peers, "memory": suite.takes("memory")}
    return {**general, **suite.defaults, **(suite.gpu_defaults() if device == "cuda" else {})}


def _parser(prog: str, only: str | None) -> argparse.ArgumentParser:
    description = f"Measure {SUITES[only or 'compare'].summary}. The contenders are interleaved."
    parser = argparse.ArgumentParser(prog, description=description, argument_default=argparse.SUPPRESS)
    if only is None:
        others = parser.add_argument_group("other benchmarks").add_mutually_exclusive_group()
        for name, suite in list(SUITES.items())[1:]:
            how: dict[str, Any] = _SUITE_VALUES.get(name, {"action": "store_true"})
            others.add_argument(f"--{name}", help=suite.summary, **how)

    def add(flag: str, text: str, **how: Any) -> None:
        if only is None or SUITES[only].takes(how.get("dest", flag)):
            parser.add_argument(f"--{flag}", help=text, **how)

    add(
        "size",
        "of the state (1.49GB; --scaling: 500MB; --compress: 300MB; --throttle and --store: 200MB)",
        type=_size,
    )
    add("dir", "a folder on the disk to measure (the current one); it is left as it was")
    add("device", "that holds the state (cuda where there is a GPU)", choices=("cpu", "cuda"))
    add("ranks", "processes that share the state (1; ZeRO stages: 2, if there are the GPUs)", type=_positive)
    add("rounds", "after the warm-up (7; 3 to 5 for the slower benchmarks)", type=_positive)
    add("engines", "or none (all that are installed)", type=_names, metavar="A,B")
    peers = (f"{name}: {', '.join(SUITES[name].peers)}" for name in ("compare", "train", "store"))
    add("peers", f"or none ({'; '.join(peers)})", type=_names, metavar="A,B")
    add(
        "option",
        "an option of an engine or a peer, where {ram} and {disk} stand for temporary folders; "
        f"for the ZeRO stages, with no NAME, one of {', '.join(zero_stages.OPTIONS)}",
        dest="options",
        action="append",
        type=_option,
        metavar="[NAME.]KEY=VALUE",
    )
    add("no-memory", "skip the pass that measures memory", dest="memory", action="store_false")
    add("no-tuning", "do not look for the peers' best options", dest="tuning", action="store_false")
    add("targets", "also print the project's own targets, and whether each is met", action="store_true")
    add("json", "to FILE, or in place of the tables", nargs="?", const="-", metavar="FILE")
    add("plot", "draw the results as .png, .svg or .pdf", metavar="FILE")
    add(
        "steps",
        "--train: in a round (3, or --every if that is more); --first: before the save (3)",
        type=_positive,
    )
    add(
        "every",
        "--train: save every N steps (1; on a GPU, 10); --goodput: DCP does (its best)",
        type=_positive,
        metavar="N",
    )
    add(
        "tokens",
        "in a rank's step (--train: 512; --first, ZeRO stages: 128; on a GPU, by its memory)",
        type=_positive,
    )
    add("stage", "--train and --first: of ZeRO (2)", type=int, choices=range(4))
    add(
        "snapshots",
        "of auto, lazy, eager (--train: all; for add-ons and --first: auto)",
        type=_names,
        metavar="A,B",
    )
    add(
        "cache",
        "--train: set this option to a tenth of the state's size, and check that it bounds the memory",
        action="append",
        type=_cache,
        metavar="ENGINE.KEY",
    )
    add("tensors", "--tiny and --scaling: how many (10000; --drift and --overhead: 1200)", type=_positive)
    add("rates", "--compress: of the storage, a second (100MB,500MB,disk)", type=_rates, metavar="A,B")
    add("states", "--compress: of adam, bf16 (both)", type=_names, metavar="A,B")
    add("compressions", "--compress: values of that key (none,zstd,auto)", type=_words, metavar="A,B")
    add("seconds", "of a contender's run (--pace: 90; --goodput: 36)", type=_positive)
    add("share", "the engines' max_overhead (--pace: 0.03; --goodput: 0.25)", type=_share)
    add("rate", "--replicas and --goodput: of the store, a second (100MB)", type=_size)
    add("nodes", "--goodput: processes that each play a node (2)", type=_positive)
    add("failures", "--goodput: node losses and kills, in turn (3)", type=_positive)
    add("worlds", "--simulate: the numbers of ranks (64,512,4096)", type=_worlds, metavar="A,B")
    add(
        "latency",
        "--simulate and --store: of each request to a simulated store (20)",
        type=_milliseconds,
        metavar="MS",
    )
    add("layers", "of the model (ZeRO stages: 6; --simulate: 80, which makes 70B parameters)", type=_positive)
    add("width", "ZeRO stages: of the model (768)", type=_positive)
    add("vocabulary", "ZeRO stages: of the model (8192)", type=_positive)
    contenders = ", ".join(CONTENDERS)
    add("contenders", f"ZeRO stages: of {contenders} (all that are installed)", type=_names, metavar="A,B")
    add("endpoint", "--store: the S3 server; credentials come from the environment", metavar="URL")
    add("only", "--convert: one of its two halves", choices=("memory", "speed"))
    return parser
