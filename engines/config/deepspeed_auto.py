"""What a DeepSpeed config leaves as "auto": filling it in, or saying how to settle it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any

from engines.config.problems import located, shown
from engines.errors import ConfigError

KEYWORDS = {
    "precision": "bf16",
    "max_norm": 1.0,
    "stage": 2,
    "cpu_offload": True,
    "communication_dtype": "fp32",
    "master_weights": True,
    "hysteresis": 2,
    "tp_size": 1,
    "writer": "fast",
    "directory": "checkpoints",
}
"""Those that can settle a key, each with a usual value. `zero-ckpt config` has a flag for each."""
CHECKPOINT_KEYWORDS = ("writer", "directory")


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def lines_to_paste(needed: Mapping[str, Any], given: Mapping[str, Any], origin: str | None) -> list[str]:
    """The keywords that were `given` are repeated, so that each line works as it stands."""
    values = {key: given.get(key, needed.get(key)) for key in KEYWORDS}
    values = {key: value for key, value in values.items() if isinstance(value, str | int | float)}
    zero = [f"{key}={_python(value)}" for key, value in values.items() if key not in CHECKPOINT_KEYWORDS]
    saving = {key: value for key, value in values.items() if key in CHECKPOINT_KEYWORDS}
    arguments = [_python(origin) if origin else "config", *zero]
    arguments += [f"checkpoint={json.dumps(saving)}"] if saving else []
    lines = ["To settle that, use this with your own values:", f"    ZeroPlugin({', '.join(arguments)})"]
    if origin:
        flags = [word for key, value in values.items() for word in (flag_of(key), str(value))]
        lines.append(f"    {shlex.join(['zero-ckpt', 'config', origin, *flags])}")
    if {"precision", "max_norm"} & set(needed):
        lines.append('Or pass a Trainer\'s arguments as training_args=, which fill in "auto" as it would.')
    return lines


def _python(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def filled_in(document: Mapping[Any, Any], training_args: Any, origin: str | None) -> dict[Any, Any]:
    """As the Trainer does it, which also refuses a value that contradicts its arguments."""

    def argument(name: str, default: Any) -> Any:
        if isinstance(training_args, Mapping):
            return training_args.get(name, default)
        return getattr(training_args, name, default)

    if all(argument(name, None) is None for name in ("fp16", "bf16", "max_grad_norm")):
        raise ConfigError(
            "training_args has none of fp16, bf16 and max_grad_norm. Pass a TrainingArguments, or a dict or "
            "namespace with those names."
        )
    filled, clashes = dict(document), []

    def fill(block: dict[Any, Any], key: str, name: str, source: str, value: Any) -> None:
        if is_auto(block.get(key)):
            block[key] = value
        elif isinstance(block.get(key), int | float) and block[key] != value:
            clash = f"{name} is {shown(block[key])}, but training_args has {source}={value!r}."
            clashes.append(located(origin, f'{clash} Make them agree, or write "auto".'))

    for name in ("fp16", "bf16"):
        enabled = bool(argument(name, False) or argument(f"{name}_full_eval", False))
        if filled.get(name) is None and "bfloat16" not in filled:
            # The Trainer would run such a file in that precision too, by autocast.
            filled[name] = {"enabled": "auto"}
        if isinstance(filled.get(name), Mapping):
            filled[name] = dict(filled[name])
            fill(filled[name], "enabled", f"{name}.enabled", name, enabled)
    # Where the file is silent, the user still expects the clipping that the arguments ask for.
    filled.setdefault("gradient_clipping", "auto")
    fill(
        filled, "gradient_clipping", "gradient_clipping", "max_grad_norm", argument("max_grad_norm", 1.0) or 0
    )
    if isinstance(amp := filled.get("amp"), Mapping) and is_auto(amp.get("enabled")):
        filled["amp"] = {**amp, "enabled": False}  # It stood for Apex, which the Trainer has dropped.
    if clashes:
        raise ConfigError("\n".join(clashes))
    return filled
