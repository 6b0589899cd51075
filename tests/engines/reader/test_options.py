import pytest
import torch

import engines
from engines.reader.transfer import Transfer
from engines.testing.ranks import run_ranks

MIB = 1 << 20


def weights():
    return torch.arange(10 * MIB // 4, dtype=torch.int32)


def test_a_load_uses_the_threads_and_blocks_that_it_is_given(tmp_path, monkeypatch):
    reads, read = [], Transfer.read

    def noted(transfer, block, buffer):
        reads.append((transfer.threads, block.high - block.low))
        return read(transfer, block, buffer)

    monkeypatch.setattr(Transfer, "read", noted)
    with engines.Checkpointer(tmp_path, read_threads=3, read_block_size="1.5MB") as checkpointer:
        path = checkpointer.save(1, {"w": weights()}).path
        checkpointer.load({"w": weights()})
    assert max(reads) == (3, 2 * MIB)
    reads.clear()
    assert torch.equal(engines.load(path, read_threads=1, read_block_size=3 * MIB)["w"], weights())
    assert max(reads) == (1, 3 * MIB)


@pytest.mark.parametrize("key", ["read_threads", "read_block_size"])
@pytest.mark.parametrize("value", [0, -1, True, "many", 1 << 40])
def test_bad_values_are_refused(tmp_path, key, value):
    with pytest.raises(engines.ConfigError, match=key):
        engines.Checkpointer(tmp_path, **{key: value})
    with pytest.raises(engines.ConfigError, match=key):
        engines.load(tmp_path, **{key: value})


def load_with_a_block_size_of_ones_own(directory):
    state, size = {"w": weights()}, (torch.distributed.get_rank() + 1) * MIB
    with engines.Checkpointer(directory, share_reads="always", read_block_size=size) as checkpointer:
        checkpointer.save(1, state)
        state["w"].zero_()
        result = checkpointer.load(state)
    assert torch.equal(state["w"], weights())
    return result.bytes_read


def test_ranks_that_share_reads_agree_on_a_block_size(tmp_path):
    assert sum(run_ranks(load_with_a_block_size_of_ones_own, 3, tmp_path)) < 11 * MIB
