from types import NoneType
from typing import NamedTuple

import pytest

from engines import CheckpointError, CorruptCheckpoint, StateMismatch, StorageError
from engines.format.regions import Box, Region
from engines.ranks.team import Team, distinct, team_of
from engines.testing import run_ranks


class Report(NamedTuple):
    regions: dict[int, Region]
    path: str


def _types_survive(team):
    def decide(reports):
        assert all(type(report.regions[7].box) is Box for report in reports)
        return reports[-1]

    own = Report({7: Region(0, team.rank, Box((0,), (9,)))}, "caf\udce9")
    assert team.agree("types", own, decide, Report) == own._replace(
        regions={7: Region(0, 2, Box((0,), (9,)))}
    )
    with team.exchange("dealing") as exchange:
        assert (
            exchange.deal(team.rank, lambda ranks: [[rank] * 2 for rank in ranks], list[int])
            == [team.rank] * 2
        )


def _long_reports_travel_once(team):
    store, text = team.transport.store, "x" * (9 << 20)
    team.gather("before", None)

    def decide(reports):
        assert distinct(reports) == ([text, "other"], [0, 0, 1]) or distinct(reports) == (
            ["other", text],
            [0, 1, 1],
        )
        return store.num_keys()

    idle = team.on_rank_zero("count", store.num_keys, int)
    # Three parts and their count, however many ranks send the text.
    assert team.agree("long", text if team.rank else "other", decide, int) - idle <= 4 + 1
    for _ in range(2):
        team.gather("after", None)
    assert team.on_rank_zero("count", store.num_keys, int) == idle


def _errors_reach_all(team):
    kind = ValueError if team.rank == 1 else CheckpointError
    with (
        pytest.raises(kind, match="odd" if team.rank == 1 else "On rank 1: ValueError: odd"),
        team.exchange("a"),
    ):
        if team.rank == 1:
            raise ValueError("odd")

    def refuse(_):
        raise StateMismatch("no", missing=["w"])

    with pytest.raises(StateMismatch, match=r"^no$") as refused:
        team.agree("b", None, refuse, NoneType)
    assert refused.value.missing == ["w"]

    # Damage leads to a fall-back, so any other error goes first.
    with pytest.raises(StorageError), team.exchange("c"):
        raise StorageError("away") if team.rank == 2 else CorruptCheckpoint("flipped")


def _an_error_meets_an_inner_exchange(team):
    for failing in range(3):
        with pytest.raises(StorageError, match="away"), team.exchange("outer"):
            for inner in range(3):
                if (team.rank, inner) == (1, failing):
                    raise StorageError("away")
                team.gather("outer", inner)
    assert team.agree("in step again", team.rank, sum, int) == 3


def _all_checks():
    team = team_of(30)
    for check in (
        _types_survive,
        _long_reports_travel_once,
        _errors_reach_all,
        _an_error_meets_an_inner_exchange,
    ):
        check(team)


def test_ranks_agree_by_typed_messages_and_share_their_errors():
    run_ranks(_all_checks, 3)


def test_a_rank_alone_decides_by_itself_and_raises_its_own_error():
    team, report = Team(1), Report({}, "")
    assert team.gather("alone", report)[0] is report
    with pytest.raises(ValueError, match="own"), team.exchange("alone"):
        raise ValueError("own")
