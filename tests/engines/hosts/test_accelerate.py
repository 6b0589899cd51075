import json
import os
import pickle
import signal
import warnings
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import engines
from engines.convert import import_checkpoint
from engines.hosts import accelerate_schedules
from engines.hosts.accelerate import EngineAccelerator
from engines.testing import Faults
from engines.testing.ranks import run_ranks
from tests.engines.cli.samples import flip

STEPS = 10
ROWS = torch.arange(24 * 7.0).view(24, 7).sin()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps the first settings that it was given."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def assert_equal(a, b):
    assert_close(a, b, rtol=0, atol=0)


class Progress:
    steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Job:
    """Shuffling, dropout, and a schedule multiplied as scripts do. Without a writer, plain accelerate."""

    def __init__(self, root, writer="pinned", *, seed=0, limit=None, keys=None, loaders=None, **options):
        torch.manual_seed(seed)
        options["project_config"] = ProjectConfiguration(str(root), None, True, limit)
        loaders = {"use_seedable_sampler": True, "data_seed": 5} if loaders is None else loaders
        options |= {"dataloader_config": DataLoaderConfiguration(**loaders), "cpu": options.get("cpu", True)}
        checkpoint = {"writer": writer, **(keys or {})}
        self.accelerator = (
            EngineAccelerator(checkpoint=checkpoint, **options) if writer else Accelerator(**options)
        )
        model = nn.Sequential(nn.Linear(7, 13), nn.Dropout(0.3), nn.Linear(13, 5))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, STEPS * self.accelerator.num_processes)
        loader = torch.utils.data.DataLoader(
            ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(seed)
        )
        self.model, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(
            model, optimizer, scheduler, loader
        )
        self.progress, self.rates = Progress(), {}
        self.accelerator.register_for_checkpointing(self.progress)

    def train(self, until=STEPS, *, save_every=None, at=None):
        while self.progress.steps < until:
            done = 0 if self.accelerator.use_stateful_dataloader else self.progress.steps % len(self.loader)
            for batch in self.accelerator.skip_first_batches(self.loader, done) if done else self.loader:
                if self.progress.steps == until:
                    continue
                (at or {}).get(self.progress.steps, lambda: None)()
                self.rates[self.progress.steps] = self.optimizer.param_groups[0]["lr"]
                self.accelerator.backward(self.model(batch).square().mean())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                self.progress.steps += 1
                if save_every and self.progress.steps % save_every == 0:
                    self.accelerator.save_state()
        if isinstance(self.accelerator, EngineAccelerator):
            self.accelerator.wait_for_checkpoints()
        return self

    def resume(self, *args, **kwargs):
        self.accelerator.load_state(*args, **kwargs)
        return self

    def outcome(self):
        return self.accelerator.unwrap_model(self.model).state_dict(), self.optimizer.state_dict()["state"]


def numbers(root):
    return sorted(int(name.split("_")[1]) for name in os.listdir(root / "checkpoints"))


@pytest.mark.parametrize(("writer", "keys"), [("fast", {}), ("pinned", {"snapshot": "lazy"})])
def test_saving_changes_nothing_and_resuming_is_exact(tmp_path, writer, keys):
    plain = Job(tmp_path / "plain", None).train().outcome()
    assert_equal(Job(tmp_path, writer, keys=keys, limit=4).train(save_every=2).outcome(), plain)
    assert numbers(tmp_path) == [1, 2, 3, 4]
    for number in (1, 2, 3):  # Within the first pass, at its last batch, and within the second.
        resumed = Job(tmp_path, seed=1).resume(tmp_path / f"checkpoints/checkpoint_{number}")
        assert resumed.progress.steps == 2 * number + 2
        assert_equal(resumed.train().outcome(), plain)


def test_a_shuffling_generator_comes_back_between_passes(tmp_path):
    whole = Job(tmp_path, loaders={}).train(save_every=6).outcome()
    assert_equal(Job(tmp_path, seed=1, loaders={}).resume().train().outcome(), whole)


