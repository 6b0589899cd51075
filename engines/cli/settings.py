"""`zero-ckpt engines` and `zero-ckpt config`."""

from __future__ import annotations

import argparse
import dataclasses
import json

import yaml
from pydantic_core import to_jsonable_python

from engines.builtin.options import WritingOptions
from engines.cli.output import OK, Output, Styled
from engines.config import WriterConfig, json_schema, load_config, resolved
from engines.config.deepspeed_auto import CHECKPOINT_KEYWORDS, KEYWORDS, flag_of
from engines.errors import ConfigError, EngineNotFound
from engines.registry import engine_options, installed_engines, load_engine
from engines.tuning import tuned


def run_engines(args: argparse.Namespace, out: Output) -> int:
    engines = installed_engines()
    if out.as_json:
        out.document({"engines": [dataclasses.asdict(engine) for engine in engines]})
        return OK
    out.table(
        ["ENGINE", "PACKAGE", "VERSION", "SUMMARY"],
        [
            [e.name, e.package, e.version, Styled(f"Unusable. {e.error}", "red") if e.error else e.summary]
            for e in engines
        ],
    )
    options = [
        [e.name, name, "required" if o.required else json.dumps(o.default), " ".join(o.description.split())]
        for e in engines
        for name, o in e.options.items()
    ]
    if options:
        out.line()
        out.table(["ENGINE", "OPTION", "DEFAULT", "MEANING"], options)
    return OK


def run_config(args: argparse.Namespace, out: Output) -> int:
    given = {key: getattr(args, key) for key in KEYWORDS if getattr(args, key) is not None}
    if args.schema:
        if given:
            raise ConfigError(f"{flag_of(next(iter(given)))} goes with a FILE, and not with --schema.")
        out.document(json_schema())
        return OK
    saving = {key: given.pop(key) for key in CHECKPOINT_KEYWORDS if key in given}
    config = load_config(args.file, zero=given, checkpoint=saving)
    document, writer, fallback = resolved(config), config.checkpoint.writer, config.checkpoint.fallback
    if fallback is not None:
        engine_options(load_engine(fallback, key="checkpoint.fallback"), WriterConfig(type=fallback))
    try:
        engine = load_engine(writer.type)
    except EngineNotFound as error:
        if fallback is None:
            raise
        out.warn(f'{error}\nIts options are not checked, and a job here would fall back to "{fallback}".')
    else:
        chosen = engine_options(engine, writer)
        if isinstance(chosen, WritingOptions):  # Whether an add-on tunes its options is known only to it.
            chosen = tuned(chosen, config.checkpoint.directory)
        options = to_jsonable_python(chosen, fallback=str)
        document["checkpoint"]["writer"] = {"type": writer.type, **options}
    if out.as_json:
        out.document(document)
    else:
        print(yaml.safe_dump(document, sort_keys=False), end="")
    return OK
