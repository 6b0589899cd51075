"""No config takes long to read or to refuse."""

import contextlib
import json
import time

import pytest

from engines import ConfigError
from engines.config import load_config

LONG = 200_000
MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 34))
ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))
MANY = {f"keep_lst{index}": 1 for index in range(20_000)}


def ours(**keys):
    return json.dumps({"checkpoint": keys})


CASES = {
    "merges.yaml": (MERGES + "checkpoint: {}", "limit of 50,000 values"),
    "aliases.yaml": (ALIASES + "checkpoint: {directory: *a39}", "limit of 50,000 values"),
    "large.yaml": ("#" * (3 << 20), "limit is 2 MiB"),
    "blanks.yaml": ("checkpoint: {directory: x" + " " * LONG + "}", None),
    "blanks.json": ('{"checkpoint": {},' + " " * LONG + '"a": 1}', None),
    "blanks.cfg": ("[checkpoint]" + " " * LONG + "\n" * LONG, None),
    "base60.yaml": ("a: !!int 1" + ":1" * LONG, "too many digits"),
    "digits.json": ('{"a": ' + "9" * 5000 + "}", "too many digits"),
    "digits.toml": ("a = " + "9" * 5000, "too many digits"),
    "hex.toml": ("[checkpoint]\nkeep_last = -1\ntimeout = 0x" + "f" * 5000, "fewer digits"),
    "dotted.toml": ("a" + ".a" * LONG + " = 1", "32 dotted parts"),
    "quotes.toml": ("a = 1 # " + ',"\\"' * (LONG // 2) + "\n[checkpoint]", None),
    "comments.json": ("{" + "/* " * LONG, "not valid JSON"),
    "quotes.json": ('{"' + '\\"' * LONG, "not valid JSON"),
    "number.json": (ours(timeout="1" * LONG + "!"), "limit of 8,192 characters"),
    "variables.json": (ours(directory="${" * LONG), "limit of 8,192 characters"),
    "url.json": (ours(directory="://a:" * LONG), "limit of 8,192 characters"),
    "unknown.json": (ours(**MANY), "19,950 more mistakes"),
    "no_section.json": (json.dumps(MANY), "no `zero` or `checkpoint` section"),
    "deepspeed.json": (json.dumps({"zero_optimization": {"stage": 1}} | MANY), "limit of 500 keys"),
    "long_key.json": (ours(storage_options={"k" * 4 * LONG: MANY}), None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_is_read_or_refused_quickly(tmp_path, name):
    text, refusal = CASES[name]
    (tmp_path / name).write_text(text)
    started = time.process_time()
    with pytest.raises(ConfigError, match=refusal) if refusal else contextlib.nullcontext():
        load_config(tmp_path / name)
    assert time.process_time() - started < 3


def test_shared_mappings_in_a_dict_are_counted():
    options = {}
    for _ in range(15):
        options = dict.fromkeys("abcdefgh", options)
    with pytest.raises(ConfigError, match="limit of 50,000 values"):
        load_config(checkpoint={"storage_options": options})
