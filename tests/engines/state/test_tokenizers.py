import pytest
import tokenizers
import torch
import transformers

import engines
from engines.cli import main
from engines.convert import ConversionError, export_checkpoint
from engines.testing.ranks import run_ranks
from tests.engines.convert.peers import adamw, gpt2, imported
from zero_core import ZeroPlugin

TEMPLATE = "{% for m in messages %}{{ m.content }} b{% endfor %}"
CHAT = [{"role": "user", "content": "a"}]


def small_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?")


def shipped(checkpoint, out, **options):
    export_checkpoint(checkpoint, out, to="hf", **options)
    return transformers.PreTrainedTokenizerFast.from_pretrained(out)


def test_each_save_has_the_tokenizer_as_it_then_is(monkeypatch, tmp_path):
    tokenizer, state, calls = small_tokenizer(), {"model": gpt2()}, []
    save = type(tokenizer).save_pretrained
    monkeypatch.setattr(type(tokenizer), "save_pretrained", lambda *args: calls.append(save(*args)))
    with engines.Checkpointer(tmp_path / "run", tokenizer=tokenizer) as checkpointer:
        first = [checkpointer.save(step, state).path for step in (1, 2)][-1]
        assert len(calls) == 1
        tokenizer.add_tokens(["new"])
        tokenizer.chat_template = TEMPLATE
        checkpointer.save(3, state)
        assert checkpointer.resume(state) == 3
    assert shipped(first, tmp_path / "first")("b new").input_ids == [2, 0]
    last = shipped(tmp_path / "run", tmp_path / "last")
    assert (last("b new").input_ids, last.apply_chat_template(CHAT, tokenize=False)) == ([2, 3], "a b")
    # It comes back in with the folder, and goes out again.
    assert len(shipped(imported(tmp_path / "last", tmp_path / "in").path, tmp_path / "again")) == 4


def test_in_the_state_it_is_saved_and_a_load_leaves_it_alone(tmp_path):
    processor = transformers.WhisperFeatureExtractor(feature_size=7)
    state = {"net": gpt2(), "words": small_tokenizer(), "sounds": processor}
    with engines.Checkpointer(tmp_path / "run", trainable_only=True) as checkpointer:
        checkpointer.save(1, {"net": state["net"]})
        assert checkpointer.resume(state) == 1
        checkpointer.save(2, state)
        assert checkpointer.resume(state) == 2 and state["sounds"] is processor
        with pytest.raises(engines.SaveFailed, match="top-level key"):
            checkpointer.save(3, {"all": state})
    assert len(shipped(tmp_path / "run", tmp_path / "out")) == 3
    assert transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out").feature_size == 7


def test_the_flag_takes_a_folder_and_a_template(tmp_path):
    gpt2().save_pretrained(tmp_path / "base")
    small_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "chat.jinja").write_text(TEMPLATE, "utf-8-sig")
    engines.save({"model": gpt2("hf_sharded")}, tmp_path / "saved")
    flags = ["--tokenizer", tmp_path / "base", "--tokenizer", tmp_path / "chat.jinja"]
    assert (
        main([str(word) for word in ["export", tmp_path / "saved", tmp_path / "out", "--to", "hf", *flags]])
        == 0
    )
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "a b"
    with pytest.raises(engines.ConfigError, match="has no tokenizer"):
        engines.Checkpointer(tmp_path / "run", tokenizer=tmp_path / "saved")


@pytest.mark.parametrize("name", ["../outside.json", "model.safetensors"])
def test_a_stored_file_cannot_replace_another(name, tmp_path):
    with engines.Checkpointer(tmp_path / "run") as checkpointer:
        state = {"model": gpt2(), "files": {name: torch.ones(1).byte()}}
        checkpointer.save(1, state, notes={"files": {"tokenizer": True}})
    with pytest.raises(ConversionError, match="has no place"):
        export_checkpoint(tmp_path / "run", tmp_path / "out", to="hf")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def train_with_a_tokenizer(folder):
    tokenizer, model = small_tokenizer(), gpt2()
    checkpoint = {"directory": folder / "run", "writer": "pinned"}
    with ZeroPlugin(stage=2, checkpoint=checkpoint, tokenizer=[tokenizer, TEMPLATE]) as zero:
        model, _ = zero.configure(model, adamw(model))
        tokenizer("a b", truncation=True, max_length=1 + zero.rank)  # Each rank's files would differ.
        step = zero.resume()
        zero.save(step + 1)
        zero.save(step + 2)
        model.save_pretrained(folder / "live").wait()
    return step


def test_under_zero(tmp_path):
    assert run_ranks(train_with_a_tokenizer, 2, tmp_path) == [0, 0]
    assert run_ranks(train_with_a_tokenizer, 1, tmp_path) == [2]
    live = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "live")
    for tokenizer in (live, shipped(tmp_path / "run/step-00000002", tmp_path / "out")):
        assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "a b"
