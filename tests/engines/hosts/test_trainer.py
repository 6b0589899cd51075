import json
import os
import pickle
import shutil
import signal
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.integrations import MLflowCallback

import engines
from engines.convert import export_checkpoint
from engines.hosts.trainer import EngineTrainer, EngineTrainerMixin
from engines.runtime.waiting import polls
from engines.testing import Faults
from engines.testing.ranks import run_ranks
from tests.engines.cli.samples import flip

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
TOKENS = torch.randint(31, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


class At(transformers.TrainerCallback):
    """Runs an action at the start of a step, when that many are done, and notes each step."""

    def __init__(self, actions=None):
        self.actions, self.steps = actions or {}, []

    def on_step_begin(self, args, state, control, **_):
        self.steps.append(state.global_step)
        self.actions.get(state.global_step, lambda: None)()


def gpt(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 31, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def make(
    root, writer="pinned", *, model=None, callbacks=(), keys=None, metric=None, cls=EngineTrainer, **more
):
    """Dropout, shuffling, a schedule, and epochs of six steps. Without a writer, the plain Trainer."""
    settings = {"max_steps": 10, "save_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1, "use_cpu": True}
    parts = {
        "model": model or gpt(),
        "args": transformers.TrainingArguments(str(root), **settings | quiet | more),
        "train_dataset": DATA,
        "eval_dataset": DATA[:4],
        "compute_metrics": metric,
        "callbacks": list(callbacks),
    }
    return (
        cls(**parts, checkpoint={"writer": writer, **(keys or {})})
        if writer
        else transformers.Trainer(**parts)
    )


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume)
    losses = [logged["loss"] for logged in trainer.state.log_history if "loss" in logged]
    return trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], losses


def steps(root):
    return sorted(int(path.name.split("-")[1]) for path in root.glob("checkpoint-*"))


def assert_equal(a, b):
    assert_close(a, b, rtol=0, atol=0)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    return root, trained(make(root, None))


@pytest.mark.parametrize(("writer", "keys"), [("torch", {}), ("pinned", {"snapshot": "lazy"})])
def test_saving_changes_nothing_and_resuming_is_exact(tmp_path, plain, writer, keys):
    assert_equal(trained(make(tmp_path, writer, keys=keys, save_total_limit=3)), plain[1])
    assert steps(tmp_path) == [6, 8, 10]
    ours, theirs = (
        json.loads((r / "checkpoint-8/trainer_state.json").read_text()) for r in (tmp_path, plain[0])
    )
    assert ours == theirs
    for step in (6, 8):  # At the end of an epoch, and within one.
        resumed = make(tmp_path / "again", model=gpt(1), save_strategy="no")
        assert_equal(trained(resumed, tmp_path / f"checkpoint-{step}"), plain[1])


def killed_while_saving(root, writer):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    faults, distributed = Faults(root / "faults"), os.environ["WORLD_SIZE"] != "1"

    def die():  # A step after the save began, so it did not hold training up.
        faults.await_held()
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    faults.hold("checkpoint-4")
    if not distributed:
        del os.environ["LOCAL_RANK"]
    with faults.installed():
        make(root, writer, callbacks=[At({5: die})], save_total_limit=1).train()


@pytest.mark.parametrize(
    ("writer", "step"), [("decoupled", 4), pytest.param("pinned", 2, marks=pytest.mark.slow)]
)
def test_a_killed_job_resumes_exactly(tmp_path, plain, writer, step):
    try:
        assert run_ranks(killed_while_saving, 1, tmp_path, writer, killed=True) == [None]
        assert steps(tmp_path) == [2, 4]
    finally:
        threading.Timer(0.5, Faults(tmp_path / "faults").mend).start()
    watch = At()
    assert_equal(trained(make(tmp_path, model=gpt(1), callbacks=[watch], save_total_limit=1), True), plain[1])
    assert watch.steps[0] == step and steps(tmp_path) == [10]


@pytest.mark.parametrize("limit", [1, 2])
def test_the_best_is_kept_and_loaded_as_the_plain_trainer_does(tmp_path, limit):
    def run(root, writer):
        scores = iter([5.0, 1.0, 4.0, 2.0, 3.0])
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "greater_is_better": False}
        best |= {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": limit}
        trainer = make(root, writer, metric=lambda _: {"score": next(scores)}, **best)
        result = trained(trainer)
        assert trainer.state.best_model_checkpoint == str(root / "checkpoint-4")
        return result, steps(root)

    assert_equal(run(tmp_path / "ours", "pinned"), run(tmp_path / "theirs", None))


def test_a_damaged_checkpoint_is_skipped_unless_it_was_asked_for(tmp_path, plain):
    make(tmp_path, save_total_limit=3).train()
    flip(tmp_path / "checkpoint-10")
    (tmp_path / "checkpoint-8" / "manifest.json").write_text("{")
    with pytest.raises(engines.CorruptCheckpoint):
        make(tmp_path).train(tmp_path / "checkpoint-8")
    watch = At()
    with pytest.warns(engines.CheckpointWarning, match="Skipping") as caught:
        assert_equal(trained(make(tmp_path, model=gpt(1), callbacks=[watch]), True), plain[1])
    assert watch.steps[0] == 6 and len([w for w in caught if "Skipping" in str(w.message)]) == 2


def test_a_failed_save_is_raised_and_costs_no_checkpoint(tmp_path, faults):
    faults.fail("checkpoint-10")
    with pytest.raises(engines.SaveFailed, match="No space"):
        make(tmp_path, save_total_limit=1).train()
    assert steps(tmp_path) == [8]


def test_a_run_goes_on_from_the_trainers_own_files_and_exports(tmp_path, plain):
    shutil.copytree(plain[0] / "checkpoint-4", tmp_path / "checkpoint-4")

    class Mixed(EngineTrainerMixin, transformers.Trainer):
        pass

    assert_equal(trained(make(tmp_path, model=gpt(1), cls=Mixed, save_total_limit=2), True), plain[1])
    assert steps(tmp_path) == [8, 10]
    export_checkpoint(tmp_path / "checkpoint-10", tmp_path / "hf", to="hf")
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").state_dict(), plain[1][0])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_only_the_adapter_of_a_peft_model_is_saved(tmp_path):
    import peft

    def lora(seed):
        base = gpt()
        torch.manual_seed(seed)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"]))

    whole = trained(make(tmp_path, model=lora(0)))
    assert all("lora_" in key for key in engines.load(tmp_path / "checkpoint-4")["model"])
    assert_equal(trained(make(tmp_path, model=lora(1)), tmp_path / "checkpoint-4"), whole)


def test_save_only_model(tmp_path):
    make(tmp_path, max_steps=2, save_only_model=True).train()
    assert engines.load(tmp_path / "checkpoint-2").keys() == {"model", "trainer_state"}
    with pytest.warns(engines.CheckpointWarning, match="has no (optimizer|rng)"):
        make(tmp_path, max_steps=3).train(True)


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(engines.ConfigError, match="keep_last"):
        make(tmp_path, keys={"keep_last": 1})
    with pytest.raises(engines.ConfigError, match="save_on_each_node"):
        make(tmp_path, save_on_each_node=True)
    with pytest.raises(ValueError, match="No valid checkpoint"):
        make(tmp_path).train(True)
    with pytest.raises(engines.ConfigError, match="before its Trainer"):
        type("Backwards", (transformers.Trainer, EngineTrainerMixin), {})


def whole_step(folder):
    """As an upload would find the folder."""
    assert not [name for name in os.listdir(folder) if "pending" in name or "beat" in name]
    with engines.open_checkpoint(folder) as checkpoint:
        checkpoint.verify()
    return json.loads(Path(folder, "trainer_state.json").read_text())["global_step"]


def uploading_to_mlflow(uploads):
    """transformers' own callback, with a stand-in for the library."""

    def log_model(name, artifacts, python_model):
        uploads.append((name, whole_step(artifacts["model_path"])))

    callback, library = object.__new__(MLflowCallback), mock.Mock()
    library.pyfunc.log_model = log_model
    vars(callback).update(_initialized=True, _log_artifacts=True, _auto_end_run=False, _ml_flow=library)
    callback.on_log = callback.on_train_end = lambda *args, **kwargs: None
    return callback


def test_integrations_upload_whole_checkpoints_while_training_goes_on(tmp_path, faults):
    class Counter(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            saves.append((state.global_step, args.max_steps))

    def release():
        assert (uploads, saves) == ([], [(2, 6)])
        faults.mend()

    uploads, saves = [], []
    faults.hold("checkpoint-2")
    callbacks = [uploading_to_mlflow(uploads), Counter(), At({3: release})]
    make(tmp_path, max_steps=6, save_total_limit=1, callbacks=callbacks).train()
    assert uploads == [(f"checkpoint-{step}", step) for step in (2, 4, 6)]


def test_a_callback_that_looks_for_the_folder_finds_it_whole(tmp_path, faults):
    class Reader(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            threading.Timer(0.2, faults.mend).start()
            found.append(whole_step(os.path.join(args.output_dir, f"checkpoint-{state.global_step}")))
            assert type(pickle.loads(pickle.dumps(args))) is transformers.TrainingArguments
            control.should_training_stop = True

    found = []
    faults.hold()
    trainer = make(tmp_path, callbacks=[Reader()])
    trainer.train()
    assert found == [trainer.state.global_step] == [2]


def test_the_tokenizer_travels_to_the_export(tmp_path):
    from tokenizers import Tokenizer, models

    words = models.WordLevel({"<s>": 0, "a": 1, "b": 2}, unk_token="<s>")
    trainer = make(tmp_path, max_steps=2)
    trainer.processing_class = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    trainer.processing_class.chat_template = "{{ messages }}"
    trainer.train()
    export_checkpoint(tmp_path / "checkpoint-2", tmp_path / "hf", to="hf")
    exported = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "hf")
    assert exported.get_vocab()["b"] == 2 and exported.chat_template == "{{ messages }}"


def signalled_on_one_rank(root):
    def terminate():
        manager = next(c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")).jit_manager
        if os.environ["RANK"] == "1":
            manager.kill_wait = 0
            signal.raise_signal(signal.SIGTERM)
            next(waited for waited in polls() if manager.is_checkpoint_requested)

    trainer = make(root, callbacks=[At({2: terminate})], enable_jit_checkpoint=True, save_strategy="no")
    trainer.train()
    assert trainer.state.global_step == 3 and steps(root) == [3]


def resumed_on_two_ranks(root):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2")
    warnings.filterwarnings("error", ".*not the same on all ranks")
    watch, uploads = At(), []
    uninterrupted = trained(make(root / "plain", None, save_steps=4))
    callbacks = [watch, uploading_to_mlflow(uploads)]
    resumed = make(root, "decoupled", model=gpt(1), callbacks=callbacks, save_total_limit=2)
    assert_equal(trained(resumed, True), uninterrupted)
    assert [step for _, step in uploads] == ([6, 8, 10] if resumed.is_world_process_zero() else [])
    signalled_on_one_rank(root / "signalled")
    # On CPU ranks the Trainer loads its own optimizer file to "cpu:0", which torch 2.10 does not know.
    torch.serialization.register_package(
        1, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    for older in ("plain/checkpoint-4", "signalled/checkpoint-3"):
        again = make(root / "again", model=gpt(1), save_strategy="no")
        assert_equal(trained(again, root / older)[:2], uninterrupted[:2])
    return watch.steps[0], type(resumed.model_wrapped).__name__


def resumed_on_three_ranks(root):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="3")
    trainer, saved = make(root, model=gpt(1), max_steps=11), engines.load(root / "checkpoint-10")

    def compare():
        assert_equal(trainer.model.state_dict(), saved["model"])
        live = {name: trainer.optimizer.state[each] for name, each in trainer.model.named_parameters()}
        assert_equal(live, saved["optimizer"]["state"])

    trainer.add_callback(watch := At({10: compare}))
    trainer.train(True)
    return watch.steps


@pytest.mark.slow
def test_ddp_is_killed_and_resumes_on_two_ranks_and_on_three(tmp_path):
    try:
        assert run_ranks(killed_while_saving, 2, tmp_path, "decoupled", killed=True) == [None, None]
    finally:
        Faults(tmp_path / "faults").mend()
    assert run_ranks(resumed_on_two_ranks, 2, tmp_path) == [(4, "DistributedDataParallel")] * 2
    assert steps(tmp_path) == [8, 10] and len(list(tmp_path.glob("checkpoint-10/*.safetensors"))) == 2
    assert run_ranks(resumed_on_three_ranks, 3, tmp_path) == [[10]] * 3
