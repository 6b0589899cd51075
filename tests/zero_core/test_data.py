import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import engines
from engines.testing.ranks import run_ranks
from zero_core.data import make_loader
from zero_core.errors import ZeroError, ZeroWarning

pytestmark = pytest.mark.filterwarnings("error::zero_core.errors.ZeroWarning")


def noise():
    return torch.rand(()).item() + np.random.rand() + random.random()


class Augmented(Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index, noise()


class Stream(IterableDataset):
    """Shuffles itself from the global generator, and has no state."""

    def __init__(self, samples=range(23)):
        self.samples = list(samples)

    def mine(self):
        worker = get_worker_info()
        if worker is None:
            return list(self.samples)
        # Uneven, so that one worker ends well before the other.
        return self.samples[:5] if worker.id == 0 else self.samples[5:]

    def __iter__(self):
        samples = self.mine()
        random.shuffle(samples)
        return ((sample, noise()) for sample in samples)


class Rewinding(Stream):
    """Keeps its place in itself, and rewinds when it ends."""

    at = 0

    def __iter__(self):
        samples = self.mine()
        while self.at < len(samples):
            self.at += 1
            yield samples[self.at - 1], noise()
        self.at = 0

    def state_dict(self):
        return {"at": self.at, "nothing": {}}

    def load_state_dict(self, state):
        assert state["nothing"] == {}
        self.at = state["at"]


def loader(dataset=None, rank=0, world_size=1, **options):
    dataset = Augmented() if dataset is None else dataset
    return make_loader(dataset, rank=rank, world_size=world_size, **{"collate_fn": list, **options})


def take(loader, count):
    """The next batches, over as many epochs as it takes. No pass may be empty."""
    batches = []
    while len(batches) < count:
        more = list(itertools.islice(loader, count - len(batches)))
        assert more
        batches += more
    return batches


def flat(batches):
    return [sample for batch in batches for sample in batch]


def together(loaders, count):
    return [flat(step) for step in zip(*(take(each, count) for each in loaders), strict=True)]


def world(size, state=None, dataset=Augmented, **options):
    loaders = [loader(dataset(), rank, size, **options) for rank in range(size)]
    for each in loaders if state else ():
        each.load_state_dict(state)
    return loaders


def indices(batches):
    return [index for batch in batches for index, _ in batch]


def test_an_epoch_has_each_sample_once_and_the_next_is_another():
    data = loader(batch_size=4, shuffle=True)
    first, second = list(data), list(data)
    assert (len(data), len(first), data.epoch) == (6, 6, 2)
    assert sorted(indices(first)) == sorted(indices(second)) == list(range(23))
    assert indices(first) != indices(second)
    assert len({value for batch in first + second for _, value in batch}) == 46
    assert indices(loader(batch_size=4, shuffle=True, seed=1)) != indices(first)
    assert indices(loader(batch_size=4)) == list(range(23))


def test_batches_are_collated_as_torch_does():
    samples = [{"x": torch.full((2,), i), "name": str(i)} for i in range(5)]
    ours = make_loader(samples, rank=0, world_size=1, batch_size=2)
    for got, expected in zip(ours, DataLoader(samples, batch_size=2), strict=True):
        assert torch.equal(got["x"], expected["x"]) and got["name"] == expected["name"]


@pytest.mark.parametrize("size", [2, 3, 6])
@pytest.mark.parametrize("dataset", [Augmented, Stream, lambda: Subset(Augmented(), range(23))])
def test_order_and_augmentation_do_not_depend_on_the_world(size, dataset):
    options = {"global_batch_size": 6, "dataset": dataset, "sharded": False, "shuffle": dataset is not Stream}
    alone = together(world(1, **options), 4)
    alone[-1] = alone[-1][: 5 - 5 % size]
    expected = [batch for batch in alone if batch]
    loaders = world(size, **options)
    assert [flat(step) for step in zip(*loaders, strict=True)] == expected
    assert all(each.state_dict() == loaders[0].state_dict() for each in loaders)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [8, 9, 11, 12, 15])
def test_len_counts_the_batches_of_every_rank(length, drop_last):
    for each in world(4, dataset=lambda: range(length), batch_size=2, drop_last=drop_last):
        assert len(each) == len(list(each)) == length // 8 + (length % 8 >= 4 and not drop_last)


