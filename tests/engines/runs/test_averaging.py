import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

import engines
from engines.convert import ConversionError, average_writer, export_checkpoint
from engines.testing import run_ranks
from tests.engines.cli.samples import flip, folder
from zero_core import ZeroPlugin


def net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Linear(7, 7))
    model[2].weight = model[0].weight
    return model


def _train(directory, stage, stop):
    model = net()
    with ZeroPlugin(stage=stage, precision="bf16", checkpoint={"directory": directory}) as zero:
        model, optimizer = zero.configure(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        for step in range(zero.resume() + 1, stop + 1):
            optimizer.backward(model(torch.randn(4, 7)).float().square().mean())
            optimizer.step()
            optimizer.zero_grad()
            zero.save(step)
            zero.record(step, {"val_loss": abs(step - 1.4)})
        zero.pin(stop)


def _resumed(directory):
    model = net()
    with ZeroPlugin(stage=1, precision="fp32", checkpoint={"directory": directory}) as zero:
        model, _ = zero.configure(model, torch.optim.AdamW(model.parameters()))
        return zero.resume(), model.full_state_dict()


def mean_of(states):
    return {
        name: torch.stack([each[name].double() for each in states]).mean(0).to(newest.dtype)
        if newest.is_floating_point()
        else newest
        for name, newest in states[-1].items()
    }


@pytest.mark.slow
def test_master_weights_from_different_world_sizes(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(average_writer, "_ELEMENTS", 20)
    run, out = tmp_path / "run", tmp_path / "mean"
    run_ranks(_train, 2, run, 2, 2)
    run_ranks(_train, 1, run, 1, 3)
    weights = [engines.load(folder(run, step))["model"] for step in (1, 2, 3)]
    result = cli("average", run, out, "--last", 3, "--json").json
    assert result["from_newest"] == ["model/1.num_batches_tracked"] and "optimizer" in result["left_out"]
    found, expected = engines.load(result["path"]), mean_of(weights)
    assert found["model"]["0.weight"].dtype == torch.float32 and [*found] == ["model"]
    assert found["model"]["2.weight"] is found["model"]["0.weight"] and cli("verify", out).status == 0
    torch.testing.assert_close(dict(found["model"]), expected, rtol=0, atol=0)
    ((step, live),) = run_ranks(_resumed, 1, out)
    assert step == 3 and torch.equal(live["0.weight"], expected["0.weight"])
    export_checkpoint(out, tmp_path / "export", to="hf")
    exported = safetensors.torch.load_file(tmp_path / "export" / "model.safetensors")
    assert torch.equal(exported["0.bias"], expected["0.bias"])
    with pytest.raises(engines.StateMismatch, match=r"3\.weight"):
        engines.Checkpointer(out).load({"model": net().append(nn.Linear(1, 1))})
    best = engines.average_checkpoints(run, tmp_path / "best", best={"metric": "val_loss", "count": 2})
    torch.testing.assert_close(dict(engines.load(best.path)["model"]), mean_of(weights[:2]), rtol=0, atol=0)


def saved(tmp_path, *states):
    for index, state in enumerate(states):
        engines.save(state, tmp_path / f"in-{index}")
    return [tmp_path / f"in-{index}" for index in range(len(states))]


def test_half_precision_is_summed_in_a_higher_one(tmp_path):
    values = [60000, 60000, 8, -60000]
    states = [{"w": torch.tensor([x, -torch.inf]).half(), "none": torch.zeros(0)} for x in values]
    sources = saved(tmp_path, *states)
    with warnings.catch_warnings(action="error", category=engines.CheckpointWarning):
        mean = engines.load(engines.average_checkpoints(sources, tmp_path / "out").path)
    torch.testing.assert_close(mean, mean_of(states), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*looks diverged")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_diverged_checkpoint_is_not_among_the_best_and_spoils_no_average_in_silence(tmp_path, bad):
    with engines.Checkpointer(run := tmp_path / "run") as ckpt:
        for step, (weight, loss) in enumerate([(1.0, 0.5), (2.0, 0.4), (bad, 0)]):
            ckpt.save(step, {"model": {"w": torch.full((2,), weight)}}, metrics={"loss": loss})
    best = engines.average_checkpoints(run, tmp_path / "best", best={"metric": "loss", "count": 2})
    assert engines.load(best.path)["model"]["w"].tolist() == [1.5, 1.5]
    with pytest.warns(engines.CheckpointWarning, match="NaN or inf in 1 of its tensors, such as model/w"):
        engines.average_checkpoints(run, tmp_path / "last", last=2)


def test_a_swap_of_names_between_the_sources_is_warned_of(tmp_path):
    state = {"model": nn.ModuleDict({"q": nn.Linear(2, 2), "k": nn.Linear(2, 2)})}
    with engines.Checkpointer(run := tmp_path / "run") as ckpt:
        ckpt.save(1, state)
        ckpt.load(state, rename={"q": "k", "k": "q"})
        ckpt.save(2, state)
    with pytest.warns(engines.CheckpointWarning, match='after a rename by "k" -> "q"'):
        engines.average_checkpoints(run, tmp_path / "out", last=2)


def test_other_keys_and_frozen_weights(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    with engines.Checkpointer(tmp_path / "run", trainable_only=True) as ckpt:
        for step in (1, 2):
            model[1].bias.data.fill_(step)
            ckpt.save(step, {"net": model, "count": torch.tensor(1.0 * step), "other": 1})
    with pytest.raises(ConversionError, match="Say which entries"):
        engines.average_checkpoints(tmp_path / "run", tmp_path / "out", last=2)
    engines.average_checkpoints(tmp_path / "run", tmp_path / "out", steps=[2, 1], model="net", keep="count")
    engines.Checkpointer(tmp_path / "out").load(state := {"net": model, "count": torch.tensor(0.0)})
    assert model[1].bias.tolist() == [1.5, 1.5] and state["count"] == 2
    model[0].bias.data += 1
    with pytest.raises(engines.StateMismatch, match=r"0\.bias"):
        engines.Checkpointer(tmp_path / "out").load({"net": model})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": torch.ones(3)}, "has the shapes"),
        ({"more": torch.ones(3)}, "only one of them has model/more"),
        ({"w": torch.ones(2, dtype=torch.int32)}, "in one and"),
        ({"q": torch.zeros(2, dtype=torch.int8)}, "Quantized"),
        ({"w": engines.PerRank(torch.ones(2))}, "PerRank"),
    ],
)
def test_what_has_no_mean_is_refused(tmp_path, other, message):
    one = {"w": torch.ones(2), "q": torch.ones(2, dtype=torch.int8)}
    with pytest.raises(ConversionError, match=message):
        engines.average_checkpoints(saved(tmp_path, {"model": one}, {"model": one | other}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_mistakes_and_damage(tmp_path, cli):
    run, out = tmp_path / "run", tmp_path / "out"
    for directory, steps in ((run, (1, 2)), (tmp_path / "other", (9,))):
        with engines.Checkpointer(directory) as ckpt:
            for step in steps:
                ckpt.save(step, {"model": {"w": torch.ones(2)}})
    engines.save({"model": {"w": torch.ones(2)}}, tmp_path / "host/checkpoint-1")
    for argv, message in [
        ([tmp_path / "host", out, "--last", 2], "give their own folders"),
        ([run, out, "--best", "bleurt", "--best-count", 2], "--best-mode"),
        ([run, out], "--steps, --last or --best"),
        ([run, out, "--last", 3], "has 2"),
        ([run, out, "--steps", 1, 1], "each of them once"),
        ([run, out, "--best", "loss", "--best-count", 2], 'has 0 with the metric "loss"'),
        ([run, run, "--last", 2], "holds a checkpoint already"),
        ([run, tmp_path / "other", "--last", 2], "a directory of its own"),
    ]:
        result = cli("average", *argv)
        assert result.status == 2 and message in result.err
    damaged = flip(folder(run, 1))
    result = cli("average", run, out, "--last", 2)
    assert result.status == 1 and damaged.name in result.err and not [*out.glob("*")]
