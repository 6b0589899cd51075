"""Whole checkpoints on S3, through every engine."""

import sys

import pytest
import torch
import torch.distributed as dist

import engines
from engines.testing.ranks import run_ranks
from tests.s3 import KEY, SECRET

ENGINES = ["torch", "fast", "pinned", "decoupled"]
# More than one part for a single rank.
LARGE = (9 << 20) // 4


def state_at(step, size=1000, rank=0):
    generator = torch.Generator().manual_seed(step)
    return {
        "weights": torch.randn(size, generator=generator),
        "small": {"half": torch.randn(3, 5, generator=generator).bfloat16(), "step": step},
        "own": engines.PerRank(torch.tensor([step, rank])),
    }


def check(state, step, size=1000, rank=0):
    expected = state_at(step, size, rank)
    assert torch.equal(state["weights"], expected["weights"])
    assert torch.equal(state["small"]["half"], expected["small"]["half"]) and state["small"]["step"] == step
    assert torch.equal(state["own"].value, expected["own"].value)


def save_prune_and_resume(url, options, writers, size):
    rank = dist.get_rank() if dist.is_initialized() else 0
    for writer in writers:
        settings = {"directory": f"{url}/{writer}", "storage_options": options, "keep_last": 1}
        with engines.Checkpointer(writer=writer, **settings) as checkpointer:
            assert checkpointer.resume(state_at(0)) == 0
            checkpointer.save(1, state_at(1, rank=rank))
            checkpointer.save(2, state_at(2, size, rank)).wait()
            assert checkpointer.steps() == [2]
        with engines.Checkpointer(**settings) as checkpointer:
            state = state_at(0, size)
            assert checkpointer.resume(state) == 2
        check(state, 2, size, rank)


def check_bucket(s3):
    assert s3.uploads() == []
    for key in s3.keys():  # noqa: SIM118
        assert "/step-00000002/" in key
        assert key.endswith((".json", ".safetensors", ".pt")) or "/.zero-ckpt-history-" in key
        if key.endswith(".json"):
            text = s3.client.get_object(Bucket=s3.name, Key=key)["Body"].read().decode()
            assert KEY not in text and SECRET not in text


@pytest.mark.parametrize("writer", ENGINES)
def test_one_rank(s3, writer):
    save_prune_and_resume(s3.url, s3.options, [writer], LARGE)
    assert any("partNumber=2" in request for request in s3.requests)
    assert sum(request.startswith("PUT") and "02/manifest.json" in request for request in s3.requests) == 1
    check_bucket(s3)


def test_two_ranks_and_then_one(s3):
    run_ranks(save_prune_and_resume, 2, s3.url, s3.options, ENGINES, 100_000)
    check_bucket(s3)
    for writer in ENGINES:
        with engines.Checkpointer(f"{s3.url}/{writer}", storage_options=s3.options) as checkpointer:
            state = {"weights": torch.zeros(100_000)}
            assert checkpointer.resume(state) == 2
        assert torch.equal(state["weights"], state_at(2, 100_000)["weights"])


@pytest.mark.parametrize(
    ("writer", "request_"),
    [
        pytest.param("torch", "PUT .*partNumber=1", marks=pytest.mark.slow),
        ("fast", "PUT .*partNumber=2"),
        ("pinned", "POST .*uploadId"),
        pytest.param("decoupled", "PUT .*partNumber=2", marks=pytest.mark.slow),
        ("fast", "PUT .*manifest.json"),
    ],
)
def test_only_complete_checkpoints_are_listed_after_a_failed_upload(s3, writer, request_):
    with engines.Checkpointer(s3.url, storage_options=s3.options, writer=writer, keep_last=1) as checkpointer:
        checkpointer.save(1, state_at(1)).wait()
        s3.fail(request_, 403, "AccessDenied", message=f"{KEY} may not")
        with pytest.raises(
            engines.SaveFailed, match=f"(?s)(?=.*AccessDenied).*{s3.url}/step-00000002"
        ) as caught:
            checkpointer.save(2, state_at(2, LARGE)).wait()
        assert KEY not in str(caught.value)
        assert checkpointer.steps() == [1]
        assert s3.uploads() == [] and not any("step-00000002" in key for key in s3.keys())  # noqa: SIM118
        state = state_at(0)
        assert checkpointer.resume(state) == 1
        check(state, 1)
        s3.mend()
        checkpointer.save(2, state_at(2)).wait()
        assert checkpointer.steps() == [2]


def fail_on_one_rank(url, options):
    with engines.Checkpointer(url, storage_options=options) as checkpointer:
        checkpointer.save(1, state_at(1))
        with pytest.raises(engines.SaveFailed, match=r"(?s)rank 1.*AccessDenied"):
            checkpointer.save(2, state_at(2))
        return checkpointer.steps()


def test_one_ranks_failed_upload_fails_the_save_on_all(s3):
    s3.fail("PUT .*step-00000002/.*rank00001.*safetensors", 403, "AccessDenied")
    assert run_ranks(fail_on_one_rank, 2, s3.url, s3.options) == [[1], [1]]


def test_a_bucket_that_is_missing_or_refused_never_resumes_from_step_0(s3):
    def resume(url):
        with engines.Checkpointer(url, storage_options=s3.options) as checkpointer:
            checkpointer.resume(state_at(0))

    with pytest.raises(engines.CheckpointError, match="bucket mis-typed does not exist"):
        resume("s3://mis-typed/run")
    s3.fail("", 403, "AccessDenied")
    with pytest.raises(engines.CheckpointError, match="AccessDenied"):
        resume(s3.url)


def test_a_url_without_its_driver_never_becomes_a_folder(s3, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(engines.ConfigError, match=r"zero-ckpt\[s3\]"):
        engines.Checkpointer(s3.url, storage_options=s3.options).save(1, state_at(1))
    assert list(tmp_path.iterdir()) == []


def test_unchanged_data_is_copied_on_the_server(s3):
    frozen = torch.nn.Linear(1536, 1536).requires_grad_(False)
    with engines.Checkpointer(
        s3.url, storage_options=s3.options, incremental=True, keep_last=1
    ) as checkpointer:
        checkpointer.save(1, {"model": frozen, **state_at(1)})
        s3.requests.clear()
        checkpointer.save(2, {"model": frozen, **state_at(2)})
        assert not any("partNumber" in request for request in s3.requests)
        state = {"model": torch.nn.Linear(1536, 1536), **state_at(0)}
        assert checkpointer.resume(state) == 2
    check(state, 2)
    assert torch.equal(state["model"].weight, frozen.weight)


@pytest.mark.parametrize("writer", ["torch", "fast", "pinned"])
def test_another_filesystem(tmp_path, writer):
    save_prune_and_resume(f"local://{tmp_path}", {}, [writer], LARGE)
    save_prune_and_resume(f"memory://{tmp_path}", {}, [writer], 1000)
