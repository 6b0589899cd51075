"""Moves checkpoints in from other libraries' formats, and out to them."""

from engines.convert.errors import ConversionError
from engines.convert.exporting import EXPORT_FORMATS, ExportResult, export_checkpoint
from engines.convert.importing import ImportResult, import_checkpoint
from engines.convert.live import ExportHandle, save_pretrained

__all__ = [
    "EXPORT_FORMATS",
    "ConversionError",
    "ExportHandle",
    "ExportResult",
    "ImportResult",
    "export_checkpoint",
    "import_checkpoint",
    "save_pretrained",
]
