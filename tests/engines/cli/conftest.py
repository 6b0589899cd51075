import json
from dataclasses import dataclass

import pytest

from engines.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def row(self, first):
        (line,) = [line for line in self.out.splitlines() if line.split()[:1] == [first]]
        return line


@pytest.fixture
def cli(capsys):
    def run(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        return Result(status, *capsys.readouterr())

    return run
