import sys
import uuid

import pytest

from engines import entry_points, registry
from engines.config import Size, WriterConfig, load_config
from engines.engine import EngineOptions
from engines.errors import ConfigError, EngineNotFound
from engines.registry import engine_options, installed_engines, load_engine

GOOD = '''
from typing import Literal
from engines.engine import Engine, EngineOptions

class Toy(Engine):
    """Writes slowly."""

    api_version = 1

    class Options(EngineOptions):
        speed: int = 3
        """How fast."""
        mode: Literal["safe", "risky"] = "safe"

    def write(self, snapshot, ticket): ...
'''


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package, as pip would, into a folder that is on the path already."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, source=GOOD, names=("toy",)):
        module = f"toy_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(source)
        folder = tmp_path / f"{package.replace('-', '_')}-1.2.dist-info"
        folder.mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        points = "".join(f"{name} = {module}:Toy\n" for name in names)
        (folder / "entry_points.txt").write_text(f"[zero_ckpt.engines]\n{points}")
        return module

    return install


def listed(name):
    return [engine for engine in installed_engines() if engine.name == name]


def test_the_built_ins_come_by_entry_point():
    for name in ("torch", "fast", "pinned", "decoupled"):
        (engine,) = listed(name)
        assert (engine.package, engine.error) == ("zero-ckpt", None)


def test_an_install_or_a_reinstall_is_seen_at_once(install):
    with pytest.raises(EngineNotFound):
        load_engine("toy")
    for _ in range(2):
        module = install("toy-pack", names=["Toy"])
        assert load_engine("TOY").__module__ == module


def test_only_the_chosen_engine_is_imported(install):
    chosen, other = install("toy-pack"), install("other-pack", names=["other"])
    load_engine("toy")
    assert chosen in sys.modules and other not in sys.modules


def test_an_engine_is_listed_with_its_package_and_options(install):
    install("toy-pack")
    (engine,) = listed("toy")
    assert (engine.package, engine.version, engine.summary) == ("toy-pack", "1.2", "Writes slowly.")
    assert engine.options["speed"] == registry.OptionInfo(3, False, "How fast.")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_vendor_library", "ModuleNotFoundError.*absent_vendor_library"),
        ("assert False, 'no GPU'", "AssertionError: no GPU"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def (", "SyntaxError"),
        ("", "AttributeError"),
        ("Toy = 0", "not a subclass"),
        (
            GOOD.replace("api_version = 1", "api_version = 2"),
            "API version 2, but this is 1. Upgrade zero-ckpt",
        ),
        (GOOD.replace("api_version = 1", ""), "declares no api_version"),
        (GOOD.replace("def write", "def wrote"), "does not implement write"),
        (GOOD.replace("(EngineOptions)", ""), "`Options` that is not"),
    ],
)
def test_a_broken_engine_names_its_package_and_harms_no_other(install, source, message):
    install("toy-pack", source)
    install("other-pack", names=["other"])
    with pytest.raises(EngineNotFound, match=f"toy-pack 1.2.*{message}") as caught:
        load_engine("toy")
    assert load_engine("other").api_version == 1
    assert [engine.error for engine in listed("toy")] == [str(caught.value)]


@pytest.mark.parametrize("second", [GOOD, "raise ImportError"])
def test_a_duplicate_is_an_error_even_if_it_is_broken_or_not_adjacent(install, second):
    install("a-pack", names=["toy", "between"])
    install("b-pack", second, names=["between2", "toy"])
    with pytest.raises(EngineNotFound, match=r"a-pack 1\.2 and b-pack 1\.2"):
        load_engine("toy")
    assert sorted(engine.package for engine in listed("toy") if engine.error) == ["a-pack", "b-pack"]
    assert load_engine("between").api_version == 1


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("decupled", 'Did you mean "decoupled"'),
        ("nebula", "It comes with the add-on zero-ckpt-nebula"),
        ("datastates", "It comes with the add-on zero-ckpt-datastates"),
        ("nebla", 'Did you mean "nebula", which comes with the add-on zero-ckpt-nebula'),
    ],
)
def test_a_missing_engine_says_what_to_do(monkeypatch, name, hint):
    own = [
        point
        for point in entry_points.entry_points(group=entry_points.ENGINES_GROUP)
        if point.dist.name == "zero-ckpt"
    ]
    monkeypatch.setattr(entry_points, "entry_points", lambda group: own)
    with pytest.raises(EngineNotFound, match=f"Installed: decoupled, fast, pinned, torch. {hint}"):
        load_engine(name)


def test_options_are_read_as_people_write_them(install):
    install("toy-pack")
    options = engine_options(load_engine("toy"), WriterConfig(type="toy", speed="1e2", mode="Risky"))
    assert (options.speed, options.mode) == (100, "risky")
    assert engine_options(load_engine("fast"), WriterConfig(io_buffer_size="8MiB")).io_buffer_size == 8 << 20


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        ("{io_thread: 2}", 'io_thread is not an option of the fast engine. Did you mean "io_threads"'),
        ("{typ: pinned}", 'Did you mean "type"'),
        ("{io_threads: true}", "io_threads must be a number"),
        ("{io_threads: 0}", "io_threads is 0, but it must be greater"),
        ("{io_buffer_size: lots}", "must be a whole number of bytes"),
        ("{type: torch, io_threads: 2}", "It has no options"),
    ],
)
def test_a_mistake_in_the_options_names_the_file(tmp_path, writer, message):
    (tmp_path / "train.yaml").write_text(f"checkpoint:\n  writer: {writer}")
    writer = load_config(load_config(tmp_path / "train.yaml")).checkpoint.writer
    with pytest.raises(ConfigError, match=f"train.yaml: checkpoint.writer.*{message}"):
        engine_options(load_engine(writer.type), writer)


def test_an_options_default_is_parsed_like_a_users_value():
    class Options(EngineOptions):
        chunk: Size = "1MiB"

    assert Options().chunk == 1 << 20
