"""The stand-in for DCP with a state on the GPU."""

import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from engines.hosts import dcp


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("how", ["save", "async_save", "staged in the background", "written by DCP"])
def test_a_save_has_the_values_at_its_call_and_loads_in_place(how, tmp_path):
    state = {"large": torch.ones(1 << 19, device="cuda") * 2, "small": torch.ones(3, device="cuda") * 2}
    if how == "save":
        dcp.save(state, checkpoint_id=tmp_path)
    elif how == "async_save":
        dcp.async_save(state, checkpoint_id=tmp_path)
    elif how == "written by DCP":
        torch_dcp.save({key: value.cpu() for key, value in state.items()}, checkpoint_id=tmp_path)
    else:
        stager = DefaultStager(StagingOptions(False, False, True, False))
        dcp.async_save(state, checkpoint_id=tmp_path, async_stager=stager).staging_completion.result()
        stager.close()
    for value in state.values():
        value.zero_()
    dcp.load(state, checkpoint_id=tmp_path)
    dcp.close()
    assert all(value.is_cuda and value.eq(2).all() for value in state.values())
