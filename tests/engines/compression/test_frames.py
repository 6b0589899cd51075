"""Frames, and the files that they make up."""

import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zstandard

import engines
from engines.compression.codec import Codec, Workspace
from engines.compression.reading import open_plain_bytes
from engines.compression.registry import check_setting
from engines.compression.writing import FrameWriter, Tally
from engines.format.checksums import chunk_sums
from engines.format.table import FileRecord, FileSpec
from engines.storage.local import LocalLocation
from tests.engines.compression.support import files_of, summary_of, trained
from tests.engines.faults.forgery import Forgery
from tests.engines.support import assert_same, data_files, flip
from tests.release.independent_reader import plain_frame

FRAME = 256 << 10


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_a_frame_of_any_length_comes_back_and_never_grows(width):
    codec, rng = Codec(check_setting("zstd")), random.Random(0)
    for size in (1, 3, 8, 29, 4099, 70_001, 1 << 20):
        noise = rng.randbytes(size)
        for plain in (noise, bytes(size), noise.translate(bytes(range(4)) * 64)):
            out, back = memoryview(bytearray(size)), memoryview(bytearray(size))
            frame = out[: codec.encode(memoryview(plain), width, out)]
            codec.decode(frame, back)
            assert back == plain == plain_frame(bytes(frame), size)
            assert frame == plain if plain is noise else size < 100 or len(frame) < size / 2


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda values: values, 0.845),
        (torch.Tensor.bfloat16, 0.68),
        (lambda values: values.bfloat16().float(), 0.35),
        (lambda values: values.where(torch.arange(len(values)) // 1000 % 4 == 0, 0), 0.3),
        (lambda values: (values.abs() * 1000).long(), 0.25),
    ],
    ids=["fp32", "bf16", "rounded", "sparse", "integers"],
)
def test_how_far_values_shrink_beside_other_dtypes(tmp_path, change, most):
    values = change(trained()["full"])
    others = {"step": torch.ones(1, dtype=torch.float64), "mask": torch.ones(3, dtype=torch.bool)}
    engines.save({"values": values, **others}, tmp_path, compression="zstd")
    assert (
        summary_of(tmp_path)["stored_bytes"] == data_files(tmp_path)[0].stat().st_size < most * values.nbytes
    )
    assert_same(engines.load(tmp_path), {"values": values, **others})


@pytest.mark.parametrize("unit", [4096, 1 << 20])
def test_blocks_in_any_order_leave_no_gaps_and_any_range_reads_back(tmp_path, unit):
    plain = memoryview(trained(size=900_001)["full"].numpy().tobytes())
    folder, spec = LocalLocation(str(tmp_path)), FileSpec(0, len(plain), [0], b'[["w",0,900001,null]]')
    target, writes = folder.create("data", len(plain)), []
    target.alignment, write = unit, target.write
    target.write = lambda offset, data: (writes.append((offset, len(data))), write(offset, data))
    keys = {"frame_size": FRAME, "planned": True, "workspace": Workspace(), "tally": Tally()}
    writer, offsets = FrameWriter(target, spec, check_setting("zstd"), **keys), [*range(0, len(plain), FRAME)]
    (rng := random.Random(0)).shuffle(offsets)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda at: writer.write(at, plain[at : at + FRAME]), offsets))
    assert sum(length for _, length in writes) == sum(writer.frames("pt").lengths), "a tail is still held"
    writer.finish(len(plain))
    assert all(at % unit == 0 for at, _ in writes) and all(n % unit == 0 for _, n in sorted(writes)[:-1])
    record = FileRecord(
        "data", len(plain), FRAME, chunk_sums(plain, FRAME).hex(), [], [], writer.frames("pt")
    )
    reader = open_plain_bytes(folder, record, Workspace())
    for _ in range(20):
        at, buffer = rng.randrange(len(plain)), memoryview(bytearray(rng.randrange(3 * FRAME)))
        assert buffer[: reader.read_into(at, buffer)] == plain[at : at + len(buffer)]
    reader.close()


def test_a_partial_read_takes_only_its_frames_and_verifies_them(tmp_path):
    state = trained()
    engines.save(state, tmp_path, compression="zstd")
    frames = files_of(tmp_path)[0]["frames"]
    flip(data_files(tmp_path)[0], frames["starts"][4] + 2000)
    with engines.open_checkpoint(tmp_path) as checkpoint:
        stored = checkpoint.tensors["full"]
        assert torch.equal(checkpoint.read_range(stored, 140_000, 150_000), state["full"][140_000:150_000])
        with checkpoint._turn() as session:
            assert session.transfer.bytes_read == frames["lengths"][2]
        with pytest.raises(engines.CorruptCheckpoint, match="fails its checksum"):
            checkpoint.read_range(stored, 270_000, 270_001)


def test_a_bomb_is_not_expanded(tmp_path):
    engines.save({"w": torch.zeros(1000, dtype=torch.uint8)}, tmp_path, compression="zstd")
    sound = Forgery.read(tmp_path)
    for states_size in (True, False):
        forgery = Forgery(sound)
        bomb = zstandard.ZstdCompressor(write_content_size=states_size).compress(bytes(16 << 20))
        forgery.replace_data(*forgery.data, struct.pack("<BI", 1, len(bomb)) + bomb)
        forgery.write(tmp_path)
        with pytest.raises(engines.CompressorError, match="does not stand for"):
            engines.load(tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda frames: frames.update(starts=[0] * len(frames["starts"])),
        lambda frames: frames["lengths"].append(1),
        lambda frames: frames["lengths"].__setitem__(-1, FRAME),
        lambda frames: frames.update(size=FRAME + 1),
        lambda frames: frames.update(size=1 << 30),
        lambda frames: frames.update(compressor="../zstd"),
    ],
)
def test_frames_that_do_not_make_up_their_file_are_damage(tmp_path, edit):
    engines.save(trained(size=100_000), tmp_path, compression="zstd")
    forgery = Forgery(Forgery.read(tmp_path))
    edit(forgery.tables[0]["files"][0]["frames"])
    forgery.write(tmp_path)
    with pytest.raises(engines.CorruptCheckpoint, match="frames"):
        engines.load(tmp_path)