def test_a_stateful_loader_goes_on_where_it_was(tmp_path):
    loaders = {"use_stateful_dataloader": True, "use_seedable_sampler": True, "data_seed": 5}
    whole = Job(tmp_path, loaders=loaders).train(save_every=8).outcome()
    resumed = Job(tmp_path, seed=1, loaders=loaders).resume()
    resumed.accelerator.save_state()  # Before it has given a batch.
    assert_equal(Job(tmp_path, seed=1, loaders=loaders).resume().train().outcome(), whole)
    with pytest.warns(engines.CheckpointWarning, match="starts its pass again"):
        Job(tmp_path).resume()


def test_the_limit_removes_only_after_the_commit_and_a_failure_costs_nothing(tmp_path, faults):
    job = Job(tmp_path, limit=1).train(2, save_every=2)
    faults.hold()
    assert job.accelerator.save_state() == tmp_path / "checkpoints/checkpoint_1"
    faults.await_held()
    assert numbers(tmp_path) == [0, 1]
    faults.mend()
    job.accelerator.wait_for_checkpoints()
    assert numbers(tmp_path) == [1]
    faults.fail()
    job.accelerator.save_state()
    with pytest.raises(engines.SaveFailed, match="No space"):
        job.accelerator.end_training()
    assert Job(tmp_path).resume().progress.steps == 2


def test_damaged_and_unfinished_folders_are_passed_over_unless_asked_for(tmp_path):
    whole = Job(tmp_path).train(save_every=4).outcome()
    flip(tmp_path / "checkpoints/checkpoint_1")
    unfinished = tmp_path / "checkpoints/checkpoint_2"
    unfinished.mkdir()
    (unfinished / "000001-0123abcd.pending").touch()  # As a kill leaves it.
    with pytest.raises(engines.CorruptCheckpoint):
        Job(tmp_path).resume(tmp_path / "checkpoints/checkpoint_1")
    with pytest.warns(engines.CheckpointWarning, match="Skipping"):
        job = Job(tmp_path, seed=1, limit=2).resume()
    assert job.progress.steps == 4 and job.accelerator.save_iteration == 2
    with pytest.raises(ValueError, match="killed during its save"):
        job.resume(unfinished)
    assert not unfinished.exists()
    assert_equal(job.train(save_every=10).outcome(), whole)
    assert numbers(tmp_path) == [0, 1, 2]  # The damaged one does not count.


def test_a_folder_of_accelerates_without_its_random_states(tmp_path):
    plain, saved, live = Accelerator(cpu=True), nn.Linear(2, 2), nn.Linear(2, 2)
    plain.prepare(saved, torch.optim.Adam(saved.parameters()))
    plain.register_for_checkpointing(Progress())
    os.remove(plain.save_state(tmp_path / "state") / "random_states_0.pkl")
    with pytest.warns(engines.CheckpointWarning, match="lacks"):
        imported = import_checkpoint(tmp_path / "state", tmp_path / "imported")
    assert engines.load(imported.path)["custom"] == {"steps": 0}
    for name in ("optimizer.bin", "custom_checkpoint_0.pkl"):
        os.remove(tmp_path / "state" / name)
    accelerator = EngineAccelerator(cpu=True)
    accelerator.prepare(live)
    with pytest.warns(engines.CheckpointWarning, match="no random states"):
        accelerator.load_state(tmp_path / "state")
    assert_equal(live.state_dict(), saved.state_dict())


def test_a_run_goes_on_from_accelerates_own_folders(tmp_path):
    whole = Job(tmp_path, None).train(6, save_every=2).outcome()
    os.remove(tmp_path / "checkpoints/checkpoint_2/random_states_0.pkl")  # It was killed during that save.
    job = Job(tmp_path, seed=1, limit=2).resume()
    assert job.progress.steps == 4
    assert_equal(job.train(6, save_every=2).outcome(), whole)
    assert numbers(tmp_path) == [1, 2]
    assert not list((tmp_path / "checkpoints/checkpoint_2").glob("*.bin"))
    assert_equal(engines.load(tmp_path / "checkpoints/checkpoint_2")["model"], whole[0])


