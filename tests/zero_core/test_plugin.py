"""Setting up: refusals, warnings, blocks, the meta device and memory."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from engines import ConfigError
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import (
    Block,
    Stack,
    adamw,
    assert_close,
    build,
    case,
    compare,
    mlp,
    mse,
    plain,
    plugin,
    reference_steps,
    wrap,
    zero_steps,
)
from zero_core import Plugin, ZeroError, ZeroPlugin, ZeroWarning, topology
from zero_core.sharding.fsdp.blocks import find_units


@pytest.mark.parametrize(("visible", "current", "expected"), [(8, 0, 3), (1, 0, 0), (8, 5, 5)])
def test_which_gpu_a_rank_takes(monkeypatch, visible, current, expected):
    chosen = [current]
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: chosen[-1])
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    topology._choose_device()
    assert chosen[-1] == expected


def test_a_plain_process_needs_no_launcher(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with ZeroPlugin(stage=2) as zero:
        assert isinstance(zero, Plugin)
        assert "cpu" in zero.supports.devices
        assert (zero.rank, zero.world_size, zero.mesh.shape) == (0, 1, (1, 1, 1, 1))
        ZeroPlugin().close()
        net = build().to(zero.device)
        model, optimizer = zero.configure(net, adamw(net))
        model(torch.ones(1, 7)).sum().backward()
        optimizer.step()
        with pytest.raises(ConfigError, match="directory"):
            zero.save(1)
    assert not dist.is_initialized()
    assert not torch.equal(model.full_state_dict()["2.bias"], build()[2].bias)
    with pytest.raises(ZeroError, match="closed"):
        zero.configure(mlp())


def test_a_launch_without_an_address(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ZeroError, match=r"MASTER_ADDR.*torchrun"):
        ZeroPlugin()


@pytest.mark.parametrize(
    "options",
    [
        {"wrap": "Block"},
        {"stage": 3, "overlap_allgather": True},
        {"hysteresis": 5},
        {"master_weights": False},
    ],
)
def test_a_key_with_nothing_to_do_warns(options):
    with pytest.warns(ZeroWarning, match=f"{list(options)[-1]}: no effect"):
        ZeroPlugin(**options).close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stag": 2}, "stage"),
        ({"stage": 4}, "stage"),
        ({"initial_scale": 0.5}, "min_scale"),
        ({"fp8_communication": True, "communication_dtype": "bf16"}, "only one"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ConfigError, match=message):
        ZeroPlugin(**options)


def _refusals():
    def refused(message, model, optimizer=None, **options):
        with pytest.raises(ZeroError, match=message):
            plugin(**options).configure(model, optimizer)

    net = build()
    refused("not in the model", net, adamw(mlp()))
    refused("SparseAdam", net, torch.optim.SparseAdam(net.parameters()))
    refused("plain torch optimizer", net, torch.optim.AdamW)
    refused("eps", net, torch.optim.Adam(net.parameters()), precision="fp16", master_weights=False)
    refused("LBFGS", net, torch.optim.LBFGS(net.parameters()), precision="fp16", stage=0)
    refused("matches no module.*Linear", net, stage=3, wrap="Layer")
    refused("DistributedDataParallel", nn.parallel.DistributedDataParallel(mlp()))
    refused("no shape yet", nn.LazyLinear(3))
    refused("meta device.*stage 3", mlp().to("meta"))
    refused(r"rank 0 has weight as .*\(3, 2\).*rank 1 has .*\(4, 2\)", nn.Linear(2, 3 + dist.get_rank()))
    refused(r"max_norm = 1\.0.*max_norm = 2\.0", mlp(), max_norm=1 + dist.get_rank())
    shared = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    shared[1].weight.data = shared[0].weight.data
    refused("same memory", shared)
    # None of that has harmed the model.
    model, optimizer = plugin().configure(net, adamw(net))
    refused("already", net)
    refused("already", model)
    refused("already", nn.ParameterList([net[0].weight]))
    with pytest.raises(ZeroError, match="limit first"):
        optimizer.clip_grad_norm_(model.parameters(), 1.0)
    loss = mse(model, 0)
    zero_steps(model, optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    reference, reference_optimizer = plain()
    reference_steps(reference, reference_optimizer, [0])
    assert_close(model, reference)
    with pytest.raises(ZeroError, match=r"cannot become torch\.float64"):
        model.double()
    model.module.double()
    with pytest.raises(ZeroError, match=r"float32.*now torch\.float64"):
        optimizer.step()


def test_what_cannot_be_right_is_refused():
    run_ranks(_refusals, 2)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(3, 7), nn.Embedding(3, 7)
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        raise NotImplementedError


class Towers(Tower):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.ModuleList([Block(), Block()])])
        self.encoder, self.decoder = Tower(), Tower()


def _names(model, wrap=None):
    names = {module: name for name, module in model.named_modules()}
    return [sorted(names[unit] for unit in units) for units in find_units(model, wrap)]


def test_blocks_are_found():
    assert _names(Stack()) == [["blocks.0", "blocks.1", "blocks.2"], [""]]
    assert _names(Towers())[0] == [
        *("decoder.layers.0", "decoder.layers.1", "encoder.layers.0", "encoder.layers.1"),
        *("layers.0.0", "layers.0.1"),
    ]
    assert _names(Stack(depth=2), ["blocks.*.up", "head"])[0] == ["blocks.0.up", "blocks.1.up", "head"]
    assert _names(nn.ModuleDict({"a": mlp(), "b": nn.Linear(1, 1)})) == [["a.0", "a.2"], ["a", "b"]]
    tied = Stack()
    tied.blocks[0].up.weight = tied.blocks[1].up.weight
    with pytest.warns(ZeroWarning, match=r"blocks\.0, blocks\.1"):
        assert _names(tied, ["Block"])[0] == ["blocks.2"]


def _holder():
    def loss(model, step, rank, micro):
        parts = getattr(model, "module", model)
        return mse(lambda x: parts["second"](parts["first"](x)), step, rank)

    for stage in (2, 3):
        compare(lambda: nn.ModuleDict({"first": Block(), "second": mlp()}), loss=loss, stage=stage)


def test_one_optimizer_over_models_in_a_holder():
    run_ranks(_holder, 2)


def _meta():
    with torch.device("meta"):
        net = Stack()
    model, optimizer = plugin(stage=3, precision="bf16").configure(net, adamw(net))
    with pytest.raises(ZeroError, match=r"no values yet.*resume"):
        mse(model, 0)
    model.load_state_dict(build(Stack).state_dict())
    _, twin, twin_optimizer = wrap(Stack, stage=3, precision="bf16")
    zero_steps(model, optimizer, range(2)), zero_steps(twin, twin_optimizer, range(2))
    torch.testing.assert_close(model.full_state_dict(), twin.full_state_dict(), atol=0, rtol=0)
    with torch.device("meta"):
        net = mlp()
        net.register_buffer("table", torch.ones(2), persistent=False)
    with pytest.raises(ZeroError, match=r"table.*not persistent"):
        plugin(stage=3).configure(net)


@pytest.mark.parametrize("world", [1, 2])
def test_a_model_on_the_meta_device(world):
    run_ranks(_meta, world)


def deep():
    return nn.Sequential(nn.Linear(7, 128), *(nn.Linear(128, 128) for _ in range(24)), nn.Linear(128, 5))


def _memory():
    count, bucket = sum(p.numel() for p in deep().parameters()), 34_000
    for stage, formula in enumerate((16, 4 + 12 / 4, 2 + 14 / 4, 16 / 4)):
        with case(stage):
            _, model, optimizer = wrap(deep, stage=stage, precision="bf16", reduce_bucket_size=bucket)
            zero_steps(model, optimizer, [0])
            mse(model, 1).backward()
            assert sum(model.memory().values()) <= 1.1 * formula * count + 2 * bucket


def test_memory_follows_the_formula():
    run_ranks(_memory, 4)


def _whole_gradients_alive(stage, **options):
    def make():
        net = deep()
        net[-1].unused = nn.Parameter(torch.ones(3))
        return net

    _, model, optimizer = wrap(make, stage=stage, reduce_bucket_size=67_000, **options)
    seen = []

    def count(_):
        waiting = sum(slot.local is not None for slot in model._sharding.slots) // 2
        seen.append(waiting + len(model._sharding._reducer._flying))

    model.module[0].weight.register_hook(count)
    zero_steps(model, optimizer, [0])
    return seen[0]


def _freeing():
    assert _whole_gradients_alive(2) <= 3
    assert _whole_gradients_alive(2, overlap_communication=False) >= 24


def test_stage_two_frees_gradients_during_backward():
    run_ranks(_freeing, 2)
