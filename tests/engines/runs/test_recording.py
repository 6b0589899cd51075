import math

import pytest
import torch

import engines
from engines.catalog import index, recorded
from engines.storage.local import LocalLocation
from tests.engines.cli.samples import files, fill, folder
from tests.engines.faults.states import make


def metrics(cli, directory):
    return {each["step"]: each["metrics"] for each in cli("ls", directory, "--json").json["checkpoints"]}


def test_keep_best_waits_for_scores_and_goes_by_them(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(index, "_FEW_LOCAL", 1)
    scores = {1: 0.5, 2: 0.1, 3: math.nan, 4: 0.3}
    with engines.Checkpointer(tmp_path, keep_last=1, keep_best={"metric": "val_loss", "pending": 3}) as ckpt:
        for step in range(1, 7):
            ckpt.save(step, make(step), metrics={"loss": 9}).wait()
            if step > 2:  # The evaluation is two saves behind.
                manifest = (folder(tmp_path, step - 2) / "manifest.json").read_bytes()
                assert engines.record(tmp_path, {"val_loss": torch.tensor(scores[step - 2])}, step - 2)
                assert (folder(tmp_path, step - 2) / "manifest.json").read_bytes() == manifest
        for step in range(7, 10):  # And then it stops.
            ckpt.save(step, make(step))
    assert metrics(cli, tmp_path) == {2: {"loss": 9, "val_loss": pytest.approx(0.1)}, 7: {}, 8: {}, 9: {}}
    assert cli("record", folder(tmp_path, 8), "val_loss=0.05", "a=b=2").status == 0
    assert "val_loss=0.05 a=b=2" in cli("inspect", folder(tmp_path, 8)).row("Recorded")
    assert [*metrics(cli, tmp_path)] == [2, 7, 8, 9] and cli("prune", tmp_path, "--keep-best", "val_loss").out
    assert [*metrics(cli, tmp_path)] == [8, 9]


def test_two_recorders_at_once_lose_nothing(tmp_path, cli, monkeypatch):
    fill(tmp_path, {1: 0, 2: 0})
    engines.record(tmp_path, {"a": 0}, 1)
    write = LocalLocation.write

    def overtaken(*args, **keywords):
        monkeypatch.undo()
        engines.record(tmp_path, {"b": 2}, 1)
        engines.record(tmp_path, {"c": 3}, 2)
        write(*args, **keywords)

    monkeypatch.setattr(LocalLocation, "write", overtaken)
    engines.record(tmp_path, {"a": 1}, 1)
    assert metrics(cli, tmp_path) == {1: {"loss": 0, "a": 1, "b": 2}, 2: {"loss": 0, "c": 3}}
    engines.record(tmp_path, {"loss": 4}, 2)
    assert metrics(cli, tmp_path)[2] == {"loss": 4, "c": 3} and len([*tmp_path.glob(".*-metrics-*")]) == 1


def test_a_score_never_goes_to_another_save_than_the_one_evaluated(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(recorded, "_MOST_REMOVED", 1)
    fill(tmp_path, {1: 0, 2: 0, 3: 0}, keep_last=1)
    with engines.Checkpointer(tmp_path) as evaluator:
        evaluator.load({"model": None}, 3)
        fill(tmp_path, {3: 1})
        with pytest.warns(engines.CheckpointWarning, match="saved again"):
            assert not evaluator.record(3, {"score": 3})
        assert metrics(cli, tmp_path) == {3: {"loss": 1}}
        with pytest.warns(engines.CheckpointWarning, match="was pruned"):
            assert not evaluator.record(1, {"score": 1})
        with pytest.raises(engines.CheckpointNotFound, match="no step 4"):
            evaluator.record(4, {"score": 1})
    saves = [event for event in engines.read_history(tmp_path).events if event.kind == "save"]
    assert [event.metrics.get("score") for event in saves] == [None, None, 3, None]


def test_mistakes_change_nothing_and_a_damaged_record_prunes_nothing(tmp_path, cli):
    before = files(fill(tmp_path, {1: 0, 2: 0}))
    for argv in (["--step", 1, "score"], ["--step", 1, "=1"], ["score=1"], ["--step", -1, "a=1"]):
        assert cli("record", tmp_path, *argv).status == 2
    with pytest.raises(engines.ConfigError, match="names to numbers"):
        engines.record(tmp_path, {"a": torch.ones(2)}, 1)
    assert files(tmp_path) == before
    engines.record(tmp_path, {"loss": -1}, 1)
    next(tmp_path.glob(".*-metrics-*")).write_text("{")
    fill(tmp_path, {3: 0}, keep_best="loss")
    assert [*metrics(cli, tmp_path)] == [1, 2, 3] and "recorded metrics" in cli("ls", tmp_path).err


@pytest.mark.slow
def test_requests_do_not_grow_with_the_pins_and_the_records(s3):
    def count(call, *arguments):
        with s3.recording() as seen:
            call(*arguments)
        # The history is written at moments of its own.
        return sum("lease" not in each.key and "history" not in each.key for each in seen)

    rules = {"keep_last": 1, "keep_best": {"metric": "score", "mode": "max", "pending": 1}}
    with engines.Checkpointer(s3.url, storage_options=s3.options, **rules) as ckpt:
        costs = [
            [count(ckpt.save, n, {"n": n}), count(ckpt.pin, n), count(ckpt.record, n, {"score": n})]
            for n in range(12)
        ]
        assert ckpt.steps() == [*range(12)]
    assert all(after <= before for before, after in zip(map(max, *costs[:8]), costs[-1], strict=True)), costs
