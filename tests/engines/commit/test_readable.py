"""No add-on can commit what a reader would refuse."""

import os
import zlib

import pytest
import torch

import engines
from engines.sdk import Engine

STATE = {"a": torch.ones(1000), "b": torch.ones(1000)}


class Careless(Engine):
    api_version = 1
    fault = None

    def write(self, snapshot, ticket):
        (file,), fault = snapshot.files, self.fault
        file.read_into(0, data := bytearray(file.size))
        spec, (first, second) = file.spec, file.spec.offsets
        if fault == "other pieces":
            spec = spec._replace(pieces=spec.pieces.replace(b'"a"', b'"c"'))
        ticket.body = ticket.body.replace(b"float32", b"float33") if fault == "manifest" else ticket.body
        offsets = {
            "out of order": [second, first],
            "overlapping": [first, second - 4],
            "misaligned": [first - 1, second],
            "negative": [-4, second],
            "fractional": [first + 0.5, second],
        }.get(fault, [first, second])
        with ticket.begin() as transaction:
            sink = transaction.create(spec, extension="own")
            with sink.stream() as stream:
                stream.write(zlib.compress(data) if fault == "compressed" else data + b"trailer")
            sink.finish(offsets)
            if fault == "cut afterwards":
                os.truncate(ticket.folder.path(sink.name), 100)
            return transaction.commit()


@pytest.fixture
def ckpt(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "careless-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: careless\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[zero_ckpt.engines]\ncareless = {__name__}:Careless\n")
    monkeypatch.syspath_prepend(info.parent)
    with engines.Checkpointer(tmp_path / "run", writer="careless", keep_last=1) as ckpt:
        yield ckpt


@pytest.mark.parametrize(
    "fault",
    [
        *("compressed", "out of order", "overlapping", "misaligned", "negative", "fractional"),
        *("other pieces", "manifest", "cut afterwards"),
    ],
)
def test_the_save_fails_and_the_checkpoint_before_stays(ckpt, monkeypatch, fault):
    ckpt.save(1, STATE)
    monkeypatch.setattr(Careless, "fault", fault)
    with pytest.raises(engines.SaveFailed, match="no reader could load"):
        ckpt.save(2, STATE)
    state = {name: torch.zeros(1000) for name in STATE}
    assert ckpt.steps() == [1] and ckpt.resume(state) == 1 and torch.equal(state["b"], STATE["b"])
