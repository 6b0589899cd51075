"""The `zero-ckpt` command."""

from engines.cli.program import main

__all__ = ["main"]
