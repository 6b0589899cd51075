import codecs
import json
import pickle
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType

import pytest
from pydantic import TypeAdapter, ValidationError

from engines.config import CheckpointConfig, Config, Size, ZeroConfig, load_config, resolved
from engines.errors import CheckpointWarning, ConfigError

pytestmark = pytest.mark.filterwarnings("error::engines.errors.CheckpointWarning")

VALUES = {
    "zero": {"stage": 2, "precision": "bf16", "max_norm": 0.001},
    "checkpoint": {"directory": "runs/é", "writer": {"type": "decoupled", "io_threads": 4}, "keep_last": 10},
}
YAML = """\
zero:
  stage: 2
  precision: bf16
  max_norm: 1e-3
checkpoint:
  directory: runs/é
  writer: {type: decoupled, io_threads: 4}
  keep_last: 10
model: {width: 8}
"""
TOML = """\
[zero]
stage = 2
precision = "bf16"
max_norm = 1e-3
[checkpoint]
directory = "runs/é"
writer = {type = "decoupled", io_threads = 4}
keep_last = 10
"""
JSON = json.dumps(VALUES, indent=1, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(content, name="train.yaml", **keywords):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / name, **keywords)

    return read


@pytest.mark.parametrize(("suffix", "text"), [("yaml", YAML), ("toml", TOML), ("json", JSON)])
def test_files_as_editors_save_them(read, suffix, text):
    for content in (
        text,
        codecs.BOM_UTF8 + text.encode(),
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        text.encode("utf-16"),
        text.replace(" ", "\xa0").replace(",\xa0", ", "),
        text.replace("decoupled", "Decoupled").replace("bf16", "BF16"),
    ):
        assert read(content, f"train.{suffix}") == load_config(VALUES)
    assert read(text, f"TRAIN.{suffix.upper()}") == read(text, "train.cfg") == load_config(VALUES)


@pytest.mark.parametrize(
    "text",
    [
        YAML.replace("10", "010"),
        YAML.replace("10", '" 10 "'),
        YAML.replace("10", "1e1"),
        f"---\n{YAML}---\n",
        YAML + "shape: !!python/tuple [1, 2]\nmore: !include other.yaml\n",
        "base: &base {stage: 1, precision: bf16}\n" + YAML.replace("precision: bf16", "<<: *base"),
    ],
)
def test_yaml_as_people_write_it(read, text):
    assert read(text) == load_config(VALUES)


def test_json_may_have_comments_and_trailing_commas(read):
    config = read('{/* a */ "checkpoint": {"directory": "s3://a/b,}", // b\n},}', "train.json")
    assert config.checkpoint.directory == "s3://a/b,}"


def test_every_kind_of_source_and_keywords_on_top():
    config = load_config(VALUES)
    assert config.checkpoint.writer.options == {"io_threads": 4}
    assert load_config(config) == Config(**VALUES) == pickle.loads(pickle.dumps(config)) == config
    assert load_config(MappingProxyType(VALUES)) == load_config(**VALUES) == config
    assert load_config(config.zero, checkpoint=config.checkpoint) == config
    assert load_config(config.checkpoint).zero == ZeroConfig()
    assert load_config(resolved(config)) == config
    assert load_config() == load_config({}) == load_config({"zero": None, "checkpoint": {}}) == Config()
    changed = load_config(config, checkpoint={"writer": "torch", "keep_last": None, "directory": Path("a")})
    assert changed.checkpoint == CheckpointConfig(directory="a", writer="torch")
    with pytest.raises(ValidationError, match="frozen"):
        config.checkpoint.keep_last = 1


def test_keys_without_a_section_are_taken_if_all_are_ours():
    assert load_config(VALUES["zero"] | VALUES["checkpoint"]) == load_config(VALUES)