def test_several_of_everything_and_the_scaler(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        accelerator = EngineAccelerator(cpu=True, gradient_accumulation_steps=3)
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**seed)
        models = [nn.Linear(2, 2) for _ in range(3)]
        optimizers = [torch.optim.Adam(model.parameters(), lr=seed) for model in models[:2]]
        accelerator.prepare(*models[:2], *optimizers)
        accelerator.register_for_checkpointing(models[2])
        accelerator.step = seed
        return accelerator, lambda: [each.state_dict() for each in (*models, *optimizers, accelerator.scaler)]

    (saver, saved), (loader, loaded) = make(1), make(2)
    saver.save_state(tmp_path)
    assert pickle.loads(pickle.dumps(saver)).step == 1
    loader.load_state(tmp_path)
    assert_equal(loaded()[:3], saved()[:3])
    assert loaded()[3:] == saved()[3:] and loader.step == 1
    loader.register_for_checkpointing(Progress())
    with pytest.raises(RuntimeError, match="1 registered objects, and 2"):
        loader.load_state(tmp_path)


def test_hooks_may_take_a_model_over_or_edit_its_weights(tmp_path):
    def save(models, weights, folder):
        Path(folder, "first.json").write_text(json.dumps(weights.pop(0)["bias"].tolist()))
        del weights[1]["weight"]

    def load(models, folder):
        models.pop(0).bias.data = torch.tensor(json.loads(Path(folder, "first.json").read_text()))

    def make():
        accelerator = EngineAccelerator(cpu=True, checkpoint={"writer": "pinned"})
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        return accelerator, accelerator.prepare(*(nn.Linear(2, 2) for _ in range(3)))

    (saver, saved), (loader, loaded) = make(), make()
    saver.save_state(tmp_path)
    saver.wait_for_checkpoints()
    with pytest.raises(engines.StateMismatch, match="model_1/weight"):
        loader.load_state(tmp_path)
    loader.load_state(tmp_path, strict=False)
    assert_equal([model.bias for model in loaded], [model.bias for model in saved])
    assert [torch.equal(a.weight, b.weight) for a, b in zip(loaded, saved, strict=True)] == [
        False,
        True,
        False,
    ]


def test_what_cannot_work_is_refused(tmp_path):
    for keys in ({"keep_last": 1}, {"storage_options": {"anon": True}}):
        with pytest.raises(engines.ConfigError, match=next(iter(keys))):
            Job(tmp_path, keys=keys)
    with pytest.raises(engines.ConfigError, match="save_on_each_node"):
        EngineAccelerator(cpu=True, project_config=ProjectConfiguration(save_on_each_node=True))
    with pytest.raises(ValueError, match="no checkpoint"):
        Job(tmp_path).resume()
    job = Job(tmp_path).train(1, save_every=1)
    with pytest.raises(ValueError, match="already exists"):
        Job(tmp_path).accelerator.save_state()
    with pytest.raises(engines.ConfigError, match="client_state"):
        job.accelerator.save_state(client_state={})
    with pytest.raises(engines.ConfigError, match="assign"):
        job.resume(assign=True)
    with pytest.raises(TypeError, match="map location"):
        job.resume(map_location="cuda:7")


def _stable_then_decaying(optimizer, n):
    return lr_scheduler.LambdaLR(optimizer, lambda tick: min(tick / (2 * n), 1, (20 * n - tick) / (8 * n)))


SCHEDULES = {
    "stable": _stable_then_decaying,
    "cosine": lambda optimizer, n: lr_scheduler.CosineAnnealingLR(optimizer, 20 * n),
    "steps": lambda optimizer, n: lr_scheduler.MultiStepLR(optimizer, [12 * n, 15 * n]),
    "cycle": lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20 * n + 1),
    "sequence": lambda optimizer, n: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, total_iters=2 * n),
            lr_scheduler.CosineAnnealingLR(optimizer, 18 * n),
        ],
        [2 * n],
    ),
}


