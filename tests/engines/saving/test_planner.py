import torch

import engines
from engines.ranks.team import Team, team_of
from engines.saving.planner import Changes, Planner
from engines.state.capture import Capture
from engines.testing import run_ranks


def plan(planner, team, state):
    capture = Capture(state, rank=team.rank)
    changes = team.agree("a save", planner.look(capture), Changes.on_any_rank, Changes)
    return changes, planner.plan(capture, changes, notes={}, omitted=[])


def test_a_plan_is_kept_until_the_state_changes_form():
    team = Team(1)
    planner = Planner(team, domain="0", incremental=False, defers=False)
    _, first = plan(planner, team, {"w": torch.ones(3), "step": 1})
    changes, second = plan(planner, team, {"w": torch.zeros(3), "step": 2})
    assert not any(changes) and second.layouts is first.layouts
    assert b'"step":2' in second.manifest_body()
    changes, third = plan(planner, team, {"w": torch.zeros(5), "step": 3})
    assert changes.form and (first.tensor_bytes, third.tensor_bytes) == (12, 20)


def _entries_of_other_ranks():
    team, seen = team_of(30), []
    planner = Planner(team, domain=str(team.rank), incremental=False, defers=False)
    for value in (1, 1, 2):
        state = {"w": torch.ones(1000), "own": engines.Spread({f"rank{team.rank}": value * team.rank})}
        changes, planned = plan(planner, team, state)
        seen.append(tuple(changes))
        assert team.rank or b'"rank1":%d' % value in planned.manifest_body()
    return seen, [entry.region[:2] for layout in planned.layouts for entry in layout.entries]


def test_ranks_share_the_writing_and_send_only_the_entries_that_changed():
    changes = [(True, True), (False, False), (False, True)]
    assert run_ranks(_entries_of_other_ranks, 2) == [(changes, [(0, 500)]), (changes, [(500, 1000)])]
