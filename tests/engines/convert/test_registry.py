import os
import re
import sys
import uuid
from pathlib import Path

import pytest
import torch

import engines
import engines.convert
from engines.cli import main
from engines.convert import ConversionError, export_checkpoint, import_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*lacks")
GUIDE = (Path(__file__).parents[3] / "docs/migrating.md").read_text().partition("## Adding a format")[2]
NPY = re.search(r"```python\n(.*?)```", GUIDE, re.S)[1]
WEIGHTS = {"a.weight": torch.arange(6.0).view(2, 3), "b/count": torch.tensor(3)}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package, as pip would, into a folder that is on the path already."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    engines.save({"model": WEIGHTS}, "saved")

    def install(source=NPY, name="npy"):
        module = f"format_{uuid.uuid4().hex}"
        (site / f"{module}.py").write_text(source)
        (info := site / f"{module}-1.2.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[zero_ckpt.formats]\n{name} = {module}:FORMAT\n")
        return module

    return install


def test_the_guides_format_works_in_both_directions_from_the_command(install, capsys):
    install()
    os.mkdir("out")
    Path("out/stale.npy").touch()
    assert main(["export", "saved", "out", "--to", "npy", "--dtype", "fp16"]) == 0
    assert main(["import", "out", "run", "--step", "4"]) == 0
    assert "Imported step 4 (npy" in capsys.readouterr().out
    expected = WEIGHTS | {"a.weight": WEIGHTS["a.weight"].half()}
    torch.testing.assert_close(engines.load("run/step-00000004")["model"], expected, rtol=0, atol=0)
    assert engines.convert.EXPORT_FORMATS == ("colossalai", "dcp", "hf", "npy", "peft", "torch")


def test_an_importer_may_give_computed_tensors_and_its_folders_may_be_exportable(install):
    lazily = NPY.replace("torch.from_numpy(np.load(file))", "lazy(torch.from_numpy(np.load(file)))")
    lazily = lazily.replace("read=read", "read=read, exportable=True")
    install(f"import engines\nlazy = lambda t: engines.Computed(t.shape, t.dtype, lambda: t)\n{lazily}")
    export_checkpoint("saved", "out", to="npy")
    export_checkpoint("out", "direct.pt", to="torch")
    torch.testing.assert_close(torch.load("direct.pt")["model"], WEIGHTS, rtol=0, atol=0)


def test_options_that_a_format_does_not_declare_are_refused(install):
    install()
    with pytest.raises(engines.ConfigError, match="prefix applies to colossalai, hf, and not to npy"):
        export_checkpoint("saved", "out", to="npy", prefix="ema")
    with pytest.warns(engines.CheckpointWarning, match="no effect"):
        export_checkpoint("saved", "out", to="npy", max_shard_size="1GB")
    with pytest.raises(engines.ConfigError, match="a folder of NumPy files, to which the option model"):
        import_checkpoint("out", "run", model="ema")
    with pytest.raises(engines.ConfigError, match="Cannot export to 'deepspeed'"):
        export_checkpoint("saved", "other", to="deepspeed")


def test_an_importer_that_gives_no_model_is_named(install):
    install(NPY.replace('{"model": weights}', "weights"))
    export_checkpoint("saved", "out", to="npy")
    with pytest.raises(ConversionError, match='"npy" gave no dict of weights'):
        import_checkpoint("out", "run")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_vendor_library", "absent_vendor_library"),
        ("FORMAT = 0", "is not an engines.convert.Format"),
        ("from engines.convert import Format\nFORMAT = Format()", "has neither"),
    ],
)
def test_a_broken_format_names_its_package_and_harms_no_other(install, source, message):
    package = install(source)
    with pytest.raises(engines.ConfigError, match=f"{package} 1.2.*{message}"):
        export_checkpoint("saved", "out", to="npy")
    export_checkpoint("saved", "out.pt", to="torch")
    with pytest.warns(engines.CheckpointWarning, match=message):
        assert import_checkpoint("out.pt", "run").format == "torch"


def test_an_export_imports_only_its_own_format_and_none_replaces_ours(install):
    module = install()
    export_checkpoint("saved", "out.pt", to="torch")
    assert module not in sys.modules
    install(name="torch")
    with pytest.raises(engines.ConfigError, match="Uninstall all but one"):
        export_checkpoint("saved", "out.pt", to="torch")


def test_a_format_whose_detection_fails_is_named_and_passed_over(install):
    install(
        "from engines.convert import Format, Importer\n"
        "FORMAT = Format(importer=Importer(what='odd', detect=lambda source: 1 / 0, read=print))"
    )
    export_checkpoint("saved", "out.pt", to="torch")
    with pytest.warns(engines.CheckpointWarning, match='"npy" failed to look.*ZeroDivisionError'):
        import_checkpoint("out.pt", "run", step=1)
    torch.testing.assert_close(engines.load("run/step-00000001")["model"], WEIGHTS, rtol=0, atol=0)
