import json
import warnings

import pytest

from engines.config import load_config
from engines.errors import CheckpointWarning, ConfigError
from engines.registry import engine_options, load_engine

pytestmark = pytest.mark.filterwarnings("error::engines.errors.CheckpointWarning")

NEBULA = {"enabled": True, "persistent_storage_path": "/store", "persistent_time_interval": 5}
FOR_TRAINER = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 3},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "overlap_comm": False,
        "reduce_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}


def load(document, **keywords):
    return load_config({"gradient_clipping": 0} | document, **keywords)


def test_a_whole_file(tmp_path):
    path = tmp_path / "ds.json"
    document = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e6},
        "bf16": {"enabled": True},
        "fp16": {"enabled": False, "loss_scale": 8},
        "gradient_clipping": 0.5,
        "communication_data_type": "FP32",
        "checkpoint": {"writer": {"type": "FAST", "decoupled": True, "data_parallel": "Machine"}},
    }
    path.write_text(json.dumps(document))
    zero = {"stage": 2, "precision": "bf16", "max_norm": 0.5, "communication_dtype": "fp32"}
    assert load_config(path, checkpoint={"directory": "out"}) == load_config(
        zero=zero | {"reduce_bucket_size": 10_000_000},
        checkpoint={"directory": "out", "writer": "decoupled", "data_parallel": "machine"},
    )


def test_the_defaults_are_deepspeeds():
    config = load({})
    assert (config.zero.stage, config.zero.precision, config.zero.max_norm) == (0, "fp32", None)
    assert (config.checkpoint.writer.type, config.checkpoint.fallback) == ("torch", None)
    assert load({"zero_optimization": True}).zero.stage == 1
    assert load({"bfloat16": {"enabled": True}}).zero.precision == "bf16"
    with pytest.warns(CheckpointWarning, match="nothing is clipped"):
        assert load_config({"zero_optimization": {"stage": 1}}).zero.max_norm is None


@pytest.mark.parametrize(
    ("writer", "engine", "options"),
    [
        ({}, "fast", {}),
        ({"type": "Python"}, "torch", {}),
        ({"type": "python", "decoupled": True}, "decoupled", {}),
        ({"io_buffer_size": 64 << 20}, "fast", {"io_threads": 2, "io_buffer_size": 32 << 20}),
        (
            {"io_buffer_size": 8e6, "io_buffer_double": False},
            "fast",
            {"io_threads": 1, "io_buffer_size": 8e6},
        ),
    ],
)
def test_writers(writer, engine, options):
    got = load({"checkpoint": {"writer": writer}}).checkpoint.writer
    assert (got.type, got.options) == (engine, options)
    assert engine_options(load_engine(engine), got).model_dump(exclude_unset=True) == options


def test_a_writer_type_alone_tells_the_dialect():
    assert load_config({"checkpoint": {"writer": {"type": "python"}}}).checkpoint.writer.type == "torch"
    assert load_config({"checkpoint": {"writer": {"type": "fast"}}}).zero.stage == 1


def test_add_ons_and_their_precedence():
    document = {"checkpoint": {"writer": {}}, "nebula": NEBULA, "datastates_ckpt": {"host_cache_size": 0.5}}
    with pytest.warns(CheckpointWarning, match="no effect here: nebula, datastates_ckpt"):
        first = load(document).checkpoint
    assert (first.writer.type, first.fallback, first.directory) == ("fast", None, None)

    document["checkpoint"] = {"writer": None}
    with pytest.warns(CheckpointWarning, match="no effect here: datastates_ckpt"):
        second = load(document).checkpoint
    assert (second.writer.type, second.fallback, second.directory) == ("nebula", "torch", "/store")
    assert second.writer.options == {"persistent_time_interval": 5, "num_of_version_in_retention": 2}
    assert second.keep_last is None

    document["nebula"] = NEBULA | {"enabled": False}
    third = load(document).checkpoint
    assert (third.writer.type, third.fallback) == ("datastates", "torch")
    assert third.writer.options == {"host_cache_size": 512 << 20}

    for value, engine in [({}, "datastates"), (True, "datastates"), (None, "datastates"), (False, "torch")]:
        assert load({"datastates_ckpt": value}).checkpoint.writer.type == engine


