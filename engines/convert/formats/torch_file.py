"""One file from `torch.save` or safetensors: a state dict, or a dict that holds one."""

from __future__ import annotations

from engines.convert.containers.everyday import read_with_values
from engines.convert.containers.lazy import leaves
from engines.convert.containers.shards import size_of
from engines.convert.containers.torch_archive import write_archive
from engines.convert.containers.values import plain_data
from engines.convert.formats.interface import (
    Export,
    Exporter,
    Format,
    Imported,
    Importer,
    Source,
    is_state_dict,
)
from engines.convert.formats.saved_dicts import from_saved_dict


def read(source: Source) -> Imported:
    return from_saved_dict(read_with_values(source.path, source.ignore_classes), source)


def write(export: Export) -> None:
    state = plain_data(export.state)
    # A bare state dict must stay one that a model can load.
    if export.step is not None and not is_state_dict(export.state):
        state.setdefault("step", export.step)
    export.meter.expect(size_of(list(dict.fromkeys(leaves(state)))))
    write_archive(export.out, state, export.meter)


FORMAT = Format(
    importer=Importer(
        what="a single file",
        detect=lambda source: source.path.is_file(),
        read=read,
        options=("model", "optimizer"),
        order=10,
    ),
    exporter=Exporter(
        write=write, holds="whole state", options=("safetensors=False", "sharded=False"), one_file=True
    ),
)
