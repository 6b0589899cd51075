"""A step that is replayed from a CUDA graph passes no fence, so what it changes must not be deferred."""

import pytest
import torch

from engines.state.capture import Capture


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
