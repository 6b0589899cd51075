import gc
import json
import os
import pty
import re
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import yaml

import engines
from engines import entry_points, tuning
from engines.cli import main
from engines.config import json_schema
from engines.convert import EXPORT_FORMATS
from tests.engines.cli.samples import fill, flip, folder

HOSTILE = "a\x1b[2J\x9b\x07\u202e\nforged[/bold][link=x]:smile:"


def test_ls_imports_no_torch_and_bears_a_closed_pipe(tmp_path):
    fill(tmp_path, {1: 0.5})
    command = [sys.executable, "-X", "importtime", "-m", "engines", "ls", tmp_path]
    listed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "step-00000001" in listed.stdout
    assert not re.search(r"\| +(torch|numpy)\b", listed.stderr)
    reading, writing = os.pipe()
    os.close(reading)
    cut = subprocess.run([sys.executable, *command[3:]], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (cut.returncode, cut.stderr) == (141, b"")


def test_names_print_as_plain_text(cli, tmp_path):
    run = tmp_path / "run"
    with engines.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            state = {HOSTILE: {HOSTILE: torch.tensor(step), "text": HOSTILE * step}}
            checkpointer.save(step, state, metrics={HOSTILE: 1}, notes={"model": {"imported_from": HOSTILE}})
    named = run / HOSTILE.replace("/", "")
    engines.save(torch.ones(1), named)
    flip(named)
    for argv in [
        ["ls", run],
        ["inspect", run, "--tensors"],
        ["verify", run],
        ["diff", folder(run, 1), run],
        ["diff", named, named],
        ["prune", run, "--keep-best", "loss"],
        ["ls", named / "absent"],
        ["ls", run, named],
    ]:
        result = cli(*argv)
        lines = (result.out + result.err).split("\n")
        assert all(line.isprintable() and not line.startswith("forged") for line in lines), argv
        assert "[link=x]:smile:" in result.out + result.err, argv
    listed = cli("ls", run, "--json")
    assert listed.out.isascii() and HOSTILE in listed.json["checkpoints"][-1]["metrics"]


def test_a_terminal_gets_a_progress_bar_and_colour_but_no_markup(cli, tmp_path, monkeypatch):
    engines.save(torch.ones(1000), tmp_path / "[red]x")
    assert cli("verify", tmp_path).err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "100"})
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        assert engines.cli.main(["verify", str(tmp_path)]) == 0
        stream.write("END\n")
        stream.flush()
        shown = b""
        while b"END" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"[red]x (1/1)" in shown and b"\x1b[32msound" in shown


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "COMMAND"),
        ("ls absent", "does not exist"),
        ("inspect file.pt", "zero-ckpt import"),
        ("diff . .", "no checkpoint"),
        ("ls . -o key=hunter2", "are for URLs"),
        ("ls . -o hunter2", "KEY=VALUE"),
        ("ls . -o key:=hunter2", "JSON"),
        ("ls nonesuch://bucket", "nonesuch"),
        ("config absent.yaml", "absent.yaml"),
        ("config", "FILE"),
        ("import absent.pt new", "absent.pt"),
        ("export . out --to hf", "no checkpoint"),
        ("prune --keep-last 1", "Name the directory"),
    ],
)
def test_a_mistake_gets_a_message(cli, tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(tmp_path)
    Path("file.pt").write_text("nonsense")
    result = cli(*argv.split())
    assert (result.status, result.out) == (2, "") and message in result.err and "hunter2" not in result.err
    assert os.listdir() == ["file.pt"]


def test_an_error_is_json_too(cli, tmp_path):
    assert cli("verify", tmp_path, "--json").json["error"]["type"] == "CheckpointNotFound"


def test_engines_lists_options_and_says_why_one_is_unusable(cli, monkeypatch):
    points = [
        *entry_points.entry_points(group=entry_points.ENGINES_GROUP),
        EntryPoint("broken", "no_such:E", entry_points.ENGINES_GROUP),
    ]
    monkeypatch.setattr(entry_points, "entry_points", lambda group: points)
    found = {engine["name"]: engine for engine in cli("engines", "--json").json["engines"]}
    assert found["fast"]["package"] == "zero-ckpt" and found["fast"]["error"] is None
    text = cli("engines")
    assert text.status == 0 and "No module named 'no_such'" in text.row("broken")
    assert found["fast"]["options"] and all(option in text.out for option in found["fast"]["options"])


def test_config_prints_what_reads_back_the_same(cli, tmp_path):
    file = tmp_path / "train.yaml"
    file.write_text("zero: {stage: 2}\ncheckpoint: {writer: {type: fast, io_buffer_size: 16MiB}}")
    text = cli("config", file).out
    shown = yaml.safe_load(text)
    assert shown == cli("config", file, "--json").json and shown["zero"]["stage"] == 2
    assert shown["checkpoint"]["writer"]["io_buffer_size"] == 16 << 20
    file.write_text(text)
    assert cli("config", file).out == text
    assert cli("config", "--schema").json == json_schema()


def test_config_shows_the_threads_that_a_run_would_use(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "this_machine", lambda: tuning.Machine(cores=64))
    (tmp_path / "train.yaml").write_text("checkpoint: {directory: 's3://bucket/run'}")
    assert cli("config", tmp_path / "train.yaml", "--json").json["checkpoint"]["writer"]["io_threads"] == 16


@pytest.mark.parametrize(
    ("config", "status", "message"),
    [
        ({"checkpoint": {"keep_lst": 1}}, 2, "keep_last"),
        ({"checkpoint": {"writer": {"type": "fast", "io_thread": 1}}}, 2, "io_threads"),
        ({"checkpoint": {"writer": "absent"}}, 2, "no installed package"),
        ({"checkpoint": {"writer": "absent", "fallback": "torch"}}, 0, "would fall back"),
        ({"checkpoint": {"fallback": "absent"}}, 2, "checkpoint.fallback"),
        ({"zero_optimization": {"stage": 2}, "steps_per_print": 1}, 0, "steps_per_print"),
        ({"checkpoint": {"directory": "s3://a:hunter2@b", "storage_options": {"k": "hunter2"}}}, 0, ""),
    ],
)
def test_config_validates(cli, tmp_path, config, status, message):
    (tmp_path / "c.json").write_text(json.dumps(config))
    result = cli("config", tmp_path / "c.json")
    assert result.status == status and message in result.err and "hunter2" not in result.out


def test_import_and_export_pass_their_flags_on(cli, tmp_path):
    weights = torch.nn.Linear(4, 3).state_dict()
    torch.save({"net": weights, "ema": weights, "where": Path("x")}, tmp_path / "old.pt")
    flags = ["--step", 7, "--model", "net", "--weights-only", "--ignore-class", "pathlib.PosixPath"]
    result = cli("import", tmp_path / "old.pt", tmp_path / "run", *flags)
    assert "step 7" in result.out and result.err.count("lacks") == 1
    assert "torch" in cli("inspect", tmp_path / "run").row("Imported")
    cli("export", tmp_path / "run", tmp_path / "new.pt", "--to", "torch", "--dtype", "bf16")
    assert torch.equal(torch.load(tmp_path / "new.pt")["model"]["weight"], weights["weight"].bfloat16())
    export = ["export", tmp_path / "run", tmp_path / "out", "--to", "colossalai", "--json"]
    assert (
        "model/pytorch_model.p-00002.bin"
        in cli(*export, "--max-shard-size", 48, "--prefix", "p").json["files"]
    )
    assert any(
        f.endswith("model.safetensors") for f in cli(*export, "--safetensors", "--unsharded").json["files"]
    )
    assert f"{{{','.join(EXPORT_FORMATS)}}}" in cli("export", "--help").out


def test_every_command_takes_a_url(cli, s3, tmp_path):
    fill(s3.url, {1: 0.5, 2: 0.25}, storage_options=s3.options)
    local = fill(tmp_path / "local", {2: 0.25})
    config = tmp_path / "train.json"
    config.write_text(json.dumps({"checkpoint": {"directory": s3.url, "storage_options": s3.options}}))

    def spelt(options, prefix=""):
        for key, value in options.items():
            if isinstance(value, dict):
                yield from spelt(value, f"{prefix}{key}.")
            else:
                yield f"-o{prefix}{key}" + (
                    f"={value}" if isinstance(value, str) else f":={json.dumps(value)}"
                )

    flags = list(spelt(s3.options))
    assert cli("inspect", s3.url, "--storage-from", config, "--json").json["step"] == 2
    assert cli("verify", s3.url, *flags).status == 0
    assert cli("diff", s3.url, local, *flags).status == 0
    assert cli("export", s3.url, tmp_path / "out.pt", "--to", "torch", *flags).status == 0
    assert cli("import", tmp_path / "out.pt", s3.url, "--step", 3, "--weights-only", *flags).status == 0
    assert cli("prune", "--config", config, "--keep-last", 2).status == 0
    assert [c["step"] for c in cli("ls", s3.url, "--json", *flags).json["checkpoints"]] == [2, 3]
    s3.fail(r"GET .*safetensors", status=403, code="AccessDenied")
    refused = cli("verify", s3.url, *flags)
    assert refused.status == 2 and "2 unreadable" in refused.out


def test_only_the_command_itself_freezes_the_collector(cli, monkeypatch, tmp_path):
    enabled = []
    monkeypatch.setattr(gc, "freeze", lambda: enabled.append(gc.isenabled()))
    assert cli("ls", tmp_path).status == 0 and not enabled
    monkeypatch.setattr(sys, "argv", ["zero-ckpt", "ls", str(tmp_path)])
    assert main() == 0 and enabled == [False] and gc.isenabled()
