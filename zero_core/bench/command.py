"""The command line of `python -m zero_core.bench`."""

from __future__ import annotations

from collections.abc import Sequence

from engines.bench import command


def main(argv: Sequence[str] | None = None) -> int:
    return command.main(argv, prog="python -m zero_core.bench", only="zero")
