"""The check of torch's private names, and the list that it goes by."""

import ast
import inspect

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState, FSDPStateContext

from zero_core import ZeroError, ZeroPlugin, torch_private


def _configure(stage):
    with ZeroPlugin(stage=stage) as zero:
        zero.configure(torch.nn.Linear(2, 2))


def test_this_torch_has_every_name():
    torch_private.check()
    torch_private.check(stage_3=True)


def test_every_private_name_that_is_used_is_listed():
    tables = (*torch_private.NAMES.items(), *torch_private.STAGE_3_NAMES.items())
    text = " ".join(f"{owner} {names}" for owner, names in tables)
    listed = set(text.translate(str.maketrans(".:|", "   ")).split())
    used = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(torch_private)))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self"
    }
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    # Older releases lack this one, and are served without it.
    assert private - listed == {"_reset_iter_state"}


def test_a_missing_name_is_reported_with_the_versions_that_work(monkeypatch):
    monkeypatch.delattr(torch._C, "_will_engine_execute_node")
    with pytest.raises(ZeroError, match=r"needs torch\._C\._will_engine_execute_node, .* 2\.10 to 2\.14"):
        ZeroPlugin(stage=1)
    assert not torch.distributed.is_initialized()


def test_only_stage_3_needs_the_names_of_fsdp(monkeypatch):
    monkeypatch.delattr(FSDPState, "_lazy_init")
    monkeypatch.setattr(FSDPState, "_root_pre_forward", None)
    monkeypatch.setattr(FSDPStateContext, "__init__", None)
    _configure(2)
    with pytest.raises(ZeroError, match=r"FSDPState\._lazy_init, .*Context\.all_states, .*or use stage 2"):
        _configure(3)