def test_loss_scales():
    def scales(**fp16):
        zero = load({"fp16": {"enabled": True, **fp16}}).zero
        return zero.min_scale, zero.initial_scale, zero.max_scale, zero.growth_interval

    assert scales() == (1, 2**16, 2**32, 1000)
    assert scales(loss_scale=128) == (128, 128, 128, 1000)
    assert scales(initial_scale_power=34, min_loss_scale=4, loss_scale_window=50) == (4, 2**34, 2**34, 50)
    assert scales(initial_scale_power=0)[1] == 1


def test_auto_is_an_error_until_keywords_settle_it():
    with pytest.raises(ConfigError) as caught:
        load_config(FOR_TRAINER)
    assert [line.split()[0] for line in str(caught.value).splitlines()[:3]] == [
        "fp16.enabled",
        "bf16.enabled",
        "gradient_clipping",
    ]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        zero = load_config(FOR_TRAINER, zero={"precision": "float16", "max_norm": None}).zero
    assert (zero.stage, zero.precision, zero.initial_scale, zero.hysteresis) == (3, "fp16", 4096, 3)
    assert zero.cpu_offload and not zero.overlap_communication and zero.max_norm is None
    (warning,) = said
    for key in (
        "optimizer",
        "train_batch_size",
        "pin_memory",
        "stage3_max_live_parameters",
        "reduce_bucket_size",
    ):
        assert key in str(warning.message)


def test_a_checkpointer_leaves_the_training_keys_to_deepspeed():
    document = FOR_TRAINER | {"gradient_accumulation_steps": 4, "checkpoint": {"writer": {"decoupled": True}}}
    assert load_config(document, training=False).checkpoint.writer.type == "decoupled"


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"zero": {"stage": 1}}, r"mixes DeepSpeed's keys \(gradient_clipping\) with zero-ckpt's \(zero\)"),
        ({"checkpoint": {"directory": "a"}}, "mixes.*checkpoint.directory"),
        ({"checkpoint": {"writer": "fast"}}, "mixes"),
        ({"checkpoint": {"writer": {"type": "pinned"}}}, "mixes"),
        ({"checkpoint": {"writer": {"type": "mock"}}}, "would write no checkpoints"),
        ({"checkpoint": {"writer": {"type": "fsat"}}}, 'Did you mean "fast"'),
        ({"checkpoint": {"writer": {"decouple": True}}}, 'Did you mean "decoupled"'),
        ({"gradient_cliping": 1}, 'Did you mean "gradient_clipping"'),
        ({"gradient_clipping": -1}, "gradient_clipping is -1, but it must be greater"),
        ({"gradient_accumulation_steps": 4}, "would change results"),
        ({"gradient_allreduce_op": "sum"}, "averaged here"),
        ({"zero_optimization": {"stgae": 2}}, 'zero_optimization.stgae.*Did you mean "stage"'),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage is 4"),
        ({"zero_optimization": {"stage": "auto"}}, "keyword stage"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "would change results"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "host memory only"),
        ({"zero_optimization": {"offload_optimizer": {"devise": "cpu"}}}, 'Did you mean "device"'),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": {"enabled": True, "consecutive_hysteresis": True}}, "when the scale falls"),
        ({"bf16": True}, "bf16 is true, but it must be a mapping"),
        ({"bf16": {"enable": True}}, 'Did you mean "enabled"'),
        ({"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}, "one dtype"),
        ({"data_types": {"grad_accum_dtype": "fp16"}}, "would change results"),
        ({"torch_autocast": {"enabled": True}}, "keyword precision"),
        (
            {"compression_training": {"row_pruning": {"shared_parameters": {"enabled": True}}}},
            "change results",
        ),
        ({"tensor_parallel": {"autotp_size": 2}}, r"(?s)keyword tp_size.*tp_size=2"),
        ({"nebula": NEBULA | {"nebula_load_path": "/other"}}, "one directory"),
        ({"datastates_ckpt": {"host_cache_size": 1 << 30}}, "host_cache_size is 1073741824"),
    ],
)
def test_what_is_refused(document, message):
    with pytest.raises(ConfigError, match=message):
        load(document)


def test_features_that_are_switched_off_are_no_error():
    off = {"row_pruning": {"shared_parameters": {"enabled": False}, "different_groups": {"a": {"b": 1}}}}
    document = {"amp": {"enabled": False}, "compression_training": off}
    assert (
        load(document | {"zero_optimization": {"stage": 3, "zero_quantized_weights": False}}).zero.stage == 3
    )
