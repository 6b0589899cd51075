"""The installed formats, ours among them, by their entry points."""

from __future__ import annotations

from engines.convert.formats.interface import Exporter, Format, Importer, Source
from engines.entry_points import FORMATS_GROUP, Registry, registered
from engines.errors import CheckpointError, ConfigError, warn


def _fault(loaded: object) -> str | None:
    if not isinstance(loaded, Format):
        return "is not an engines.convert.Format"
    return None if loaded.importer or loaded.exporter else "has neither an importer nor an exporter"


_FORMATS = Registry[Format](group=FORMATS_GROUP, noun="format", error=ConfigError, fault=_fault)


def importers() -> dict[str, Importer]:
    """In the order of detection."""
    found = {name: format.importer for name, format in _usable().items() if format.importer}
    return dict(sorted(found.items(), key=lambda item: item[1].order))


def detects(name: str, importer: Importer, source: Source) -> bool:
    """An add-on that fails on another format's files must not keep that format from being tried."""
    try:
        return importer.detect(source)
    except (CheckpointError, OSError):
        raise
    except Exception as error:
        warn(f'The format "{name}" failed to look at {source.path}, and is passed over: {error!r}')
        return False


def exporters() -> dict[str, Exporter]:
    return {name: format.exporter for name, format in _usable().items() if format.exporter}


def load_exporter(name: str) -> Exporter:
    """This imports no other format, unless it has to list them."""
    registration = registered(FORMATS_GROUP).get(name)
    if registration is None or (exporter := _FORMATS.load(registration).exporter) is None:
        raise ConfigError(f"Cannot export to {name!r}. The formats are {', '.join(exporters())}.")
    return exporter


def _usable() -> dict[str, Format]:
    """A broken add-on must not stop the other formats."""
    usable = {}
    for registration, loaded in _FORMATS.load_all():
        if isinstance(loaded, Format):
            usable[registration.name] = loaded
        else:
            warn(str(loaded))
    if not usable:
        raise ConfigError(
            "No format is registered. They are found only once zero-ckpt is installed with pip."
        )
    return usable
