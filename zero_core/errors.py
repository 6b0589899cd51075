"""The error and the warning that the package raises."""


class ZeroError(Exception):
    """The base of all errors in `zero_core`: a model, optimizer or call that ZeRO cannot get right."""


class ZeroWarning(UserWarning):
    """The call went on, but not quite as asked."""
