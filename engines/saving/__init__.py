"""A save, from the caller's state to an engine and on to its outcome."""
