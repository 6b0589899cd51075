"""Prints the declared lower bounds as exact pins: all of them, or those of the packages named.

`make test-oldest` installs these, so there is no second list to keep in step with pyproject.toml.
"""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECTS = [ROOT, *sorted(file.parent for file in ROOT.glob("plugins/*/pyproject.toml"))]
# The tools have no bounds, and DeepSpeed and torchtitan have make targets of their own.
_UNPINNED_EXTRAS = ("dev", "deepspeed", "torchtitan")


def _requirements(project):
    table = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    yield from table["dependencies"]
    for extra, requirements in table["optional-dependencies"].items():
        if extra not in _UNPINNED_EXTRAS:
            yield from requirements


def lower_bounds():
    bounds = {}
    for project in PROJECTS:
        for requirement in _requirements(project):
            if requirement.startswith("zero-ckpt"):
                continue
            found = re.fullmatch(r"([\w-]+)>=([\d.]+)(,<[\d.]+)?", requirement)
            if not found:
                raise ValueError(f"{requirement!r} in {project} needs a lower bound, as in name>=1.2.")
            if bounds.setdefault(found[1], found[2]) != found[2]:
                raise ValueError(f"{found[1]} has two lower bounds: {bounds[found[1]]} and {found[2]}.")
    return bounds


if __name__ == "__main__":
    bounds = lower_bounds()
    print(*(f"{name}=={bounds[name]}" for name in sys.argv[1:] or bounds))
