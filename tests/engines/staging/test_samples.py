import pytest
import torch

from engines.staging.samples import RUN, Sampled, Sampler
from engines.state.tensors import TORCH_DTYPES
from tests.engines.support import raw


def aimed(tensors, runs):
    sampler = Sampler()
    sampler.aim([Sampled(str(n), tensor.dtype, tensor.nbytes, runs) for n, tensor in enumerate(tensors)])
    return sampler


def test_a_small_tensor_is_its_own_sample_whatever_its_strides():
    grid = torch.arange(24.0).view(4, 6)
    tensors = [grid, grid.t(), grid[:, ::2], grid[1, 1], torch.arange(3).bool(), torch.arange(100.0)]
    expected = [grid, grid, grid[:, ::2], *tensors[3:]]
    assert aimed(tensors, 2).take(tensors, 5) == b"".join(bytes(raw(tensor)) for tensor in expected)


@pytest.mark.parametrize(("count", "runs"), [(129, 2), (1000, 1), (1000, 3), (4096, 8), (321, 4)])
def test_the_runs_stay_within_a_tensor_and_pass_over_all_of_it(count, runs):
    tensor = torch.arange(-100, count + 100, dtype=torch.int32)[100:-100]
    sampler, seen = aimed([tensor], runs), set()
    for turn in range(-(-tensor.nbytes // (runs * RUN))):
        seen.update(torch.frombuffer(sampler.take([tensor], turn), dtype=torch.int32).tolist())
    assert seen == set(range(count))


def test_what_is_not_finite_is_named_in_every_dtype():
    kinds = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e5m2]
    values = [[1.0, 2.0, 3.0], [1.0, 2.0, torch.nan], [-torch.inf, 2.0, 3.0], [torch.inf]]
    tensors = [torch.tensor(own).to(dtype) for dtype in kinds for own in values]
    tensors += [torch.zeros(32, dtype=torch.uint8).view(dtype) for dtype in TORCH_DTYPES.values()]
    sampler = aimed(tensors, 1)
    nan, infinite = sampler.not_finite(sampler.take(tensors, 0))
    assert (nan, infinite) == ([str(n) for n in range(1, 24, 4)], [str(n) for n in range(2, 24, 4)])
