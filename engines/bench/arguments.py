"""The flags of `python -m engines.bench`, and which mode takes which."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from engines.config import Size

_PEERS = ("torch.save", "safetensors", "dcp", "dcp-process", "dcp-thread", "memcpy", "direct-io")
_ASYNC_PEERS = ("dcp-process", "dcp-thread", "dcp-overlap")
_SNAPSHOTS = ("auto", "lazy", "eager")
_GPT2_BYTES = 1_493_277_696
_DEFAULTS: dict[str, Any] = {
    "device": "cpu",
    "size": _GPT2_BYTES,
    "tensors": 10_000,
    "ranks": 1,
    "rounds": 7,
    "engines": None,
    "peers": None,
    "option": [],
    "memory": True,
    "steps": 3,
    "every": 1,
    "tokens": 512,
    "stage": 2,
    "snapshots": [],
    "cache": [],
    "worlds": [64, 512, 4096],
    "layers": 80,
}
_COMPETING = "device ranks engines peers option memory"


@dataclass(frozen=True)
class Mode:
    function: str
    flags: str
    """Those that it takes, beside --rounds and the ones for output."""
    engines: Sequence[str] | None = None
    """By default. `None` is all that are installed."""
    peers: Sequence[str] = ()
    allowed_peers: Sequence[str] = _PEERS
    disk_factor: int = 2
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def uses_engines(self) -> bool:
        return "engines" in self.flags.split()


MODES = {
    "compare": Mode("comparison:model_state", f"size {_COMPETING}", peers=_PEERS),
    "tiny": Mode("comparison:tiny", f"tensors {_COMPETING}", peers=_PEERS[:2], disk_factor=0),
    "scaling": Mode(
        "comparison:scaling",
        f"size tensors {_COMPETING}",
        ["fast"],
        disk_factor=11,
        defaults={"size": 500_000_000},
    ),
    "train": Mode(
        "training:lost_time",
        f"size steps every tokens stage snapshots cache {_COMPETING}",
        peers=_ASYNC_PEERS,
        allowed_peers=_ASYNC_PEERS,
        disk_factor=6,
    ),
    "incremental": Mode("incremental:lora_run", "device size ranks engines option", defaults={"rounds": 3}),
    "throttle": Mode(
        "tiers:slow_store",
        "device size engines option",
        disk_factor=7,
        defaults={"size": 200_000_000, "rounds": 3},
    ),
    "simulate": Mode(
        "simulation:large_jobs", "worlds layers memory", [], disk_factor=0, defaults={"rounds": 3}
    ),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    given = vars(parser.parse_args(argv))
    name = "throttle" if "throttle" in given else given.get("mode", "compare")
    mode = MODES[name]
    for key in given.keys() & _DEFAULTS.keys() - {"rounds", *mode.flags.split()}:
        flag = "--no-memory" if key == "memory" else f"--{key}"
        users = [f"--{other}" for other in MODES if other != "compare" and key in MODES[other].flags.split()]
        parser.error(f"{flag} has no effect on this benchmark. It goes with {', '.join(users)}.")
    if unknown := [peer for peer in given.get("peers", ()) if peer not in mode.allowed_peers]:
        parser.error(f"--peers: {unknown[0]} is not one of {', '.join(mode.allowed_peers)}, none.")
    if unknown := [kind for kind in given.get("snapshots", ()) if kind not in _SNAPSHOTS]:
        parser.error(f"--snapshots: {unknown[0]} is not one of {', '.join(_SNAPSHOTS)}.")
    values: dict[str, Any] = (
        _DEFAULTS
        | {"memory": "memory" in mode.flags}
        | mode.defaults
        | _device_defaults(name, given)
        | given
        | {"mode": name}
    )
    if "steps" not in given:
        values["steps"] = max(1, values["steps"] // values["every"]) * values["every"]
    if values["steps"] % values["every"]:
        parser.error(f"--steps must be a multiple of --every, which is {values['every']}.")
    if any(world % 64 for world in values["worlds"]) or values["layers"] % 8:
        parser.error("--worlds must be multiples of 64 and --layers of 8, to fit the 3D layout.")
    return argparse.Namespace(**values | {"cache": dict(values["cache"])})


def _device_defaults(name: str, given: dict[str, Any]) -> dict[str, Any]:
    from engines.bench.harness import devices, trainer

    if "device" not in MODES[name].flags or given.get("device") == "cpu" or devices.default() == "cpu":
        return {}
    training = trainer.sized_for_gpu() | {"every": 10, "rounds": 3} if name == "train" else {}
    return {"device": "cuda", **training}


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def names(text: str) -> list[str]:
    found = dict.fromkeys(name.strip().lower() for name in text.split(","))
    return [name for name in found if name not in ("", "none")]


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-memory", dest="memory", action="store_false", help="skip the pass that measures memory")
    add(
        "--json",
        nargs="?",
        const="-",
        default=None,
        metavar="FILE",
        help="to FILE, or in place of the tables",
    )
    add("--plot", default=None, metavar="FILE", help="draw the results as .png, .svg or .pdf")


def _size(text: str) -> int:
    try:
        size: int = TypeAdapter(Size).validate_python(text)
    except ValidationError:
        size = 0
    if size < 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size of 1MB or more, such as 200MB or 1.5GB")
    return size


def _matching(pattern: str, form: str) -> Callable[[str], tuple[str, ...]]:
    def convert(text: str) -> tuple[str, ...]:
        if not (found := re.fullmatch(pattern, text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form {form}")
        return found[1].lower(), *found.groups()[1:]

    return convert


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m engines.bench",
        description="Time every installed engine beside its peers and the machine's limits, interleaved.",
        argument_default=argparse.SUPPRESS,
    )
    modes = parser.add_argument_group("other benchmarks").add_mutually_exclusive_group()
    for name, text in {
        "train": "the time that a ZeRO training loop loses to saving",
        "tiny": "many tiny tensors",
        "scaling": "ten times the bytes, and ten times the tensors",
        "incremental": "the bytes that a LoRA run's later saves write",
        "simulate": "planning and commit for thousands of simulated ranks",
    }.items():
        modes.add_argument(f"--{name}", dest="mode", action="store_const", const=name, help=text)
    modes.add_argument(
        "--throttle",
        nargs="?",
        const=100_000_000,
        type=_size,
        metavar="RATE",
        help="engines with tiers against a store of RATE a second (100MB)",
    )
    add = parser.add_argument
    add("--size", type=_size, help="of the state (1.49GB; --scaling: 500MB; --throttle: 200MB)")
    add("--dir", default=".", help="a folder on the disk to measure (the current one); it is left as it was")
    add("--device", choices=("cpu", "cuda"), help="that holds the state (cuda where there is a GPU)")
    add("--ranks", type=positive, help="processes that share the state (1)")
    add("--rounds", type=positive, help="after the warm-up (7; --incremental, --throttle and --simulate: 3)")
    add("--engines", type=names, metavar="A,B", help="or none (all that are installed)")
    add(
        "--peers",
        type=names,
        metavar="A,B",
        help=f"of {', '.join(_PEERS)}; for --train, of {', '.join(_ASYNC_PEERS)}; or none",
    )
    add(
        "--option",
        action="append",
        type=_matching(r"([^=]+)\.(\w+)=(.*)", "NAME.KEY=VALUE"),
        metavar="NAME.KEY=VALUE",
        help="an option of an engine or a peer; {ram} and {disk} stand for temporary folders",
    )
    add_output_flags(parser)
    add = parser.add_argument_group(
        "--train", "On a GPU, --size and --tokens follow its memory, --every is 10 and --rounds 3."
    ).add_argument
    add("--steps", type=positive, help="in a round (3, or --every if that is more)")
    add("--every", type=positive, metavar="N", help="save every N steps (1)")
    add("--tokens", type=positive, help="in a rank's batch, which sets the length of a step (512)")
    add("--stage", type=int, choices=range(4), help="of ZeRO (2)")
    add("--snapshots", type=names, metavar="A,B", help="of auto, lazy, eager (all; for add-ons, auto)")
    add(
        "--cache",
        action="append",
        type=_matching(r"([^=]+)\.(\w+)", "ENGINE.KEY"),
        metavar="ENGINE.KEY",
        help="set this option to a tenth of the state's size, and check that it bounds the memory",
    )
    add = parser.add_argument_group("--tiny and --scaling").add_argument
    add("--tensors", type=positive, help="how many (10000)")
    add = parser.add_argument_group("--simulate").add_argument
    add(
        "--worlds",
        type=lambda text: sorted(set(map(positive, text.split(",")))),
        metavar="A,B",
        help="(64,512,4096)",
    )
    add("--layers", type=positive, help="of the model (80, which makes 70B parameters)")
    return parser
