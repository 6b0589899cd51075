import pytest

from engines.testing import run_ranks
from tests.resume.compare import SETTINGS, check


def cases(seeds):
    """Each setting has seeds of its own, so that few runs meet many traits."""
    return [(seed * len(SETTINGS) + at, *setting) for seed in seeds for at, setting in enumerate(SETTINGS)]


@pytest.mark.slow
def test_random_jobs_resume_as_with_plain_torch(tmp_path):
    plain = [(seed, *SETTINGS[0]) for seed in range(1000, 1012)]
    run_ranks(check, 2, tmp_path, cases(range(2)) + plain)


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 3])
def test_more_random_jobs(tmp_path, world):
    run_ranks(check, world, tmp_path, cases(range(5 * world, 5 * world + 5)), timeout=280)
