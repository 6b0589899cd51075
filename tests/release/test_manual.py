"""The manual quotes what the code says, and the API reference has something to say of every name."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def messages():
    for pattern in ("engines/**/*.py", "zero_core/**/*.py", "plugins/*/zero_ckpt_*/*.py"):
        for file in ROOT.glob(pattern):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    yield node.value
                elif isinstance(node, ast.ClassDef):
                    yield node.name


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs" / "troubleshooting.md").read_text().partition("## No message")[0]
    quoted = re.findall(r"^\| `(.*?)` \|", page, re.M)
    known = "\n".join([*messages(), "No space left on device"])
    assert len(quoted) > 30
    assert [text for text in quoted if not all(part.strip() in known for part in text.split("..."))] == []


@pytest.mark.parametrize("package", ["engines", "engines.convert", "engines.sdk", "zero_core"])
def test_public_classes_and_functions_have_docstrings(package):
    module = importlib.import_module(package)
    public = {name: getattr(module, name) for name in module.__all__}
    described = [
        name for name, value in public.items() if inspect.isclass(value) or inspect.isfunction(value)
    ]
    assert described
    # A dataclass without a docstring is given its signature for one.
    assert [name for name in described if (public[name].__doc__ or f"{name}(").startswith(f"{name}(")] == []
