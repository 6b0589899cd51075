"""The installed versions, against those that the package's own metadata asks for."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from engines.cli.doctor.report import Finding, Status

# These serve work on the project, not a training job.
_OTHER_EXTRAS = {"dev", "testing", "bench"}


def check_versions() -> Iterator[Finding]:
    own = metadata.distribution("zero-ckpt")
    yield Finding("versions", "zero-ckpt", "ok", own.version, {"version": own.version})
    yield Finding("versions", "system", "ok", platform.platform())
    python = platform.python_version().rstrip("+")
    yield _judge("Python", python, SpecifierSet(own.metadata["Requires-Python"]), "failed")
    extras = set(own.metadata.get_all("Provides-Extra", [])) - _OTHER_EXTRAS
    seen = set()
    for requirement in map(Requirement, own.requires or ()):
        name, marker = requirement.name, requirement.marker
        needed = marker is None or marker.evaluate({"extra": ""})
        optional = marker is not None and any(marker.evaluate({"extra": extra}) for extra in extras)
        if name in seen or not (needed or optional):
            continue
        seen.add(name)
        try:
            yield _judge(
                name, metadata.version(name), requirement.specifier, "failed" if needed else "warning"
            )
        except metadata.PackageNotFoundError:
            if needed:
                yield Finding("versions", name, "failed", f"It is not installed: pip install '{requirement}'")


def _judge(name: str, version: str, supported: SpecifierSet, otherwise: Status) -> Finding:
    figures = {"version": version, "supported": str(supported)}
    if supported.contains(version, prereleases=True):
        return Finding("versions", name, "ok", version, figures)
    return Finding(
        "versions", name, otherwise, f"{version} is not supported. It must be {supported}.", figures
    )
