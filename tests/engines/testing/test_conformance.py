import pytest

from engines.testing import EngineConformance

pytestmark = pytest.mark.usefixtures("faulty_engines")


@pytest.mark.parametrize(
    ("engine", "test", "finding"),
    [
        ("LosesLargeOffsets", "round_trips", "step 1/sizes/.* is not what was saved"),
        ("NeedsSteps", "single_folder", "TypeError"),
        ("KeepsLiveTensors", "snapshot_isolation", "CorruptCheckpoint|is not what was saved"),
        ("SharesOneBuffer", "snapshot_isolation", "CorruptCheckpoint|is not what was saved"),
        ("StartsSlowlyAndSharesOneBuffer", "snapshot_isolation", "CorruptCheckpoint|is not what was saved"),
        ("KeepsDeferredTensors", "deferred_snapshots", "training overtook.* is not what was saved"),
        ("KeepsEverything", "retention", r"keep_last=2 left \[9, 10, 11, 5\]"),
        ("TrustsRankZero", "several_ranks", "is not what was saved"),
        ("StaysBroken", "failure_on_one_rank", "RuntimeError: busy"),
        ("ConfirmsEarly", "exit_without_waiting", "step 2 is not committed"),
        ("ConfirmsEarly", "kill_after_commit", "resumed at step 1"),
        ("LeavesALock", "kill_while_writing", "File exists"),
        ("Hoards", "leaks", "over 12 saves: .* bytes of memory, 1. threads, 1. open files"),
        ("NeverCloses", "leaks", r"by close\(\): 1 child processes"),
        ("Hangs", "single_folder", "was still running"),
    ],
)
def test_each_kind_of_fault_is_caught(engine, test, finding, tmp_path):
    class Suite(EngineConformance):
        writer = engine
        timeout = 0.5 if engine == "Hangs" else 60

    with pytest.raises(AssertionError, match=finding):
        getattr(Suite(), f"test_{test}")(tmp_path)


def test_an_engine_cannot_pass_a_failed_save_off_as_committed(tmp_path):
    class Suite(EngineConformance):
        writer = "SwallowsErrors"

    # The suite requires the save to fail with the rank and errno of the full disk.
    Suite().test_failure(tmp_path)
    assert not list(tmp_path.glob("**/step-00000002/manifest.json"))


@pytest.mark.slow
class TestWithoutTheFault(EngineConformance):
    writer = "sound"
