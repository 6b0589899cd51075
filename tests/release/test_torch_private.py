"""torch's private names are used in one module of each package, and those of `engines` are listed here."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from engines import torch_private
from engines.errors import CheckpointError

ROOT = Path(__file__).parents[2]
PACKAGES = [
    ROOT / "engines",
    ROOT / "zero_core",
    *sorted(p.parent for p in ROOT.glob("plugins/*/*/py.typed")),
]

ENGINES_USES = {
    *("_version", "_indices", "_values", "_cdata", "_modules", "_metadata", "_optimizer_step_pre_hooks"),
    *("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_extra_state", "_growth_tracker"),
    *("_local_tensor", "_functional_collectives", "_StridedShard", "_C", "_cuda_hasPrimaryContext"),
    *("_save_to_state_dict", "_state_dict_hooks", "_state_dict_pre_hooks", "_fully_shard", "_checkpoint"),
    *("_load_from_state_dict", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    *("_parameters", "_buffers", "_non_persistent_buffers_set"),
    *("_shard", "_is_flat_param", "_fsdp_flattened"),
    *("_utils", "_rebuild_tensor_v2", "_rebuild_tensor_v3"),
    *("_config", "_staging_future", "_storage_utils", "_storage_setup"),
    *("_nested_dict", "_StorageInfo", "_async_process_executor", "_CHECKPOINT_PROCESS"),
    *("_staging_stream", "_fsspec_filesystem", "_optimizer_step_post_hooks"),
}
OF_OTHER_LIBRARIES = {
    *("_replace", "_make", "_fields", "_asdict", "_exit", "_register_atexit", "_run_exitfuncs", "_target"),
    *("_strip_protocol", "_call_s3", "_init_weights", "_start_method", "_forkserver", "_field_defaults"),
    *("_keys_to_ignore_on_save", "_set_session"),
}
# These subclass other trainers, whose private methods they check themselves.
HOSTS = ROOT / "engines" / "hosts"


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def defined_in(tree):
    """Attributes that the code gives its own classes and objects."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield getattr(node.slice, "value", None)


def torch_attributes():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    owners = (torch.Tensor, torch.UntypedStorage, nn.Module(), optimizer, torch.distributed.ProcessGroup)
    return {name for owner in owners for name in dir(owner)} | {"_metadata", "_local_tensor", "_orig_mod"}


def attribute_uses(tree):
    """Each attribute's line, name and owner, also where `getattr` or `vars` takes it as a string."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_])
                | ast.Subscript(ast.Call(ast.Name("vars"), [owner]), ast.Constant(str(name)))
                | ast.Compare(ast.Constant(str(name)), _, [ast.Call(ast.Name("vars"), [owner])])
            ) if is_private(name):
                yield node.lineno, name, ast.unparse(owner)


def private_uses(tree, *, ours, torchs, any_unknown=True):
    """`ours` are the project's own attributes. With `any_unknown`, all others are taken to be torch's."""
    from_torch = {"torch"}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if parts[0] == "torch":
                from_torch.add(alias.asname or alias.name)
                yield from ((node.lineno, part) for part in parts if is_private(part))
    own = {
        node.attr if isinstance(node, ast.Attribute) else node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value))
    }
    for line, name, owner in attribute_uses(tree):
        if (
            owner.split(".")[0] in from_torch
            or (name in torchs and name not in own)
            or (any_unknown and name not in ours and name not in OF_OTHER_LIBRARIES)
        ):
            yield line, name


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


@functools.cache
def names_in(package):
    return {name for tree in parsed(package).values() for name in defined_in(tree)}


def parsed(package):
    sources = [path for path in package.rglob("*.py") if path.name != "torch_private.py"]
    return {path: ast.parse(path.read_text()) for path in sources}


@pytest.mark.parametrize("package", PACKAGES, ids=lambda path: path.name)
def test_no_other_source_uses_a_private_name_of_torch(package):
    trees, ours, torchs = parsed(package), names_in(package) | names_in(PACKAGES[0]), torch_attributes()
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in private_uses(tree, ours=ours, torchs=torchs, any_unknown=HOSTS not in path.parents)
    ]
    assert trees and not found, "Move these to torch_private.py:\n" + "\n".join(sorted(found))


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils._pytree import tree_leaves",
        "from torch.distributed.distributed_c10d import _get_default_group",
        "import torch._dynamo",
        "import torch.distributed as dist; dist.distributed_c10d._mine()",
        "tensor._version",
        "module._parameters = {}",
        "getattr(module, '_modules', {})",
        "'_optimizer_step_pre_hooks' in vars(optimizer)",
        "state._training_state",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert list(private_uses(ast.parse(source), ours={"_mine", "_parameters"}, torchs=torch_attributes()))


def test_the_names_that_engines_uses_are_those_listed():
    source = Path(torch_private.__file__).read_text()
    functions = {node.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)}
    assert set(re.findall(r"\b_[A-Za-z]\w*", source)) - functions == ENGINES_USES


def test_the_names_that_are_only_strings_are_torchs():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    class WithExtra(nn.Module):
        def get_extra_state(self):
            return 1

    inner = WithExtra()
    for wrapper, kind in (
        (torch.compile(inner), "OptimizedModule"),
        (checkpoint_wrapper(inner), "ActivationWrapper"),
    ):
        assert kind in [cls.__name__ for cls in type(wrapper).__mro__]
        assert torch_private.child_module(wrapper, torch_private.WRAPPED_ATTRIBUTES[kind]) is inner
    assert torch_private.WRAPPED_ATTRIBUTES["FullyShardedDataParallel"] == FSDP_WRAPPED_MODULE
    assert list(inner.state_dict()) == [torch_private.EXTRA_STATE_KEY]
    assert torch_private.GROWTH_TRACKER_KEY in torch.amp.GradScaler("cpu").state_dict()
    assert torch_private.runs_step_hooks(torch.optim.SGD([nn.Parameter(torch.zeros(1))]))


def test_a_missing_name_is_an_error_that_gives_the_versions_that_work(monkeypatch):
    def import_again():
        module = importlib.util.module_from_spec(torch_private.__spec__)
        module.__spec__.loader.exec_module(module)
        return module

    monkeypatch.delattr(torch._utils, "_rebuild_tensor_v3")
    with pytest.raises(CheckpointError, match=r"no torch._utils._rebuild_tensor_v3.*torch 2.10 to 2.14"):
        import_again().tensor_rebuilder(typed_storage=False)
    monkeypatch.setattr(torch, "UntypedStorage", type("UntypedStorage", (), {}))
    with pytest.raises(CheckpointError, match=r"no UntypedStorage._cdata.*torch 2.10 to 2.14"):
        import_again()