@pytest.mark.filterwarnings("ignore:Detected call of", "error::engines.CheckpointWarning")
@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 1)])
@pytest.mark.parametrize("lengths", ["multiplied", "fixed"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_keeps_its_place_at_another_number_of_processes(name, lengths, before, after):
    def make(processes):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
        return SCHEDULES[name](optimizer, processes if lengths == "multiplied" else 4)

    def rates(scheduler, ticks):
        return [(scheduler.step(), scheduler.get_last_lr()[0])[1] for _ in range(ticks)]

    old, new, uninterrupted = make(before), make(after), make(after)
    rates(old, 7 * before)
    samples = accelerate_schedules.samples(old)
    with accelerate_schedules.following(new, "it", saved_ticks=before, ticks=after, saved_samples=samples):
        new.optimizer.load_state_dict(old.optimizer.state_dict())
        new.load_state_dict(old.state_dict())
    rates(uninterrupted, 7 * (after if lengths == "multiplied" else before))
    assert rates(new, 12 * after) == rates(uninterrupted, 12 * after)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("name", "length", "said"), [("stable", 3, "does not tell"), ("cosine", 30, "neither")]
)
def test_a_schedule_whose_place_is_in_doubt_is_warned_of(name, length, said):
    old, new = (SCHEDULES[name](torch.optim.SGD([nn.Parameter(torch.ones(1))]), n) for n in (2, length))
    for _ in range(14):
        old.step()
    with (
        pytest.warns(engines.CheckpointWarning, match=said),
        accelerate_schedules.following(new, "it", saved_ticks=2, ticks=3, saved_samples=None),
    ):
        new.optimizer.load_state_dict(old.optimizer.state_dict())
        new.load_state_dict(old.state_dict())


def _as_launched():
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    warnings.simplefilter("error", engines.CheckpointWarning)


def killed_while_saving(root):
    _as_launched()
    faults = Faults(root / "faults")

    def die():  # A step after the save began, so it did not hold training up.
        faults.await_held()
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    Job(root / "old", None).train(2, save_every=2)
    faults.hold("checkpoint_2")
    with faults.installed():
        Job(root, limit=1).train(save_every=2, at={7: die})


def resumed_on_two_ranks(root):
    _as_launched()
    plain = Job(root / "plain", None).train()
    for folder, step in ((root, 4), (root / "old", 2)):
        job = Job(folder, "decoupled", seed=1).resume()
        assert job.progress.steps == step
        assert_equal(job.train().outcome(), plain.outcome())
    return plain.rates


def resumed_on_three_ranks(root):
    _as_launched()
    job, saved = Job(root, seed=1).resume(), engines.load(root / "checkpoints/checkpoint_1")
    assert_equal(job.outcome()[0], saved["model"])
    assert_equal(list(job.outcome()[1].values()), list(saved["optimizer"]["state"].values()))
    return job.train(save_every=STEPS).rates, Job(root / "old", seed=1).resume().train().rates


@pytest.mark.slow
def test_killed_on_two_ranks_it_resumes_on_two_and_on_three(tmp_path):
    assert run_ranks(killed_while_saving, 2, tmp_path, killed=True) == [None, None]
    Faults(tmp_path / "faults").mend()
    assert numbers(tmp_path) == [1, 2]
    rates = run_ranks(resumed_on_two_ranks, 2, tmp_path)[0]
    for ours, from_old in run_ranks(resumed_on_three_ranks, 3, tmp_path):
        assert ours == pytest.approx({step: rates[step] for step in range(4, STEPS)})
        assert from_old == pytest.approx({step: rates[step] for step in range(2, STEPS)})
    assert engines.load(tmp_path / "checkpoints/checkpoint_2")["custom"] == {"steps": STEPS}
