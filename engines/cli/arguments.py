"""The commands and their flags. Each names the function that runs it, which is imported only then."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from engines.cli.output import FAILED, plain

_PATTERN = "a part of a name, or a whole name with * and ?"
_CHECKPOINT = "a checkpoint's folder, or a directory for its newest"
_ONE = "a checkpoint's folder, or a directory together with --step"
_OUT = "the directory that gets the step, or for a checkpoint without a step its own folder"
_SETTINGS = (
    *("precision", "max-norm", "stage", "cpu-offload", "communication-dtype", "master-weights"),
    *("hysteresis", "tp-size", "writer", "directory"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # The shell may have put a stranger's file names among the arguments.
        self.exit(FAILED, f"{self.format_usage()}{self.prog}: error: {plain(message)}\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print("zero-ckpt", version("zero-ckpt"))
        parser.exit()


class _ExportFormats:
    """Listing the formats imports torch, so a name is only looked up here. The export judges it."""

    def __contains__(self, name: object) -> bool:
        from engines.entry_points import FORMATS_GROUP, registered

        return name in registered(FORMATS_GROUP)

    def __iter__(self) -> Iterator[str]:
        from engines.convert import EXPORT_FORMATS

        return iter(EXPORT_FORMATS)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="zero-ckpt",
        description="Look at, check, prune, copy and convert checkpoints, on disk or at a URL.",
        epilog="Exit status: 0 if all is well, 1 for damage, a difference or a failed check, 2 for an error.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, run: str, summary: str, *, storage: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
        )
        sub.set_defaults(run=run)
        sub.add_argument("--json", action="store_true", help="print one JSON document")
        if storage and name not in ("import", "doctor"):
            sub.add_argument("--follow-links", action="store_true", help="read files that are symbolic links")
        if storage:
            _storage(sub)
        return sub

    sub = command("ls", "listing:run", "list a directory's checkpoints, oldest save first")
    sub.add_argument("path", metavar="DIR")

    sub = command("inspect", "inspecting:run", "show who wrote a checkpoint, and what it holds")
    sub.add_argument("path", metavar="CKPT", help=_CHECKPOINT)
    sub.add_argument(
        "--tensors", nargs="?", const="*", metavar="PATTERN", help=f"list all tensors, or those of {_PATTERN}"
    )
    sub.add_argument(
        "--values",
        nargs="?",
        const="*",
        metavar="PATTERN",
        help="likewise for the values that are no tensors",
    )

    sub = command("verify", "verifying:run", "check every byte against its checksum")
    sub.add_argument("paths", nargs="+", metavar="CKPT_OR_DIR")

    sub = command("diff", "diffing:run", "show which tensors and values differ, and by how much")
    sub.add_argument("a", metavar="A", help=_CHECKPOINT)
    sub.add_argument("b", metavar="B", help="likewise")
    sub.add_argument("--match", metavar="PATTERN", help=f"compare only these: {_PATTERN}")

    _prune(command("prune", "pruning:run", "remove the checkpoints that no rule keeps"))
    _pin(command("pin", "annotating:run_pin", "keep a checkpoint from all pruning"), _CHECKPOINT)
    _pin(command("unpin", "annotating:run_unpin", "let a pinned checkpoint be pruned again"), _ONE)
    sub = command("record", "annotating:run_record", "attach metrics to a saved checkpoint")
    _pin(sub, _ONE)
    sub.add_argument("metrics", nargs="+", metavar="NAME=NUMBER", help="such as val_loss=0.3")
    _copy(command("copy", "copying:run", "copy a checkpoint to another folder or store"))
    _average(command("average", "converting:run_average", "write the mean of checkpoints' weights"))
    sub = command("history", "history:run", "show each save and resume, and the time that they cost")
    sub.add_argument("path", metavar="DIR")
    sub.add_argument("--plot", metavar="FILE", help="also draw it, as .png, .svg or .pdf")
    _import(command("import", "converting:run_import", "bring in another library's checkpoint"))
    _export(command("export", "converting:run_export", "write a checkpoint in another library's format"))
    _doctor(command("doctor", "doctor.command:run", "check whether this machine and this storage are fit"))
    command("engines", "settings:run_engines", "list the installed engines and their options", storage=False)

    _config(
        command("config", "settings:run_config", "validate a config and print it resolved", storage=False)
    )
    return parser.parse_args(argv)


def _config(sub: argparse.ArgumentParser) -> None:
    which = sub.add_mutually_exclusive_group(required=True)
    which.add_argument("file", nargs="?", metavar="FILE", help="YAML, JSON, TOML, or a DeepSpeed JSON")
    which.add_argument("--schema", action="store_true", help="print the JSON Schema, for editors")
    group = sub.add_argument_group('to replace a key, or to settle a DeepSpeed file\'s "auto"')
    for flag in _SETTINGS:
        group.add_argument(f"--{flag}", metavar="VALUE")


def _storage(sub: argparse.ArgumentParser) -> None:
    group = sub.add_argument_group("for URLs")
    group.add_argument(
        "-o",
        "--storage-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of the fsspec filesystem: text, true or false, or KEY:=JSON; may be repeated",
    )
    group.add_argument(
        "--storage-from", metavar="FILE", help="take checkpoint.storage_options from this config"
    )


def _prune(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("path", nargs="?", metavar="DIR", help="by default the config's directory")
    sub.add_argument("--config", metavar="FILE", help="take the rules from a config; a flag replaces its key")
    sub.add_argument("--keep-last", type=int, metavar="N", help="keep the N most recently saved")
    sub.add_argument("--keep-every", type=int, metavar="N", help="keep steps that are multiples of N")
    sub.add_argument("--keep-best", metavar="METRIC", help="keep the best by this metric")
    sub.add_argument("--best-mode", choices=["min", "max"], help="needed if the metric's name does not tell")
    sub.add_argument("--best-count", type=int, metavar="N", help="how many of the best (default 1)")
    sub.add_argument(
        "--best-pending", type=int, metavar="N", help="also keep the N newest that lack the metric"
    )
    sub.add_argument("-n", "--dry-run", action="store_true", help="say what would go, and change nothing")
    sub.add_argument(
        "--no-verify", action="store_true", help="do not first read the last and the best to check them"
    )


def _pin(sub: argparse.ArgumentParser, which: str) -> None:
    sub.add_argument("path", metavar="CKPT", help=which)
    sub.add_argument("--step", type=int, metavar="N", help="this step of the directory")


def _copy(sub: argparse.ArgumentParser) -> None:
    _pin(sub, _CHECKPOINT)
    sub.add_argument("out", metavar="OUT", help=_OUT)
    sub.add_argument("--compression", metavar="NAME", help="none, zstd or an add-on's (default: as it is)")
    group = sub.add_argument_group("for an OUT that needs other options than CKPT")
    group.add_argument("--out-storage-option", action="append", default=[], metavar="KEY=VALUE", help="as -o")
    group.add_argument("--out-storage-from", metavar="FILE", help="as --storage-from")


def _average(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "paths", nargs="+", metavar="CKPT", help="the checkpoints, or one directory to choose from"
    )
    sub.add_argument("out", metavar="OUT", help=_OUT)
    which = sub.add_mutually_exclusive_group()
    which.add_argument("--steps", type=int, nargs="+", metavar="N", help="these steps")
    which.add_argument("--last", type=int, metavar="N", help="the N most recently saved")
    which.add_argument("--best", metavar="METRIC", help="the best by this metric, with --best-count")
    sub.add_argument("--best-count", type=int, metavar="N", help="how many of the best")
    sub.add_argument("--best-mode", choices=["min", "max"], help="needed if the metric's name does not tell")
    for flag, text in (
        ("model", "a top-level key to average"),
        ("keep", "one to take from the newest as it is"),
    ):
        sub.add_argument(
            f"--{flag}", action="append", default=[], metavar="KEY", help=f"{text}; may be repeated"
        )


def _doctor(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "path", nargs="?", metavar="DIR", help="by default the config's directory, or the current folder"
    )
    sub.add_argument("--config", metavar="FILE", help="take the directory and the writer's options from this")
    sub.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU, if there is one)")
    sub.add_argument("--time-limit", default="55s", metavar="TIME", help="end within this (default 55s)")
    sub.add_argument(
        "--max-size", default="1GB", metavar="SIZE", help="the largest file to write (default 1GB)"
    )


def _import(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("source", metavar="SOURCE", help="a local file or folder; its format is detected")
    sub.add_argument("path", metavar="DIR", help="the directory that resume() will read")
    sub.add_argument("--step", type=int, metavar="N", help="the step to record (default: the source's)")
    sub.add_argument("--weights-only", action="store_true", help="import the model alone")
    for part in ("model", "optimizer"):
        sub.add_argument(f"--{part}", metavar="WHERE", help=f"the {part}'s file, folder or key, if ambiguous")
    sub.add_argument("--prefix", help="ColossalAI's file prefix, or Hugging Face's variant")
    sub.add_argument(
        "--ignore-class",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out pickled objects of this class; may be repeated",
    )


def _export(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "path",
        metavar="CKPT",
        help=f"{_CHECKPOINT}; also a Trainer's, or a DeepSpeed, DCP, HF or PEFT folder",
    )
    sub.add_argument("out", metavar="OUT", help="a folder, or for torch a file; it may be a URL")
    # Set afterwards, since argparse would go through the choices for every command.
    sub.add_argument("--to", required=True).choices = _ExportFormats()
    sub.add_argument(
        "--keys", choices=["live", "original"], help="for hf: original writes what save_pretrained would"
    )
    sub.add_argument(
        "--tokenizer",
        action="append",
        metavar="PATH",
        help="a tokenizer's or processor's folder, or a chat template's .jinja file; may be repeated",
    )
    sub.add_argument("--merge-lora", action="store_true", help="for hf: merge the adapters into the weights")
    sub.add_argument("--base", metavar="PATH", help="the base model's folder, if the merge cannot find it")
    sub.add_argument("--dtype", help="cast the model's floating-point tensors, such as to bf16")
    sub.add_argument("--max-shard-size", metavar="SIZE", help="such as 2GB")
    sub.add_argument("--prefix", help="ColossalAI's file prefix, or Hugging Face's variant")
    sub.add_argument("--config", metavar="PATH", help="a config.json or adapter_config.json, or its folder")
    sub.add_argument("--model", metavar="KEY", help="the model's key in the state, if there are several")
    sub.add_argument("--safetensors", action="store_true", default=None, help="for ColossalAI: not .bin")
    sub.add_argument("--unsharded", action="store_true", help="for ColossalAI: one file for each part")
