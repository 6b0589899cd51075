"""Data loaders that go on at the very next sample after a resume."""

from zero_core.data.loader import Loader
from zero_core.data.make import make_loader

__all__ = ["Loader", "make_loader"]
