"""Finds what installed packages register under an entry-point group. Only what is asked for gets imported."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import invalidate_caches
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Generic, NamedTuple, TypeVar, cast

from stevedore import DriverManager

from engines.errors import CheckpointError, printable

T = TypeVar("T")
ENGINES_GROUP, FORMATS_GROUP = "zero_ckpt.engines", "zero_ckpt.formats"
COMPRESSORS_GROUP = "zero_ckpt.compressors"


class Package(NamedTuple):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class Registration:
    name: str
    points: list[EntryPoint]
    """More than one is a conflict."""

    @property
    def packages(self) -> list[Package]:
        return [
            Package(p.dist.name, p.dist.version) if p.dist else Package(p.module, "") for p in self.points
        ]


def registered(group: str) -> dict[str, Registration]:
    """By name, in lower case and in alphabetical order. This imports none of them."""
    # stevedore's own list comes from three caches, which miss a package that was installed since this
    # process started or reinstalled within two minutes, and which do not know the supplying package.
    invalidate_caches()
    found: dict[str, dict[str, EntryPoint]] = {}
    for point in entry_points(group=group):
        # One object that is registered twice, as by a package and its fork, is no conflict.
        found.setdefault(point.name.lower(), {}).setdefault(point.value, point)
    return {name: Registration(name, list(found[name].values())) for name in sorted(found)}


@dataclass(kw_only=True)
class Registry(Generic[T]):
    """Loads and checks the members of one group."""

    group: str
    noun: str
    error: type[CheckpointError]
    fault: Callable[[Any], str | None]
    """What is wrong with a loaded object, as the rest of a sentence about it, or `None`."""

    def load(self, registration: Registration) -> T:
        noun, name, points = self.noun, registration.name, registration.points
        # Checked before any import: stevedore does not count a duplicate that fails to load.
        if len(points) > 1:
            packages = " and ".join(sorted(map(str, registration.packages)))
            raise self.error(f'The {noun} "{name}" is provided by {packages}. Uninstall all but one.')

        class Driver(DriverManager[Any]):
            def list_entry_points(self) -> list[EntryPoint]:
                return points

        which = f'The {noun} "{name}" from {registration.packages[0]}'
        try:
            loaded = Driver(self.group, points[0].name).extensions[0].plugin
        except (Exception, SystemExit) as error:
            raise self.error(
                f"{which} cannot be imported: {type(error).__name__}: {printable(error)}. "
                f"Reinstall that package, or choose another {noun}."
            ) from error
        if fault := self.fault(loaded):
            raise self.error(f"{which} ({points[0].value}) {fault}.")
        return cast(T, loaded)

    def load_all(self) -> Iterator[tuple[Registration, T | CheckpointError]]:
        """Each member, or the reason why it cannot be used."""
        for registration in registered(self.group).values():
            try:
                yield registration, self.load(registration)
            except self.error as error:
                yield registration, error
