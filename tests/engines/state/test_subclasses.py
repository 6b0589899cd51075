"""Tensor subclasses, ShardedTensor and FSDP1: a resumed run must go on as the one that was saved does."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import engines
from engines.convert import ConversionError, export_checkpoint
from engines.testing import run_ranks
from zero_core import ZeroPlugin

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # torchao compiles its step.


def network(seed, quantized=None):
    from torchao import quantization
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 32), nn.Tanh(), nn.Linear(32, 4))
    if quantized == "nf4":
        model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach()), requires_grad=False)
    elif quantized:
        quantization.quantize_(model[0].requires_grad_(False), getattr(quantization, quantized)())
    return model


def optimizer_for(model, name):
    from torchao import optim

    return getattr(optim, name, torch.optim.AdamW)(
        [p for p in model.parameters() if p.requires_grad], lr=0.01
    )


def train(model, optimizer, steps, width=64):
    rank, losses = dist.get_rank() if dist.is_initialized() else 0, []
    for step in steps:
        inputs = torch.randn(4, width, generator=torch.Generator().manual_seed(10 * step + rank))
        (loss := model(inputs).float().square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def resumes(folder, start, *, stepped=False, width=64, **options):
    first, second = start(0), start(1)
    train(*first.values(), range(2), width)
    train(*second.values(), range(stepped), width)
    with engines.Checkpointer(folder, **options) as checkpointer:
        checkpointer.save(2, first)
        expected = train(*first.values(), range(2, 5), width)
        assert checkpointer.resume(second) == 2
    assert train(*second.values(), range(2, 5), width) == expected


def plain(optimizer, quantized=None):
    return lambda seed: {
        "model": (model := network(seed, quantized)),
        "optimizer": optimizer_for(model, optimizer),
    }


def _in_one_process(folder):
    for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8"):
        resumes(folder / name, plain(name), writer="pinned", snapshot="lazy")
        resumes(folder / f"{name}-stepped", plain(name), stepped=True)
    for config in ("Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"):
        resumes(folder / config, plain("AdamW", config))

    saved = engines.load(path := folder / "AdamW8bit/step-00000002")["optimizer"]["state"]["0.weight"]
    assert list(saved["exp_avg"]) == ["codes", "scale", "qmap"]
    export_checkpoint(path, folder / "out.pt", to="torch")
    exported = torch.load(folder / "out.pt", weights_only=True)["optimizer"]["state"]["0.weight"]
    assert torch.equal(exported["exp_avg"]["codes"], saved["exp_avg"]["codes"])

    export_checkpoint(folder / "Int8WeightOnlyConfig", folder / "int8.pt", to="torch", dtype="bf16")
    exported = torch.load(folder / "int8.pt", weights_only=True)["model"]
    assert (exported["0.weight"]["scale"].dtype, exported["2.weight"].dtype) == (
        torch.float32,
        torch.bfloat16,
    )
    with pytest.raises(ConversionError, match=r"0\.weight: stored as tensor subclasses"):
        export_checkpoint(folder / "Int8WeightOnlyConfig", folder / "hf", to="hf")

    with engines.FolderWriter() as writer:
        first, second = (network(seed, "nf4") for seed in (0, 1))
        writer.save({"model": first, "bare": first[0].weight}, folder / "nf4")
        writer.load({"model": second}, folder / "nf4")
        writer.load(fresh := {"bare": None}, folder / "nf4")
        for loaded in (second[0].weight, fresh["bare"]):
            assert torch.equal(loaded.get_original_weight(), first[0].weight.get_original_weight())
        other = network(1, "Float8WeightOnlyConfig")
        before = other[2].weight.clone()
        with pytest.raises(engines.StateMismatch, match=r"0\.weight: Float8Tensor here.*Int8Tensor"):
            writer.load({"model": other}, folder / "Int8WeightOnlyConfig/step-00000002")
        assert torch.equal(other[2].weight, before)

    with engines.Checkpointer(folder / "adapter", trainable_only=True) as checkpointer:
        path = checkpointer.save(1, {"model": network(0, "Int8WeightOnlyConfig")}).path
        checkpointer.resume({"model": network(0, "Int8WeightOnlyConfig")})
        with pytest.raises(engines.StateMismatch):
            checkpointer.resume({"model": network(1, "Int8WeightOnlyConfig")})
    with engines.open_checkpoint(path) as checkpoint:
        assert "model/0.weight/qdata" in checkpoint.omitted


def test_torchao_in_one_process(tmp_path):
    run_ranks(_in_one_process, 1, tmp_path)


def under_zero(folder, stage, precision, optimizer, quantized=None, seeds=(0, 1)):
    losses = []
    for seed in seeds:
        with ZeroPlugin(stage=stage, precision=precision, checkpoint={"directory": str(folder)}) as zero:
            model, wrapped = zero.configure(net := network(seed, quantized), optimizer_for(net, optimizer))
            if not zero.resume():
                train(model, wrapped, range(2))
                zero.save(2)
            whole = wrapped.state_dict()
            moment = whole["state"][0]["exp_avg"].dequantize().tolist()
            wrapped.load_state_dict(whole)
            losses.append(train(model, wrapped, range(2, 5)))
    assert losses[0] == losses[-1]
    return moment


def fsdp2(seed):
    model = torch.distributed.fsdp.fully_shard(network(seed), mesh=dist.init_device_mesh("cpu", (2,)))
    return {"model": model, "optimizer": optimizer_for(model, "AdamW8bit")}


def _on_two_ranks(folder):
    resumes(folder / "fsdp2", fsdp2)
    resumes(folder / "fsdp2-stepped", fsdp2, stepped=True)
    for stage in range(4):
        for precision in ("fp32", "bf16"):
            under_zero(
                folder / f"int8-{stage}-{precision}", stage, precision, "AdamW", "Int8WeightOnlyConfig"
            )
    under_zero(folder / "4bit", 1, "bf16", "AdamW4bit")
    under_zero(folder / "fp8", 0, "fp32", "AdamWFp8")
    return under_zero(folder / "8bit", 2, "fp32", "AdamW8bit")


def _on_one_rank(folder):
    with (
        engines.Checkpointer(folder / "fsdp2") as checkpointer,
        pytest.raises(engines.StateMismatch, match="shards of OptimState8bit cannot be cut anew"),
    ):
        checkpointer.resume(plain("AdamW8bit")(0))
    return under_zero(folder / "8bit", 1, "fp32", "AdamW8bit", seeds=[2])


@pytest.mark.slow
def test_torchao_under_zero_and_fsdp2(tmp_path):
    saved = run_ranks(_on_two_ranks, 2, tmp_path)[0]
    assert saved and run_ranks(_on_one_rank, 1, tmp_path) == [saved]


def _fsdp1(folder):
    from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

    def starter(kind, config=None, **options):
        def start(seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 1))
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType[f"{kind}_STATE_DICT"], config)
            return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

        return start

    for kind in ("FULL", "SHARDED"):
        for original in (False, True):
            resumes(folder / f"{kind}-{original}", starter(kind, use_orig_params=original), width=8)
    for start in (starter("FULL", FullStateDictConfig(rank0_only=True)), starter("LOCAL")):
        with pytest.raises(engines.SaveFailed, match="FullyShardedDataParallel"):
            resumes(folder / "refused", start, width=8)

    first, second = (starter("SHARDED")(seed)["model"].state_dict() for seed in (0, 1))
    with engines.FolderWriter(collective=True) as writer:
        writer.save(first, folder / "bare")
        writer.load(second, folder / "bare")
    for key, tensor in first.items():
        for ours, theirs in zip(tensor.local_shards(), second[key].local_shards(), strict=True):
            assert torch.equal(ours.tensor, theirs.tensor)


def test_fsdp1_and_sharded_tensors(tmp_path):
    run_ranks(_fsdp1, 2, tmp_path)
    torch.manual_seed(0)
    assert torch.equal(engines.load(tmp_path / "bare")["0.weight"], nn.Linear(8, 13).weight)
