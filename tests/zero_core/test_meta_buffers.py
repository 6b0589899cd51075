"""Buffers that no checkpoint holds, in a model that was made on the meta device."""

import pytest
import torch
from torch import nn

from engines.testing.ranks import run_ranks
from tests.zero_core.reference import assert_equal, case, plugin
from zero_core import ZeroError

TABLES = [
    lambda: torch.arange(4),
    lambda: torch.zeros(4, dtype=torch.long),
    lambda: torch.ones(4, dtype=torch.bool),
    lambda: torch.arange(4).expand(2, 4),
    lambda: torch.linspace(1, 2, 4),
    lambda: torch.ones(4, dtype=torch.complex64),
]


class Model(nn.Module):
    """Has the method by which Hugging Face models initialise their parts."""

    def __init__(self, table, knows):
        super().__init__()
        self.head, self.table, self.knows = nn.Linear(4, 4), table, knows
        self.head.register_buffer("table", table(), persistent=False)

    def _init_weights(self, part):
        if self.knows == "in place":
            part.table.copy_(self.table())
        elif self.knows == "by assignment":
            part.table = self.table()
        elif self.knows == "in part":
            part.table[..., :2] = self.table()[..., :2]


def _buffers():
    for table in TABLES:
        for knows in ("in place", "by assignment", "in part", "not"):
            with case(table(), knows):
                with torch.device("meta"):
                    net = Model(table, knows)
                if knows in ("in part", "not"):
                    for _ in range(2):
                        with pytest.raises(ZeroError, match="buffer table of Linear is on the meta device"):
                            plugin(stage=3).configure(net)
                    net.head.table = table()
                plugin(stage=3).configure(net)
                assert_equal(net.head.table, table())


def test_they_get_their_values_or_are_refused():
    run_ranks(_buffers, 2)
