import json

import pytest

from engines.bench import command
from engines.bench.harness.report import Row
from engines.bench.suites.zero_stages import check_losses
from zero_core.bench.command import main


@pytest.mark.slow
def test_all_train_alike_and_their_traffic_is_counted(capfd):
    names = ["zero-1", "zero-2", "zero-3", "ddp", "fsdp2"]
    small = ["--layers", "2", "--width", "64", "--vocabulary", "256", "--rounds", "2"]
    assert main([*small, "--device", "cpu", "--contenders", ",".join(names), "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    rows = {row["name"]: row["values"] for row in report["rows"]}
    assert list(rows) == names
    parameters = 2 * (12 * 64**2 + 13 * 64) + (256 + 1024 + 2) * 64
    # An all-reduce on two ranks sends each gradient byte once.
    assert rows["ddp"]["sent"] == pytest.approx(4 * parameters, rel=0.1)
    assert rows["zero-2"]["formula"] == (4 + 12 / 2) * parameters
    assert all({"step", "peak_memory", "held_memory"} <= values.keys() for values in rows.values())
    assert [target["bound"] for target in report["targets"][:3]] == [1.05, 1.05, 0.85]


def test_a_contender_with_another_loss_fails():
    losses = {"zero-1": [5.0, 4.1], "zero-2": [5.0, 4.0], "ddp": [5.0, 4.0]}
    rows = [Row(name, "peer", samples={"loss": values}) for name, values in losses.items()]
    assert check_losses(rows) == "ddp"
    assert [row.error for row in rows] == ["its loss is 4.10000 where ddp's is 4.00000", None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--contenders", "zero-4"], "zero-3"),
        (["--ranks", "1", "--device", "cpu"], "2 or more"),
        (["--device", "cuda", "--ranks", "999"], "GPU"),
        (["--option", "stage=2"], "KEY=VALUE"),
        (["--option", "reduce_bucket_size=lots"], "reduce_bucket_size"),
    ],
)
def test_bad_input_is_refused(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert command.main(["--zero", *arguments]) == 2
    assert message in capsys.readouterr().err
