"""After an import, every live entry is loaded, excused as the source's gap, or an error."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import engines
from engines.convert import import_checkpoint
from engines.testing import run_ranks
from zero_core import ZeroPlugin


class App:
    def __init__(self, steps=0):
        self.net = nn.Sequential(nn.Linear(4, 4))
        self.opt = torch.optim.AdamW(self.net.parameters())
        self.sched = torch.optim.lr_scheduler.StepLR(self.opt, 2)
        for _ in range(steps):
            self.net(torch.ones(4)).sum().backward()
            self.opt.step(), self.sched.step(), self.opt.zero_grad()

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.net, self.opt), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.net, self.opt, model_state_dict=state["model"], optim_state_dict=state["optim"])

    def parts(self):
        return self.net.state_dict(), self.opt.state_dict(), self.sched.state_dict()


def imported(saved, folder):
    torch.save(saved, folder / "source.pt")
    with pytest.warns(engines.CheckpointWarning, match="lacks"):
        import_checkpoint(folder / "source.pt", folder / "run", step=3)


def resume(folder, state, **options):
    with engines.Checkpointer(folder / "run") as checkpointer:
        return checkpointer.resume(state, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["object", "dict", "ours"])
def test_one_object_around_everything_as_in_dcps_tutorial(layout, tmp_path):
    old, new = App(3), App()
    dcp.save({"app": old}, checkpoint_id=tmp_path / "dcp")
    import_checkpoint(tmp_path / "dcp", tmp_path / "run")
    layouts = {
        "object": {"app": new},
        "dict": {"app": {"model": new.net, "optim": new.opt}},
        "ours": {"model": new.net, "optimizer": new.opt},
    }
    assert resume(tmp_path, layouts[layout]) == 3
    torch.testing.assert_close(new.parts()[0], old.parts()[0], rtol=0, atol=0)
    torch.testing.assert_close(new.parts()[1]["state"], old.parts()[1]["state"], rtol=0, atol=0)


def test_a_state_may_keep_the_sources_own_keys(tmp_path):
    old, new = App(3), App()
    weights, optimizer, scheduler = old.parts()
    rng = torch.arange(3)
    imported(
        {"net": weights, "optimizer_states": [optimizer], "lr_scheduler": scheduler, "rng": rng}, tmp_path
    )
    state = {"net": new.net, "optimizer_states": [new.opt], "lr_scheduler": new.sched, "rng": rng * 0}
    with warnings.catch_warnings(action="error"):
        resume(tmp_path, state)
    torch.testing.assert_close(new.parts()[0], weights, rtol=0, atol=0)
    assert new.sched.last_epoch == 3 and len(new.opt.state) == 2 and state["rng"].tolist() == [0, 1, 2]
    with pytest.warns(engines.CheckpointWarning, match="has no rng"):
        resume(tmp_path, {"model": new.net, "rng": engines.RngState()})


@pytest.mark.parametrize("renamed", ["model", "optimizer", "scheduler"])
def test_an_entry_under_a_key_that_neither_side_has_is_an_error_that_lists_the_keys(renamed, tmp_path):
    new = App()
    imported(dict(zip(("net", "opt", "scheduler"), App(3).parts(), strict=True)), tmp_path)
    state = {"model": new.net, "optimizer": new.opt, "scheduler": new.sched}
    state["mine"] = state.pop(renamed)
    with pytest.raises(
        engines.StateMismatch, match=r"(?s)mine.*entries are: model, optimizer, scheduler, net, opt"
    ):
        resume(tmp_path, state)
    assert not new.opt.state


def test_what_the_source_lacked_is_a_warning(tmp_path):
    old, new = App(3), App()
    imported(old.net.state_dict(), tmp_path)
    state = {"model": new.net, "opt": new.opt, "sched": new.sched, "rng": engines.RngState(), "best": 1.0}
    with pytest.warns(engines.CheckpointWarning, match="has no teacher, opt, sched, rng, best.*are: model"):
        assert resume(tmp_path, state | {"teacher": App().net}) == 3
    assert torch.equal(new.net[0].weight, old.net[0].weight)


def test_weights_that_would_stay_random_are_an_error(tmp_path):
    imported({"model": App(3).net.state_dict(), "average": App().net.state_dict()}, tmp_path)
    longer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    for state, name in (
        ({"model": longer}, "model/1.weight"),
        ({"app": App()}, "app"),
        ({"model": App().net, "ema": App().net}, "ema"),
    ):
        with pytest.raises(engines.StateMismatch, match=f"Missing from the checkpoint: {name}"):
            resume(tmp_path, state)
    assert resume(tmp_path, {"model": longer}, strict=False) == 3
    with pytest.warns(engines.CheckpointWarning, match="has no ema"):
        resume(tmp_path, {"model": App().net, "ema": App().net}, optional=["ema"])


@pytest.mark.parametrize("strict", [True, False])
def test_a_model_that_matches_nothing_is_an_error_even_if_the_load_is_not_strict(strict, tmp_path):
    imported(App().net.state_dict(), tmp_path)
    with pytest.raises(
        engines.StateMismatch, match=r"None of its weights fits.*0\.weight.*model/body\.weight"
    ):
        resume(tmp_path, {"model": nn.ModuleDict({"body": nn.Linear(4, 4)})}, strict=strict)


def _under_zero(folder):
    with ZeroPlugin(stage=3, checkpoint={"directory": str(folder / "run")}) as zero:
        zero.configure(net := nn.Linear(4, 4), torch.optim.AdamW(net.parameters()))
        with pytest.raises(engines.StateMismatch, match="None of its weights fits"):
            zero.resume(strict=False)


def test_a_sharded_model_that_matches_nothing(tmp_path):
    imported(App().net.state_dict(), tmp_path)
    run_ranks(_under_zero, 2, tmp_path)
