"""A step that is replayed from a CUDA graph passes no fence, so what it changes must not be deferred."""

import pytest
import torch

from engines.state.capture import Capture
from tests.gpu.support import case, run_on_gpus
from tests.zero_core.reference import mlp, sgd, wrap


def defers(model, optimizer):
    leaves = Capture({"model": model, "optimizer": optimizer}, snapshot="lazy").tensors.values()
    return any(leaf.fence is not None for leaf in leaves)


def trained(make):
    model = torch.nn.Linear(4, 4, device="cuda")
    optimizer = make(model.parameters())
    model(torch.ones(4, device="cuda")).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("capturable", [False, True])
def test_nothing_of_a_capturable_optimizer_is_deferred(capturable):
    assert defers(*trained(lambda weights: torch.optim.AdamW(weights, capturable=capturable))) != capturable


def test_sgd_is_deferred_only_if_it_steps_from_python_and_was_never_captured(monkeypatch):
    model, optimizer = trained(lambda weights: torch.optim.SGD(weights, momentum=0.9))
    assert not defers(model, optimizer)
    optimizer.step()
    assert defers(model, optimizer)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        optimizer.step()
    optimizer.step()
    assert not defers(model, optimizer)


def _zero_defers(model, optimizer, snapshot):
    leaves = Capture({"model": model, "optimizer": optimizer}, snapshot=snapshot).tensors.values()
    return any(leaf.fence is not None for leaf in leaves)


def _captured_under_zero():
    def step():
        optimizer.backward(model(torch.ones(2, 7, device="cuda")).mean())
        optimizer.step()

    for precision, snapshot in (("fp32", "lazy"), ("bf16", "auto")):
        zero, model, optimizer = wrap(mlp, sgd, stage=1, precision=precision)
        with zero, case(precision, snapshot):
            step()
            assert _zero_defers(model, optimizer, snapshot)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
                step()
            step()
            assert not _zero_defers(model, optimizer, snapshot)


def test_zero_defers_nothing_once_its_step_was_captured():
    run_on_gpus(_captured_under_zero, 1)