@pytest.mark.parametrize("dataset", [Augmented, Stream, Rewinding, lambda: Rewinding(range(24))])
def test_a_resume_at_any_batch_is_exact(dataset):
    options = {"batch_size": 4, "shuffle": dataset is Augmented}
    expected = take(loader(dataset(), **options), 16)
    for stop in range(14):
        before, after = loader(dataset(), **options), loader(dataset(), **options)
        assert take(before, stop) == expected[:stop]
        after.load_state_dict(before.state_dict())
        assert take(after, 16 - stop) == expected[stop:] == take(before, 16 - stop)


@pytest.mark.parametrize("dataset", [Augmented, Stream, Rewinding])
def test_a_save_after_the_loop_resumes_at_the_next_epoch(dataset):
    before, after = loader(dataset(), batch_size=4), loader(dataset(), batch_size=4)
    list(before)
    after.load_state_dict(before.state_dict())
    assert after.epoch == before.epoch == 1
    assert list(after) == list(before)


def test_another_world_goes_on_at_the_very_next_sample():
    order = indices(loader(batch_size=23, shuffle=True))
    loaders = world(4, batch_size=5, shuffle=True)
    seen = together(loaders, 1)
    with pytest.warns(ZeroWarning, match="was 20 and is now 3"):
        loaders = world(3, loaders[0].state_dict(), batch_size=1, shuffle=True)
    assert indices(seen + together(loaders, 1)) == order


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_and_prefetching_change_nothing(persistent):
    options = {"batch_size": 4, "shuffle": True}
    workers = {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": persistent}
    expected = take(loader(**options), 14)
    before, after = loader(**options, **workers), loader(**options)
    assert take(before, 2) + take(before, 6) == expected[:8]
    after.load_state_dict(before.state_dict())
    assert take(after, 3) == expected[8:11]
    before.load_state_dict(after.state_dict())
    assert take(before, 3) == expected[11:]


@pytest.mark.parametrize(("dataset", "persistent"), [(Stream, True), (Rewinding, False)])
def test_streams_resume_exactly_with_workers(dataset, persistent):
    options = {"batch_size": 4, "num_workers": 2, "persistent_workers": persistent}
    before, expected, states = loader(dataset(), **options), [], []
    for batch in itertools.chain(before, before):
        expected.append(batch)
        states.append(before.state_dict())
    assert sorted(indices(expected)) == sorted([*range(23)] * 2)
    for stop in (1, 3, 5, 7):
        after = loader(dataset(), **options)
        after.load_state_dict(states[stop - 1])
        assert take(after, 9 - stop) == expected[stop:9]


def test_a_stream_cannot_carry_its_place_to_other_workers():
    before, after = loader(Stream(), batch_size=4, num_workers=2), loader(Stream(), batch_size=4)
    take(before, 2)
    with pytest.warns(ZeroWarning, match="epoch 0 starts again"):
        after.load_state_dict(before.state_dict())
    assert sorted(indices(after)) == list(range(23))


class Tagged(Dataset):
    tag = None

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.tag


def tag_dataset(worker):
    get_worker_info().dataset.tag = "set"


def test_worker_init_fn_sees_the_users_dataset():
    assert list(loader(Tagged(), num_workers=1, worker_init_fn=tag_dataset)) == [["set"]]


@pytest.mark.parametrize("dataset", [Augmented, Stream])
def test_the_trainers_generators_are_left_alone(dataset):
    def draw(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        between()
        return noise()

    assert draw(lambda: list(loader(dataset(), batch_size=4))) == draw(lambda: None)


def test_a_load_inside_the_loop_moves_the_loop():
    data = loader(batch_size=4, shuffle=True)
    batches = iter(data)
    next(batches)
    state, second = data.state_dict(), next(batches)
    data.load_state_dict(state)
    assert next(batches) == second


def test_a_load_rewinds_a_stream_to_its_start():
    data = loader(Rewinding(), batch_size=4)
    state, first = data.state_dict(), take(data, 2)
    data.load_state_dict(state)
    assert take(data, 2) == first


def test_two_loops_at_once_are_refused():
    data = loader(batch_size=4)
    with pytest.raises(ZeroError, match="iterated again"):
        for _ in data:
            list(data)


def test_a_batch_that_failed_is_not_skipped():
    failures = [OSError("flaky")]

    def collate(samples):
        if samples[0][0] == 4 and failures:
            raise failures.pop()
        return samples

    for dataset in (Augmented(), Rewinding()):
        failures[:] = [OSError("flaky")]
        data = loader(dataset, batch_size=4, collate_fn=collate)
        with pytest.raises(OSError, match="flaky"):
            list(data)
        assert indices(data) == list(range(4, 23))


def test_changed_data_or_seed_is_reported():
    before = loader(range(20), batch_size=4, shuffle=True)
    take(before, 1)
    longer = loader(range(30), batch_size=4, shuffle=True)
    with pytest.warns(ZeroWarning, match="20 samples.*now has 30.*new epoch"):
        longer.load_state_dict(before.state_dict())
    assert sorted(flat(longer)) == list(range(30))
    reseeded = loader(range(20), batch_size=4, shuffle=True, seed=5)
    with pytest.warns(ZeroWarning, match="saved with seed 0"):
        reseeded.load_state_dict(before.state_dict())
    assert list(reseeded) == list(before)
    with pytest.raises(ZeroError, match="not from a prepare_dataloader loader"):
        loader(Stream()).load_state_dict(before.state_dict())


def test_an_exhausted_stream_is_an_error_and_no_endless_loop():
    class Once(IterableDataset):
        samples = iter(range(4))

        def __iter__(self):
            return self.samples

    data = loader(Once(), batch_size=2)
    assert list(data) == [[0, 1], [2, 3]]
    with pytest.raises(ZeroError, match="no batch in epoch 1"):
        list(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2, "global_batch_size": 4}, "not both"),
        ({"global_batch_size": 8, "world_size": 3}, "8 does not divide among 3.*6 or 9"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.0}, "whole number"),
        ({"sampler": [0]}, "takes no sampler"),
        ({"generator": torch.Generator()}, "Pass seed="),
        ({"in_order": False}, "could not resume"),
        ({"num_worker": 2}, 'Did you mean "num_workers"'),
        ({"prefetch_factor": 2}, "prefetch_factor"),
        ({"dataset": range(2), "world_size": 3}, "2 samples, too few"),
        ({"batch_size": 24, "drop_last": True}, "too few for a global batch of 24"),
        ({"dataset": DataLoader([1])}, "given a loader"),
        ({"dataset": iter([1])}, "is no dataset"),
        ({"dataset": Stream(), "shuffle": True}, "Shuffle inside"),
        ({"dataset": Stream(), "world_size": 2}, "sharded=True"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(ZeroError, match=message):
        loader(**options)


def through_a_checkpoint(folder, save):
    rank, size = dist.get_rank(), dist.get_world_size()
    loaders = {
        "indexed": loader(None, rank, size, global_batch_size=6, shuffle=True),
        "dealt": loader(Rewinding(), rank, size, global_batch_size=6, sharded=False),
        "sharded": loader(Rewinding(range(rank, 24, size)), rank, size, global_batch_size=6, sharded=True),
    }
    with engines.Checkpointer(folder) as checkpointer, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if save:
            for each in loaders.values():
                take(each, 1)
            checkpointer.save(1, loaders)
        else:
            checkpointer.resume(loaders)
    return {name: take(each, 2) for name, each in loaders.items()}, [str(each.message) for each in said]


def save_and_resume(folder):
    return through_a_checkpoint(folder, True), through_a_checkpoint(folder, False)


def test_positions_travel_in_a_checkpoint(tmp_path):
    two = run_ranks(save_and_resume, 2, tmp_path)
    assert all(before == after and not after[1] for before, after in two)
    three = run_ranks(through_a_checkpoint, 3, tmp_path, False)
    for name in ("indexed", "dealt"):
        for step in range(2):
            assert flat(got[name][step] for got, _ in three) == flat(got[name][step] for (got, _), _ in two)
    for rank, (got, (warning,)) in enumerate(three):
        assert "epoch 0 starts again" in warning and indices(got["sharded"])[0] == rank
