"""What the import contracts cannot see, since they leave out imports under TYPE_CHECKING."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph("engines", "zero_core", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_modules_import_each_other(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_zero_core_takes_even_its_types_from_one_module(imports):
    library = [name for name in imports if name.startswith("zero_core") and ".bench" not in name]
    used = {used for name in library for used in imports[name] if used.startswith("engines")}
    assert used == {"engines.sharding_api"}


def test_every_package_says_what_it_is_for():
    packages = [path for top in ("engines", "zero_core") for path in (ROOT / top).rglob("__init__.py")]
    assert [path for path in packages if not ast.get_docstring(ast.parse(path.read_text()))] == []
