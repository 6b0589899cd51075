"""A copy of a checkpoint is encoded from what is cut out of the original, and must have the same bytes."""

import re
from pathlib import Path

import pytest

from engines.errors import CorruptCheckpoint, UnsupportedVersion
from engines.format import features, manifest, names, table
from engines.format.manifest import Summary

MANIFESTS = sorted((Path(__file__).parents[2] / "release" / "golden").rglob(names.MANIFEST))


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.parents[1].name)
def test_a_released_checkpoint_is_encoded_again_byte_for_byte(path):
    data = path.read_bytes()
    saved = manifest.decode(data, str(path))
    index = manifest.encode_index(tensors=saved.tensors, spans=saved.spans, aliases=saved.aliases)
    body = manifest.encode_body(
        index, omitted=saved.omitted, notes=saved.notes, tree=saved.tree, by_rank=saved.by_rank
    )
    assert manifest.body_of(data) == body
    assert manifest.encode(saved.summary, saved.parts, body) == data
    for part in saved.parts:
        data = path.with_name(names.table_file(saved.summary.id, part.rank)).read_bytes()
        found, files = table.decode(data, part, ""), []
        for file in found.files:
            spec = file.spec()
            name = names.data_file(saved.summary.id, part.rank, spec.slot, names.extension_of(file.name))
            sums = bytes.fromhex(file.sums)
            files.append(table.encode_file(spec, name, file.size, file.chunk, sums, file.frames))
            assert table.first_piece(spec) == file.pieces[0][:3]
        per_rank = table.encode_per_rank(tensors=found.tensors, values=found.values)
        assert table.per_rank_of(data) == per_rank
        assert table.encode(files, per_rank) == data


@pytest.mark.parametrize(("metrics", "reads"), [(1, 1), (2000, 2)])
def test_only_a_long_summary_takes_a_second_read(metrics, reads):
    summary = Summary("000001-0123abcd", 1, 0.0, "fast", 1, 0, {f"m{n}": 1.0 for n in range(metrics)})
    data, limits = manifest.encode(summary, [], b" " * 100_000), []

    def read(limit):
        limits.append(limit)
        return data[:limit]

    assert manifest.read_summary(read, "") == summary
    assert len(limits) == reads


def requiring(*names):
    return manifest.encode(Summary("000001-0123abcd", 1, 0.0, "fast", 1, 0, requires=names), [], b"")


def test_only_a_checkpoint_that_requires_a_feature_is_version_2():
    assert b'"version":1,' in requiring() and b"requires" not in requiring()
    data = requiring(features.BY_RANK)
    assert b'"version":2,' in data
    assert manifest.decode_summary(data, "").requires == (features.BY_RANK,)


def test_an_unknown_feature_is_refused_by_name():
    with pytest.raises(UnsupportedVersion, match="requires holograms, which"):
        manifest.decode_summary(requiring(features.BY_RANK, "holograms"), "")


@pytest.mark.parametrize(("names", "claimed"), [((), 2), ((), 3), (("by_rank",), 1), (("by_rank",), 3)])
def test_a_changed_version_is_damage(names, claimed):
    data = re.sub(rb'"version":\d', b'"version":%d' % claimed, requiring(*names))
    with pytest.raises(CorruptCheckpoint, match="not the one that was written"):
        manifest.decode_summary(data, "")
