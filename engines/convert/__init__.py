"""Moves checkpoints in from other libraries' formats, and out to them."""

from engines.convert import registry
from engines.convert.errors import ConversionError
from engines.convert.exporting import ExportResult, export_checkpoint
from engines.convert.formats.interface import (
    Export,
    Exporter,
    ExportOptions,
    Format,
    Imported,
    Importer,
    Source,
)
from engines.convert.importing import ImportResult, import_checkpoint
from engines.convert.live import ExportHandle, save_pretrained

EXPORT_FORMATS: tuple[str, ...]
"""The installed formats that can be exported to. They are looked up when this is read."""

__all__ = [
    "EXPORT_FORMATS",
    "ConversionError",
    "Export",
    "ExportHandle",
    "ExportOptions",
    "ExportResult",
    "Exporter",
    "Format",
    "ImportResult",
    "Imported",
    "Importer",
    "Source",
    "export_checkpoint",
    "import_checkpoint",
    "save_pretrained",
]


def __getattr__(name: str) -> tuple[str, ...]:
    if name != "EXPORT_FORMATS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return tuple(registry.exporters())
