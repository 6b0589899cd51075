"""The manual and the JSON Schema say what the models do."""

import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from engines.config import CheckpointConfig, KeepBest, ZeroConfig, json_schema, load_config, resolved
from engines.config.fields import choices

PAGE = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()
EXAMPLE = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])


@pytest.mark.parametrize(
    ("heading", "model", "required"),
    [
        ("checkpoint", CheckpointConfig, {}),
        ("checkpoint.keep_best", KeepBest, {"metric": "loss"}),
        ("zero", ZeroConfig, {}),
    ],
)
def test_the_page_has_every_key_with_its_default_and_choices(heading, model, required):
    table = PAGE.partition(f"# `{heading}`\n")[2].partition("\n#")[0]
    rows = {
        key: rest for key, *rest in re.findall(r"^\| `(\w+)` \| *`?(.*?)`? *\| (.*) \|$", table, re.MULTILINE)
    }
    assert rows.keys() == model.model_fields.keys()
    defaults = {key: yaml.safe_load(default) for key, (default, _) in rows.items() if default}
    assert model(**required, **defaults) == model(**required)
    for key, field in model.model_fields.items():
        assert key in defaults or field.is_required() or not getattr(model(**required), key)
        assert all(str(choice) in rows[key][1] for choice in choices(field.annotation))


def test_the_schema_takes_what_loads_and_refuses_mistakes():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    validator = jsonschema.Draft202012Validator(json_schema())
    short = {"zero": None, "checkpoint": {"writer": "nebula", "keep_best": "loss", "timeout": "2h"}, "own": 1}
    for document in (EXAMPLE, short, {"zero": {"reduce_bucket_size": "8MiB", "wrap": "Block"}}):
        validator.validate(document)
        validator.validate(resolved(load_config(document)))
    for section in ({"keep_lst": 1}, {"keep_last": 0}, {"snapshot": "soon"}, {"writer": 3}):
        assert not validator.is_valid({"checkpoint": section})
