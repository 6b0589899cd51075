"""Moves checkpoints in from other libraries' formats, and out to them."""

from engines.convert.errors import ConversionError
from engines.convert.exporting import EXPORT_FORMATS, ExportResult, export_checkpoint
from engines.convert.importing import ImportResult, import_checkpoint

__all__ = [
    "EXPORT_FORMATS",
    "ConversionError",
    "ExportResult",
    "ImportResult",
    "export_checkpoint",
    "import_checkpoint",
]
