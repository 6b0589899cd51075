"""The error that only conversions raise."""

from engines.errors import CheckpointError


class ConversionError(CheckpointError):
    """The input may be sound, but cannot be turned into what was asked for."""
