"""`make test-oldest` tests what the package declares."""

import importlib.metadata

import pytest
import torch
from packaging.version import Version

from tests.oldest.bounds import lower_bounds


def test_every_dependency_has_one_lower_bound():
    assert {"torch", "pydantic", "transformers", "peft", "s3fs"} <= lower_bounds().keys()


@pytest.mark.oldest
def test_the_installed_versions_are_the_lower_bounds():
    bounds = {name: Version(bound) for name, bound in lower_bounds().items()}
    assert {name: Version(importlib.metadata.version(name)) for name in bounds} == bounds


@pytest.mark.oldest
def test_pip_has_not_replaced_the_cpu_build_of_torch():
    assert torch.version.cuda is None