def test_a_key_beside_its_section_is_reported():
    with pytest.warns(CheckpointWarning, match="keep_last is taken to be yours"):
        assert load_config({"checkpoint": {"directory": "a"}, "keep_last": 3}).checkpoint.keep_last is None
    load_config(
        VALUES | {"checkpointing": {"gradient": True}, "checkpoint_dir": "a", "data": {"directory": "b"}}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("checkpoint: {keep_lats: 3}", 'checkpoint.keep_lats is not a known key. Did you mean "keep_last"'),
        ("checkpoint: {Keep-Last: 3}", 'Did you mean "keep_last"'),
        ("checkpoint: {dir: a}", 'Did you mean "directory"'),
        ("checkpoint: {stage: 1}", "belongs in the `zero` section"),
        ("checkpoint: {snapshot: lazzy}", 'one of: auto, eager, lazy. Did you mean "lazy"'),
        ("checkpoint: {keep_last: yes}", "keep_last is true, but it must be a number"),
        ("checkpoint: {keep_last: 0}", "keep_last is 0, but it must be greater than or equal to 1"),
        ("checkpoint: {keep_last: 1.5}", "must be a whole number"),
        ("checkpoint: {timeout: .inf}", "timeout is Infinity"),
        ("checkpoint:\n  timeout: 1:30", "must be a number of seconds"),
        ("checkpoint: {writer: }", "writer is empty"),
        ("checkpoint: {directory: 2024}", "put it in quotes"),
        ("checkpoint: {directory: ''}", "must not be empty"),
        ('checkpoint: {directory: "C:\\runs"}', "control character"),
        ("checkpoint:\n  directory: ${root}/a", "none is expanded"),
        ("checkpoint: {directory: !env ROOT}", "checkpoint.directory has a YAML !tag"),
        ("checkpoint: {keep_best: score}", "mode: min"),
        ("checkpoint: {keep_best: {metric: loss, cuont: 2}}", 'keep_best.cuont.*Did you mean "count"'),
        ("checkpoint: runs", "must be a mapping"),
        ("checkpoint: &a {storage_options: *a}", "contains itself"),
        ("zero: {stage: true}", "zero.stage is true"),
        ("zero: {stage: 4}", "one of: 0, 1, 2, 3"),
        ("zero: {stage: 1}\ncheckpoints: {directory: a}", 'not a known section. Did you mean "checkpoint"'),
        ("zero: {stage: 1}\nckpt: {directory: a}", 'Did you mean "checkpoint"'),
        ("ZeRO: {stage: 2}\ncheckpoint: {}", 'Did you mean "zero"'),
        ("zero: {}\ncheckpoint.keep_last: 2", "Write keep_last inside checkpoint"),
        ("checkpoint:\ndirectory: a", "checkpoint is empty, and directory stands beside it"),
        ("directory: a\nkeep_lst: 2", 'no `zero` or `checkpoint` section.*Did you mean "keep_last"'),
        ("trainer: {checkpoint: {directory: a}}", "one inside trainer"),
        ("zero:\n  stage: 1\n  stage: 2", '"stage" is given twice, on lines 2 and 3'),
        ("zero: {}\n'zero': {}", "given twice"),
        ("zero:\n\tstage: 1", "line 2.*indent with spaces"),
        ("zero: {}\n---\nzero: {}", "several YAML documents"),
        ("```yaml\nzero: {}\n```", "Markdown fence"),
        ("checkpoint: {writer: fast.}", "must be an engine's name"),
        ("# nothing", "the file is empty"),
        ("- zero", "does not hold a mapping"),
        ("zero: {}\n# caf\xe9".encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(read, text, message):
    with pytest.raises(ConfigError, match=f"train.yaml: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"zero": {"stage": 1, "stage": 2}}', '"stage" is given twice'),
        ("a.json", '{"zero":\n {stage: 1}}', "not valid JSON at line 2"),
        ("a.toml", "[zero]\nstage = 1\nstage = 2\n", "line 3.*each key and each table is given once"),
    ],
)
def test_mistakes_in_the_other_formats(read, name, text, message):
    with pytest.raises(ConfigError, match=f"{name}: .*{message}"):
        read(text, name)


def test_all_mistakes_come_at_once_and_keywords_are_not_blamed_on_the_file(read, tmp_path):
    with pytest.raises(ConfigError) as caught:
        read("zero: {stage: 9}", checkpoint={"keep_last": -1})
    in_file, in_keyword = str(caught.value).splitlines()
    assert in_file.startswith(str(tmp_path)) and in_keyword.startswith("checkpoint.keep_last is -1")
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(ConfigError, match="cannot be read"):
            load_config(path)


@pytest.mark.parametrize(
    ("written", "size"),
    [(4096, 4096), (64e6, 64_000_000), ("64e6", 64_000_000), ("64MiB", 64 << 20), (" 1.5 gb", 1_500_000_000)],
)
def test_sizes(written, size):
    assert TypeAdapter(Size).validate_python(written) == size


@pytest.mark.parametrize("written", [True, 0, -1, 1.5, "1,024", "64 megs", "MiB", float("inf"), None])
def test_what_is_no_size(written):
    with pytest.raises(ValidationError):
        TypeAdapter(Size).validate_python(written)


def test_times_and_metrics():
    for written in (1800, "1800", "30min", "0.5 h", timedelta(minutes=30)):
        assert CheckpointConfig(every_seconds=written).every_seconds == 1800
    for written, mode in [
        ("val/loss", "min"),
        ("top1_acc", "max"),
        ({"metric": "loss", "mode": "MAX"}, "max"),
    ]:
        assert CheckpointConfig(keep_best=written).keep_best.mode == mode


def test_credentials_are_never_shown(read):
    secret = "hunter2"
    section = {"directory": f"s3://me:{secret}@bucket/run", "storage_options": {"secret": secret}}
    config = load_config(checkpoint=section)
    assert config.checkpoint.storage_options == {"secret": secret}
    shown = [repr(config), str(config), json.dumps(resolved(config)), config.model_dump_json()]
    for attempt in (
        lambda: load_config(checkpoint={"storage_options": secret}),
        lambda: load_config(checkpoint={"storage_option": {"secret": secret}, "secret": secret}),
        lambda: load_config({"checkpoint": section["directory"]}),
        lambda: load_config(section["directory"]),
        lambda: read(f"checkpoint:\n  storage_options: {{secret: '{secret}}}"),
        lambda: read(f"checkpoint:\n  storage_options: {{secret: *{secret}}}"),
        lambda: CheckpointConfig(storage_options=[secret]),
    ):
        with pytest.raises((ConfigError, ValidationError)) as caught:
            attempt()
        shown += traceback.format_exception(caught.value)
    assert secret not in "".join(shown)


def test_no_torch_is_imported():
    script = "import sys, engines.config, engines.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
