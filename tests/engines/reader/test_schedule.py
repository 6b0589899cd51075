import collections

import pytest

from engines.format.documents import dump
from engines.reader.schedule import Span, needs_of, parcels

CELL = 4 << 20


def spans(saver, size, file=0):
    return [Span(saver, file, low, min(low + CELL, size)) for low in range(0, size, CELL)]


def schedule(own, *, share=True, reach=lambda rank, saver: True):
    savers = {span.saver for span in set().union(*own)}
    needs = [
        needs_of(spans, own[0], reachable={s for s in savers if reach(rank, s)}, cell_size=CELL)
        for rank, spans in enumerate(own)
    ]

    def able(saver, ranks):
        return [rank for rank in ranks if reach(rank, saver)]

    return needs, parcels(needs, own[0], share=share, able=able, cell_size=CELL)


@pytest.mark.parametrize("world", [2, 16, 256])
def test_neither_messages_nor_broadcasts_grow_with_the_world(world):
    """Every rank has saved a part of 256 MiB of weights that all need, and a shard of its own."""
    weights = [span for saver in range(world) for span in spans(saver, (256 << 20) // world)]
    needs, packed = schedule([weights + spans(rank, 8 * CELL, file=1) for rank in range(world)])
    assert [span for parcel in packed for span in parcel.spans] == weights
    assert len(packed) == 64
    assert max(len(dump(own)) for own in needs) < 100
    assert max(collections.Counter(parcel.reader for parcel in packed).values()) == max(64 // world, 1)


def test_a_shared_span_covers_what_every_rank_needs_of_its_cell():
    own = [[Span(0, 0, 65536, 131072)], [Span(0, 0, 0, 70000)], [Span(0, 0, 65536, 200000)]]
    assert [parcel.spans for parcel in schedule(own)[1]] == [[Span(0, 0, 0, 200000)]]
    assert schedule([*own, []])[1] == schedule(own, share=False)[1] == []


def test_what_a_rank_cannot_reach_is_read_by_one_that_can():
    own = [spans(0, 100) + spans(1, 100), spans(1, 200) + spans(2, 100), spans(2, 100)]
    _, packed = schedule(own, share=False, reach=lambda rank, saver: rank == saver)
    assert packed == [(1, spans(1, 200)), (2, spans(2, 100))]
