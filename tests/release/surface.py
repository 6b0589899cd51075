"""The public surface, one fact a line. `python -m tests.release.surface` adds new lines to surface.txt."""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import re
import typing
from pathlib import Path
from unittest import mock

from pydantic import BaseModel

from engines.convert import live
from engines.format.manifest import Summary
from engines.hosts import dcp
from engines.registry import load_engine
from zero_core.data import Loader, make
from zero_core.sharding.cuts import Cut

LISTED = Path(__file__).with_name("surface.txt")
MODULES = [
    "engines",
    "engines.config",
    "engines.convert",
    "engines.hosts.accelerate",
    "engines.hosts.lightning",
    "engines.hosts.trainer",
    "engines.sdk",
    "engines.testing",
    "zero_core",
]
ENGINES = ["torch", "fast", "pinned", "decoupled", "nebula", "datastates"]
# Only the library makes these, so their constructors are not public.
RECEIVED = {
    *("Checkpoint", "LoadContext", "LoadResult", "SaveContext", "SaveHandle", "Stored"),
    *("Export", "ExportHandle", "ExportOptions", "ExportResult", "ImportResult"),
    *("Commit", "Replica", "Sink", "SinkStream", "Snapshot", "SnapshotFile", "Ticket", "Transaction"),
    *("Loader", "ZeroModel", "ZeroOptimizer"),
    "PendingRead",
}
PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__len__"}
COMMANDS = ["engines.cli", "engines.bench.command", "zero_core.bench.command"]


def surface():
    lines = set()
    for name in MODULES:
        module = importlib.import_module(name)
        for member in module.__all__:
            lines.update(_describe(f"{name}.{member}", getattr(module, member)))
    for name in ENGINES:
        lines.update([f"engine {name}", *_keys(f"engine {name}", load_engine(name).Options)])
    for name in COMMANDS:
        lines.update(_flags(_parser(name)))
    lines.update(_reached())
    for name in ("save", "async_save", "load", "save_state_dict", "load_state_dict", "configure", "close"):
        lines.update(_describe(f"engines.hosts.dcp.{name}", getattr(dcp, name)))
    lines.update(_without_importing("engines.hosts.torchtitan"))
    return lines | set(_without_importing("engines.hosts.deepspeed"))


def _reached():
    """What the docs name and no export list does: programs get at it through something that is exported."""
    yield from _describe("the result of prepare_dataloader: Loader", Loader)
    own = inspect.signature(make.make_loader).parameters
    for name in own.keys() - {"dataset", "rank", "world_size", "batch_size", "loader_kwargs"}:
        yield f"zero_core.ZeroPlugin.prepare_dataloader({name}): keyword, default {_shown(own[name].default)}"
    yield from (f"zero_core.ZeroPlugin.prepare_dataloader({name}): DataLoader's" for name in make._PASSED_ON)
    yield from (f"engines.convert.save_pretrained({name}): keyword" for name in live._OPTIONS)
    yield from (f"the summary of a Checkpoint or a Ticket: {f.name}" for f in dataclasses.fields(Summary))
    yield from (f"an optimizer's zero_sharding allows {str(cut)!r}" for cut in Cut)


def _without_importing(module):
    """For a module whose library the tests' environment lacks."""
    for node in ast.parse(Path(importlib.util.find_spec(module).origin).read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield f"{module}.{node.name}"
            for member in node.body if isinstance(node, ast.ClassDef) else [node]:
                if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                    name = node.name if member is node else f"{node.name}.{member.name}"
                    yield f"{module}.{name}({', '.join(arg.arg for arg in member.args.args)})"


def _describe(name, value):
    yield name
    if inspect.isclass(value) and issubclass(value, BaseModel):
        yield from _keys(name, value)
        yield from (f"{name}.{key}" for key, member in vars(value).items() if isinstance(member, property))
    elif inspect.isclass(value):
        ours = [cls for cls in value.__mro__ if cls.__module__.split(".")[0] in ("engines", "zero_core")]
        yield from (f"{name} is a {cls.__name__}" for cls in ours[1:] if not cls.__name__.startswith("_"))
        members = {key: member for cls in reversed(ours) for key, member in vars(cls).items()}
        members = {key: None for cls in ours for key in inspect.get_annotations(cls)} | members
        with contextlib.suppress(OSError, TypeError):
            members |= dict.fromkeys(
                re.findall(r"\bself\.([a-z]\w*)(?=[:,]| =)", inspect.getsource(value.__init__))
            )
        if dataclasses.is_dataclass(value):
            members |= dict.fromkeys(field.name for field in dataclasses.fields(value))
        for key, member in members.items():
            if key in PROTOCOLS:
                yield f"{name}.{key}"
            elif not key.startswith("_") or (key == "__init__" and value.__name__ not in RECEIVED):
                yield f"{name}.{key}"
                yield from _parameters(f"{name}.{key}", getattr(member, "__func__", member))
    else:
        yield from _parameters(name, value)


def _parameters(name, function):
    if not inspect.isfunction(function):
        return
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({parameter.kind.description})"
            continue
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {index}"
        need = "required" if parameter.default is parameter.empty else f"default {_shown(parameter.default)}"
        yield f"{name}({parameter.name}): {place}, {need}"


def _shown(default):
    return repr(default) if isinstance(default, str | int | float | tuple | None) else "set"


def _keys(name, model):
    for key, field in model.model_fields.items():
        yield f"{name} key {key}: {'required' if field.is_required() else 'default ' + _shown(field.default)}"
        for annotation in (field.annotation, *typing.get_args(field.annotation)):
            if typing.get_origin(annotation) is typing.Literal:
                yield from (f"{name} key {key} allows {choice!r}" for choice in typing.get_args(annotation))


def _parser(module):
    class Caught(BaseException):
        pass

    def catch(parser, *args, **kwargs):
        raise Caught(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", catch):
            importlib.import_module(module).main([])
    except Caught as caught:
        return caught.args[0]


def _flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flags(command)
        else:
            for flag in action.option_strings or [f"<{action.dest}>"]:
                yield f"{parser.prog} {flag}"
                yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())


def listed():
    return set(LISTED.read_text().splitlines()) if LISTED.exists() else set()


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted(listed() | surface())))
