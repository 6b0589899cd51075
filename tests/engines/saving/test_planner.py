import torch

import engines
from engines.ranks.team import Team, team_of
from engines.saving.planner import Findings, Planner
from engines.state.capture import Capture
from engines.testing import run_ranks


def plan(planner, team, state):
    capture = Capture(state, rank=team.rank)
    changes = team.agree("a save", planner.look(capture), planner.judge, Findings)
    return changes, planner.plan(capture, changes, notes={}, omitted=[])


def test_a_plan_is_kept_until_the_state_changes_form():
    team = Team(1)
    planner = Planner(team, domain="0", incremental=False, defers=False)
    _, first = plan(planner, team, {"w": torch.ones(3), "step": 1})
    changes, second = plan(planner, team, {"w": torch.zeros(3), "step": 2})
    assert not changes.replan and second.layouts is first.layouts
    assert b'"step":2' in second.manifest_body()
    changes, third = plan(planner, team, {"w": torch.zeros(5), "step": 3})
    assert changes.replan and (first.tensor_bytes, third.tensor_bytes) == (12, 20)


def _entries_of_other_ranks():
    team, seen = team_of(30), []
    planner = Planner(team, domain=str(team.rank), incremental=False, defers=False)
    for value in (1, 1, 2):
        state = {"w": torch.ones(1000), "own": engines.Spread({f"rank{team.rank}": value * team.rank})}
        sent = planner.look(Capture(state)).values
        changes, planned = plan(planner, team, state)
        seen.append((changes.replan, bool(sent and sent.nodes)))
        assert team.rank or b'"rank1":%d' % value in planned.manifest_body()
    return seen, [entry.region[:2] for layout in planned.layouts for entry in layout.entries]


def test_ranks_share_the_writing_and_send_only_the_entries_that_changed():
    first, second = run_ranks(_entries_of_other_ranks, 2)
    assert first == ([(True, False), (False, False), (False, False)], [(0, 500)])
    assert second == ([(True, False), (False, False), (False, True)], [(500, 1000)])
