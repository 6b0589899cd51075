"""Plans, splits, precision, generators and refusals, on small models of our own."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

import engines
from engines.testing.ranks import run_ranks
from tests.zero_core.reference import Block, adamw, assert_close, assert_equal, build, case, plugin, sgd
from zero_core import ZeroError, ZeroWarning

PLAN = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}


class Net(nn.Module):
    """`gain` is on every stage, and the head is tied to the first layer."""

    def __init__(self, dropout=0.0, recompute=False):
        super().__init__()
        self.first, self.gain = nn.Linear(7, 7), nn.Parameter(torch.tensor(1.5))
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        for block in self.blocks:
            block.up, block.down = nn.Linear(7, 6), nn.Linear(6, 7)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(7, 7)
        self.head.weight, self.recompute = self.first.weight, recompute

    def forward(self, x):
        x = self.first(x) * self.gain
        for block in self.blocks:
            x = self.drop(x)
            x = (
                torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
                if self.recompute
                else block(x)
            )
        return self.head(x * self.gain)


def _batch(step, zero=None, rows=8):
    x, y = torch.randn(2, rows, 7, generator=torch.Generator().manual_seed(step))
    return (
        (x, y) if zero is None else (x[zero.data_rank :: zero.data_size], y[zero.data_rank :: zero.data_size])
    )


def _mse(output, target):
    return F.mse_loss(output.float(), target)


def _wrap(make_model=Net, make_optimizer=adamw, tp_plan=None, pipeline=None, **options):
    zero = plugin(**options)
    model = build(make_model, zero.rank)
    tp_plan = PLAN if tp_plan is None and options.get("tp_size") else tp_plan
    return (zero, *zero.configure(model, make_optimizer(model), tp_plan=tp_plan, pipeline=pipeline))


def _steps(zero, optimizer, steps):
    for step in steps:
        zero.pipeline_step(_batch(step, zero), _mse)
        optimizer.step()
        optimizer.zero_grad()


def _compare(make_model=Net, make_optimizer=adamw, *, tolerance=1e-5, passes=1, micro_batches=4, **options):
    with case(make_model, make_optimizer, options):
        zero, model, optimizer = _wrap(make_model, make_optimizer, max_norm=0.5, **options)
        reference = build(make_model)
        plain = make_optimizer(reference)
        close = partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance, check_dtype=False)
        for step in range(2):
            for number in range(passes):
                x, y = _batch(step + 10 * number)
                _mse(reference(x), y).backward()
                own = _batch(step + 10 * number, zero)
                with zero.no_sync() if number < passes - 1 else nullcontext():
                    loss = zero.pipeline_step(own, _mse, micro_batches=micro_batches)
                close(loss, _mse(reference(own[0]), own[1]))
            grads = {name: p.grad for name, p in reference.named_parameters() if p.grad is not None}
            close(model.full_grads(), grads)
            norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5, options.get("norm_type", 2.0))
            for each in (optimizer, plain):
                each.step()
                each.zero_grad()
            close(optimizer.grad_norm, norm.item())
        assert_close(model, reference, tolerance)
        with torch.no_grad():
            loss = zero.pipeline_step(own, _mse, micro_batches=micro_batches)
            close(loss, _mse(reference(own[0]), own[1]))
        assert not model.full_grads()
        return zero, model, optimizer, reference, plain


def _frozen_start():
    model = Net()
    for part in (model.first, model.gain, *model.blocks[:2]):
        part.requires_grad_(False)
    return model


def _pipelines():
    _compare(pp_size=4, passes=2)
    _compare(pp_size=4, micro_batches=3, stage=0)
    _compare(partial(Net, recompute=True), pp_size=2, pipeline=["blocks.3"], norm_type=float("inf"))
    _compare(_frozen_start, pp_size=2)
    _compare(Net, lambda model: torch.optim.Adafactor(model.parameters()), pp_size=2)
    _compare(stage=3)
    _compare(
        lambda: nn.Sequential(nn.Linear(7, 9), nn.ReLU(True), nn.Linear(9, 7)), pp_size=2, pipeline=["1"]
    )


def _plans():
    # A tie whose two modules are split in different ways, and one of which only one module is split.
    ends = {"first": "colwise_gather_output", "head": ColwiseParallel(output_layouts=Replicate())}
    _compare(tp_size=2, tp_plan=PLAN | ends, stage=3, wrap=["up", "Block"])
    _compare(tp_size=2, tp_plan={"head": "colwise_gather_output"}, pp_size=2)
    _compare(
        Net, lambda m: torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.1), tp_size=2, stage=2
    )
    rows = {
        "0": ColwiseParallel(output_layouts=Shard(0)),
        "1": SequenceParallel(sequence_dim=0),
        "2": ColwiseParallel(input_layouts=Shard(0), output_layouts=Replicate()),
    }
    layers = lambda: nn.Sequential(nn.Linear(7, 6), nn.LayerNorm(6), nn.Linear(6, 7))  # noqa: E731
    _compare(layers, tp_size=2, tp_plan=rows, micro_batches=1)
    # Three outputs on four ranks leave the last with nothing.
    narrow = lambda: nn.Sequential(nn.Linear(7, 3), nn.Linear(3, 7))  # noqa: E731
    _compare(narrow, tp_size=4, tp_plan={"0": "colwise_gather_output"})


def _whole_state_dicts():
    for layout in ({"tp_size": 2, "pp_size": 2}, {"tp_size": 2, "stage": 3}):
        *_, reference, plain = _compare(**layout)
        _, model, optimizer = _wrap(**layout, precision="bf16")
        model.load_state_dict(reference.state_dict())
        optimizer.load_state_dict(plain.state_dict())
        assert_equal(model.full_state_dict(), dict(reference.state_dict()))
        assert_equal(optimizer.state_dict()["state"], plain.state_dict()["state"])
        assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


def _half_precision():
    _compare(Net, sgd, tp_size=2, pp_size=2, precision="bf16", tolerance=0.08)
    fp16 = {"precision": "fp16", "initial_scale": 64.0, "hysteresis": 1}
    zero, model, optimizer, *_ = _compare(Net, sgd, tp_size=2, pp_size=2, tolerance=0.01, **fp16)
    before = model.full_state_dict()
    # An overflow in one share of one stage makes every rank skip the step.
    if zero.rank == 3:
        dict(model.named_parameters())["blocks.3.up.weight"].register_hook(lambda grad: grad * torch.inf)
    _steps(zero, optimizer, [5])
    assert (optimizer.step_was_skipped, optimizer.loss_scale) == (True, 32.0)
    assert_equal(model.full_state_dict(), before)


def _exact_resume(folder):
    """With dropout, a loader, and a save that is copied behind the next step."""
    dataset = list(zip(*_batch(0, rows=40), strict=True))

    def run(name, stop, **layout):
        checkpoint = {"directory": folder / name, "writer": "pinned"}
        zero, model, optimizer = _wrap(partial(Net, 0.2), precision="bf16", checkpoint=checkpoint, **layout)
        with zero:
            loader = zero.prepare_dataloader(dataset, batch_size=4, shuffle=True)
            for step, batch in enumerate(loader, zero.resume() + 1):
                zero.pipeline_step(batch, _mse, micro_batches=2)
                optimizer.step()
                optimizer.zero_grad()
                if step == 2:
                    zero.save(step)
                if step == stop:
                    break
            held = [None] * 4
            dist.all_gather_object(held, (model.module.gain.detach().clone(), batch[0]))
            for rank, (gain, rows) in enumerate(held):
                assert_equal(gain, held[0][0])
                peer = zero.data_size == 1 or rank % 2 == zero.data_rank
                assert torch.equal(rows, batch[0]) == peer
            return model.full_state_dict()

    for name, layout in (("3d", {"tp_size": 2, "pp_size": 2}), ("pp", {"pp_size": 2})):
        assert_equal(run(name, 4, **layout), run(name, 4, **layout))


def _uneven_shares(folder):
    """They must not move the cuts in the weights that every tensor-parallel rank has whole."""
    layers = lambda: nn.Sequential(nn.Linear(7, 33), nn.Linear(33, 7))  # noqa: E731
    split = {"tp_size": 2, "tp_plan": {"0": "colwise_gather_output"}, "reduce_bucket_size": 2**20}
    zero, model, *_ = _compare(layers, checkpoint={"directory": folder}, **split)
    with zero:
        zero.save(1).wait()
        assert_equal(engines.load(folder / "step-00000001")["model"], model.full_state_dict())


class Counter(torch.utils.data.IterableDataset):
    """Counts up from 100 times its shard, and knows its own position."""

    def __init__(self, shard):
        self.next = 100 * shard

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def _streams(folder):
    """Rank 1 reads shard 0 in one layout and shard 1 in the other."""
    for step, size in enumerate(("tp_size", "pp_size")):
        zero, *_ = _wrap(checkpoint={"directory": folder}, **{size: 2})
        with zero:
            loader = zero.prepare_dataloader(Counter(zero.data_rank), batch_size=1, sharded=True)
            zero.resume()
            assert next(iter(loader)).item() == 100 * zero.data_rank + step + 1
            zero.save(step + 1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, 7, 7))

    def forward(self, x):
        if not isinstance(self.experts, DTensor):
            return (x @ self.experts).tanh().sum(0)
        own = (x @ self.experts.to_local()).tanh().sum(0)
        return DTensor.from_local(own, self.experts.device_mesh, [Partial()]).full_tensor()


def _experts(folder):
    zero, model, reference = (
        plugin(tp_size=2, checkpoint={"directory": folder}),
        build(Experts),
        build(Experts),
    )
    model.experts = nn.Parameter(distribute_tensor(model.experts.detach(), zero.mesh["tp"], [Shard(0)]))
    model, optimizer = zero.configure(model, adamw(model))
    _steps(zero, optimizer, [0])
    _mse(reference(_batch(0)[0]), _batch(0)[1]).backward()
    adamw(reference).step()
    assert_close(model, reference)
    others = distribute_tensor(torch.arange(15.0).view(5, 3), zero.mesh["shard"], [Shard(0)])
    with zero:
        zero.save(1, extra={"others": others}).wait()
    saved = engines.load(folder / "step-00000001")
    assert_equal(saved["model"], model.full_state_dict())
    assert_equal(saved["others"], torch.arange(15.0).view(5, 3))
    assert saved["optimizer"]["state"]["experts"]["exp_avg"].shape == (3, 7, 7)


class Skipping(Net):
    def forward(self, x):
        return super().forward(x) + self.first(x)


class LateNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.blocks = nn.LayerNorm(7), nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.norm(self.blocks(x))


def _refusals():
    with pytest.raises(ZeroError, match=r"zero.tp_size x zero.pp_size is 2 x 3 = 6, .* world size of 4"):
        plugin(tp_size=2, pp_size=3)
    muon = lambda model: torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])  # noqa: E731
    lbfgs = lambda model: torch.optim.LBFGS(model.parameters())  # noqa: E731
    for message, make_optimizer, sizes, arguments in [
        ("no tensor-parallel plan", adamw, {"tp_size": 2}, {}),
        ("matches no module", adamw, {"tp_size": 2}, {"tp_plan": {"blocks.*.upp": "colwise"}}),
        ("PyTorch's styles", adamw, {"tp_size": 2}, {"tp_plan": {"head": "columns"}}),
        ("only nn.Linear", adamw, {"tp_size": 2}, {"tp_plan": {"norm": "colwise"}}),
        ("6 outputs, which zero.tp_size of 4", adamw, {"tp_size": 4}, {"tp_plan": PLAN}),
        ("needs an elementwise", muon, {"tp_size": 2}, {"tp_plan": PLAN}),
        ("fp8_communication", adamw, {"tp_size": 2, "fp8_communication": True}, {"tp_plan": PLAN}),
        ("each by itself", lbfgs, {"pp_size": 2, "stage": 0}, {}),
        ("stage 3 would", adamw, {"pp_size": 2, "stage": 3}, {}),
        ("takes 1, not 2", adamw, {"pp_size": 2}, {"pipeline": ["blocks.1", "blocks.2"]}),
        ("matches no module", adamw, {"pp_size": 2}, {"pipeline": ["blocks.9"]}),
        ("in the order", adamw, {"pp_size": 4}, {"pipeline": ["blocks.2", "blocks.1", "head"]}),
    ]:
        model = build(Net)
        with case(message), pytest.raises(ZeroError, match=message):
            plugin(**sizes).configure(model, make_optimizer(model), **arguments)
        assert_equal(model.state_dict(), build(Net).state_dict())
    for make_model, message in ((Skipping, "uses the output of first"), (LateNorm, "stage 1 calls norm")):
        zero, *_ = _wrap(make_model, pp_size=2)
        with pytest.raises(ZeroError, match=message):
            zero.pipeline_step(_batch(0), _mse)
    zero, model, *_ = _compare(LateNorm, pp_size=2, pipeline=[["blocks.1", "norm"]])
    with pytest.raises(ZeroError, match="pipeline_step"):
        model(_batch(0)[0])
    with pytest.raises(ZeroError, match="full_state_dict"):
        model.state_dict()
    with pytest.raises(ZeroError, match="different batches"):
        _wrap(pp_size=2)[0].pipeline_step(_batch(zero.rank), _mse)
    zero, model, _ = _wrap(tp_size=2, stage=0)
    with pytest.warns(ZeroWarning, match="different batches"):
        model(_batch(zero.rank)[0]).sum().backward()
    with pytest.raises(ZeroError, match="clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def _timeouts():
    mesh = plugin(tp_size=2, pp_size=2).mesh
    groups = [dist.group.WORLD, *mesh.get_all_groups()]
    assert len({group._get_backend(torch.device("cpu")).options._timeout for group in groups}) == 1


def _everything(folder):
    _timeouts()
    _pipelines()
    _plans()
    _whole_state_dicts()
    _half_precision()
    _exact_resume(folder / "exact")
    _uneven_shares(folder / "uneven")
    _experts(folder / "experts")
    _streams(folder / "streams")
    _refusals()


@pytest.mark.slow
def test_on_four_ranks(tmp_path):
    run_ranks(_everything, 4, tmp_path, timeout=280)
