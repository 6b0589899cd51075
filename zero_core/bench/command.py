"""The command line of `python -m zero_core.bench`."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence

import torch

from engines.bench.arguments import add_output_flags, names, positive
from engines.bench.command import check_outputs, deliver, ending_on_sigterm, typed
from engines.bench.contenders.data_parallel import CONTENDERS
from engines.bench.harness import devices
from engines.bench.harness.job import launch
from engines.bench.harness.settings import BenchError
from engines.bench.suites.zero_stages import Settings, compare_steps
from engines.config import load_config
from engines.errors import CheckpointError

# Any other key changes the results or the memory formula, and so what is being compared.
_OPTIONS = ("reduce_bucket_size", "overlap_communication", "reshard_after_forward")


def main(argv: Sequence[str] | None = None) -> int:
    """0 if it ran, 1 if a stage or a contender that was named failed, 2 for bad input."""
    arguments = _parser().parse_args(argv)
    try:
        notes = check_outputs(arguments)
        settings = _settings(arguments)
        with ending_on_sigterm():
            report = launch(compare_steps, settings, ranks=settings.ranks, device=settings.device)
        report.ran_on(settings.device)
        if arguments.contenders is None and not _has_deepspeed():
            report.notes.append("DeepSpeed is not installed, and so is left out.")
        report.notes += notes
        deliver(report, arguments)
    except (CheckpointError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return int(any(row.error and (row.kind == "engine" or arguments.contenders) for row in report.rows))


def _settings(arguments: argparse.Namespace) -> Settings:
    installed = [name for name in CONTENDERS if not name.startswith("deepspeed") or _has_deepspeed()]
    chosen = installed if arguments.contenders is None else arguments.contenders
    if not chosen or not set(chosen) <= CONTENDERS.keys():
        raise BenchError(f"--contenders takes some of {', '.join(CONTENDERS)}.")
    if not set(chosen) <= set(installed):
        raise BenchError('DeepSpeed is not installed: pip install "zero-ckpt[deepspeed]".')
    device, ranks, tokens = arguments.device or devices.default(), 2, 128
    devices.check(device, 1)
    if device == "cuda":
        ranks, tokens = min(2, torch.cuda.device_count()), 1024 * max(1, devices.gpu_memory() // 10**10)
    elif arguments.ranks == 1:
        raise BenchError("--ranks must be 2 or more: one rank has nothing to shard.")
    options = {}
    for option in arguments.option:
        key, equals, value = option.partition("=")
        if not equals or key not in _OPTIONS:
            raise BenchError(f"--option takes KEY=VALUE, with one of {', '.join(_OPTIONS)}.")
        options[key] = typed(value)
    load_config(zero=options)
    sizes = (
        arguments.ranks or ranks,
        arguments.rounds,
        arguments.layers,
        arguments.width,
        arguments.vocabulary,
    )
    return Settings(chosen, device, arguments.tokens or tokens, *sizes, options, arguments.memory)


def _has_deepspeed() -> bool:
    return importlib.util.find_spec("deepspeed") is not None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m zero_core.bench",
        description="Time each ZeRO stage beside DDP, FSDP2 and DeepSpeed, interleaved.",
    )
    add = parser.add_argument
    add(
        "--contenders", type=names, metavar="A,B", help=f"of {', '.join(CONTENDERS)} (all that are installed)"
    )
    add("--ranks", type=positive, help="(2, or 1 where there is only one GPU)")
    add("--device", choices=("cpu", "cuda"), help="(cuda where there is a GPU)")
    add("--tokens", type=positive, help="in a rank's batch (128; on a GPU, by its memory)")
    add("--rounds", type=positive, default=7, help="of one step each, after the warm-up (7)")
    add("--layers", type=positive, default=6, help="(6)")
    add("--width", type=positive, default=768, help="(768)")
    add("--vocabulary", type=positive, default=8192, help="(8192)")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help=f"of {', '.join(_OPTIONS)}")
    add_output_flags(parser)
    return parser
