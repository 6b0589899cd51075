from tests.engines.cli.conftest import cli

__all__ = ["cli"]
