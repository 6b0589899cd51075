import threading

import torch

import engines
from engines.catalog.entries import list_entries
from engines.catalog.liveness import Identity
from engines.commit.copying import copy_file
from engines.commit.spec import FolderGroup
from engines.commit.transaction import Transaction
from engines.ranks.team import Team
from engines.storage.resolve import resolve
from engines.testing import run_ranks
from engines.tiers.copy import TierCopy
from engines.tiers.inheritance import LeftInTier, _Inheritance
from engines.tiers.manager import TierManager

WHOLE = torch.arange(100_000.0)


def _save(tier):
    with engines.Checkpointer(tier) as ckpt:
        ckpt.save(1, {"w": WHOLE})


def test_a_share_that_starts_late_is_heard_from_while_another_copies(tmp_path, monkeypatch):
    run_ranks(_save, 2, tmp_path / "tier")
    groups = [FolderGroup(resolve(tmp_path / name), 0, 1, {}, True, None) for name in ("tier", "store")]
    (entry,) = list_entries(groups[0].directory)
    left = LeftInTier(_Inheritance(entry.id, copiers=[0, 0], identities=[Identity.own()]), 1, [entry])
    copy = TierManager().inherit(left, Team(30), groups, frozenset())
    copying, begun, heard = threading.Event(), threading.Event(), []
    copy_share, enter = TierCopy._copy_share, Transaction.__enter__

    def late_share(self, spec, *rest):
        if spec.rank:
            copying.wait(10)
        copy_share(self, spec, *rest)

    def slow_file(*args):
        copying.set()
        heard.append(begun.wait(5))
        copy_file(*args)

    def noted_enter(self):
        if copying.is_set():
            begun.set()
        return enter(self)

    monkeypatch.setattr(TierCopy, "_copy_share", late_share)
    monkeypatch.setattr("engines.tiers.copy.copy_file", slow_file)
    monkeypatch.setattr(Transaction, "__enter__", noted_enter)
    copy.start()
    copy.outcome.wait(60)
    assert heard == [True, True]
    assert torch.equal(engines.load(copy.path)["w"], WHOLE)
