"""The ranks' record of which call saves, with every rank played by one thread in a seeded order."""

import random

import pytest
import torch.distributed as dist

import engines
from engines.ranks.agenda import Agenda, Wish


class Store:
    """Counts requests, and can let something happen just before the next."""

    def __init__(self):
        self.inner, self.requests, self.before = dist.HashStore(), 0, lambda: None

    def __getattr__(self, name):
        assert name in ("add", "compare_set")  # Neither waits.
        self.requests += 1
        before, self.before = self.before, lambda: None
        before()
        return getattr(self.inner, name)


def _job(ranks, timeout=60):
    store = Store()
    return store, [Agenda(store, "agenda", ranks=ranks, timeout=timeout) for _ in range(ranks)]


@pytest.mark.parametrize("seed", range(20))
def test_all_ranks_save_at_the_first_call_that_was_open_when_one_wished(seed):
    chance = random.Random(seed)
    _, agendas = _job(4)
    speeds = [chance.random() ** 2 + 0.02 for _ in agendas]
    for _ in range(10):
        calls, saving, voters, expected, decided = [0] * 4, set(), set(), None, 0
        while len(saving) < 4:
            (rank,) = chance.choices(range(4), speeds)
            if rank in saving:
                continue
            if chance.random() < 0.1:
                agendas[rank].vote()
                voters.add(rank)
            wish = Wish.SAVE if chance.random() < 0.01 else Wish.NONE
            if expected is None and (wish or len(voters) == 4):
                expected = decided + 1
            calls[rank] += 1
            ahead = chance.choice([0, 0, 5])
            saves = agendas[rank].reach(7 * calls[rank] % 5, wish, ahead=ahead)
            assert saves == (calls[rank] == expected)
            if saves:
                saving.add(rank)
            elif calls[rank] > decided:
                decided = calls[rank] + ahead
        for agenda in agendas:
            agenda.next_round()


def test_requests_and_keys():
    store, agendas = _job(100)
    for step in range(1, 41):
        assert not any(agenda.reach(step, Wish.NONE, ahead=9) for agenda in agendas)
    assert store.requests == 100 * 4
    for _ in range(3):
        for agenda in agendas:
            agenda.vote()
            agenda.post(Wish.SAVE)
    assert store.requests == 100 * 6 and store.inner.num_keys() == 2


def test_a_wish_is_put_off_only_if_it_may_be_and_an_old_one_is_dropped():
    store, (first, second) = _job(2)
    second.post(Wish.SAVE_IF_CONVENIENT)
    assert not first.reach(1, Wish.NONE, convenient=False) and not second.reach(1, Wish.NONE)
    store.before = lambda: second.post(Wish.SAVE)
    assert first.reach(2, Wish.NONE, convenient=False) and second.reach(2, Wish.NONE)
    first.next_round()
    assert not first.reach(3, Wish.NONE)
    second.post(Wish.SAVE)
    assert not first.reach(4, Wish.NONE)


def test_ranks_that_make_different_calls_are_told():
    _, (first, second) = _job(2)
    first.reach(1, Wish.NONE)
    with pytest.raises(engines.RankMismatch, match=r"step=2.*step=1"):
        second.reach(2, Wish.NONE)


@pytest.mark.parametrize("timeout", [60, -1])
def test_a_rank_that_is_behind_may_end_its_loop_after_the_store_has_gone(timeout, caplog):
    def gone():
        raise dist.DistNetworkError("closed")

    store, (_, behind) = _job(2, timeout)
    store.before = gone
    if timeout > 0:
        assert not behind.reach(1, Wish.SAVE) and not behind.reach(2, Wish.NONE)
    else:
        with pytest.raises(engines.RankMismatch, match="went away"):
            behind.reach(1, Wish.NONE)
    assert store.requests == 1 and "saves no more" in caplog.text
