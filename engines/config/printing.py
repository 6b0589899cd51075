"""A config as data for people and editors."""

from __future__ import annotations

from typing import Any

from engines.config.loading import Config


def resolved(config: Config) -> dict[str, Any]:
    """Every key with its value or default, as JSON values, and with credentials hidden."""
    return config.model_dump(mode="json")


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a config file."""
    schema = Config.model_json_schema()
    models = schema["$defs"]
    # Validators widen what the models' own types say.
    checkpoint = models["CheckpointConfig"]["properties"]
    checkpoint["writer"]["anyOf"] = [
        {"type": "string", "examples": ["torch", "fast", "pinned", "decoupled"]},
        {"$ref": checkpoint["writer"].pop("$ref")},
    ]
    checkpoint["writer"]["default"] = "fast"
    checkpoint["keep_best"]["anyOf"].insert(0, {"type": "string"})
    checkpoint["storage_options"]["type"] = ["object", "null"]
    models["ZeroConfig"]["properties"]["wrap"]["anyOf"].insert(0, {"type": "string"})
    models["KeepBest"]["required"] = ["metric"]
    for section in schema["properties"].values():
        section["anyOf"] = [{"$ref": section.pop("$ref")}, {"type": "null"}]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "zero-ckpt config",
        "additionalProperties": True,
    }
