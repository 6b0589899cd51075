import argparse
import copy
import json
import shlex

import pytest
import transformers
import yaml

from engines.cli import main
from engines.cli.arguments import parse
from engines.config import load_config
from engines.config.deepspeed_auto import KEYWORDS, flag_of
from engines.errors import ConfigError
from tests.engines.config.test_deepspeed import FOR_TRAINER

pytestmark = pytest.mark.filterwarnings("ignore::engines.errors.CheckpointWarning")


@pytest.mark.parametrize(
    ("arguments", "precision", "max_norm"),
    [
        ({"bf16": True, "max_grad_norm": 0.3}, "bf16", 0.3),
        ({"fp16_full_eval": True, "max_grad_norm": 0.0}, "fp16", None),
        ({"bf16": False}, "fp32", 1.0),
    ],
)
@pytest.mark.parametrize("document", [FOR_TRAINER, {"zero_optimization": {"stage": 3}}])
def test_arguments_fill_in_auto(document, arguments, precision, max_norm):
    before = copy.deepcopy(document)
    for given in (arguments, argparse.Namespace(**arguments)):
        zero = load_config(document, training_args=given).zero
        assert (zero.stage, zero.precision, zero.max_norm) == (3, precision, max_norm)
    assert document == before


def test_a_trainer_s_own_arguments(tmp_path):
    args = transformers.TrainingArguments(
        tmp_path, bf16=True, use_cpu=True, max_grad_norm=0.5, gradient_accumulation_steps=8
    )
    zero = load_config(FOR_TRAINER, training_args=args).zero
    assert (zero.precision, zero.max_norm) == ("bf16", 0.5)
    with pytest.raises(ConfigError, match=r"bf16.enabled is false, but .*bf16=True.*\n.*max_grad_norm=0.5"):
        load_config(FOR_TRAINER | {"bf16": {"enabled": False}, "gradient_clipping": 1}, training_args=args)


def test_arguments_that_would_do_nothing_are_refused():
    with pytest.raises(ConfigError, match="no such config"):
        load_config({"zero": {"stage": 1}}, training_args={"bf16": True})
    with pytest.raises(ConfigError, match="none of fp16"):
        load_config(FOR_TRAINER, training_args="args.json")


def test_auto_beside_a_chosen_precision_is_off():
    document = FOR_TRAINER | {"bf16": {"enabled": True}, "gradient_clipping": 1}
    assert load_config(document).zero.precision == "bf16"


def test_the_lines_to_paste_work(tmp_path, capsys):
    path = tmp_path / "my ds.json"
    sharding = {"stage": "auto", "offload_param": {"device": "nvme"}}
    path.write_text(json.dumps(FOR_TRAINER | {"zero_optimization": sharding}))
    with pytest.raises(ConfigError) as caught:
        load_config(path, zero={"precision": "fp16"})
    call, command = (line.strip() for line in str(caught.value).splitlines() if line.startswith(" "))
    pasted = eval(call, {"ZeroPlugin": lambda source, **zero: load_config(source, zero=zero)})
    zero = pasted.zero
    assert (zero.precision, zero.max_norm, zero.stage, zero.cpu_offload) == ("fp16", 1.0, 2, True)
    assert main(shlex.split(command)[1:]) == 0
    assert load_config(yaml.safe_load(capsys.readouterr().out)).zero.model_dump() == zero.model_dump()


def test_every_keyword_has_a_flag():
    for keyword in KEYWORDS:
        assert getattr(parse(["config", "ds.json", flag_of(keyword), "x"]), keyword) == "x"
