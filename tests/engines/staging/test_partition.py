import pytest

from engines import StateMismatch
from engines.format.regions import Region
from engines.staging import partition
from engines.staging.partition import Classes, Holding


def whole(name, count, first_holder=False):
    return Holding(name, "float32", (count,), first_holder, (Region(0, count),))


def part(name, count, start, stop):
    return Holding(name, "float32", (count,), False, (Region(start, stop),))


def classes_of(ranks):
    patterns, regions = zip(*map(partition.describe, ranks), strict=True)
    return Classes(patterns, range(len(ranks)), regions)


def written(ranks, domains=None):
    """For each rank, the ranges that it writes, by tensor."""
    shares = classes_of(ranks).shares(domains or range(len(ranks)))
    return [
        {
            holding.name: [region[:2] for _, region in own]
            for holding, own in zip(holdings, partition.cut(holdings, share.by_tensor()), strict=True)
            if own
        }
        for holdings, share in zip(ranks, shares, strict=True)
    ]


def test_replicas_are_cut_evenly_across_the_borders_of_tensors():
    assert written([[whole("a", 1000), whole("b", 2000)]] * 3) == [
        {"a": [(0, 1000)]},
        {"b": [(0, 1000)]},
        {"b": [(1000, 2000)]},
    ]


def test_a_shard_is_its_holders_and_a_buffer_the_first_ranks():
    ranks = [
        [part("w", 10, 0, 7), whole("mean", 500, True)],
        [part("w", 10, 7, 10), whole("mean", 500, True)],
    ]
    assert written(ranks) == [{"w": [(0, 7)], "mean": [(0, 500)]}, {"w": [(7, 10)]}]


def test_one_rank_of_each_domain_writes():
    assert written([[whole("a", 1000)]] * 4, domains="xxyy") == [
        {"a": [(0, 500)]},
        {},
        {"a": [(500, 1000)]},
        {},
    ]


def test_the_index_places_each_tensor_and_refuses_a_gap():
    index = classes_of([[part("w", 10, 0, 7)], [part("w", 10, 7, 10)]]).index()
    assert index == {"tensors": [("w", "float32", (10,), 0)], "spans": [((0, 0, 7), (1, 7, 10))]}
    with pytest.raises(StateMismatch, match="do not make up"):
        classes_of([[part("w", 10, 0, 6)], [part("w", 10, 7, 10)]]).index()


def test_shapes_that_differ_by_rank_are_refused():
    with pytest.raises(StateMismatch, match=r"\(3,\) on rank 0 but float32 \(4,\) on rank 1"):
        classes_of([[whole("a", 3)], [whole("a", 4)]])
