"""The parts of a Lightning checkpoint that only pickle would keep."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from engines.state.codecs import register_codec
from engines.torch_private import module_versions, set_module_versions

# An attribute of a state dict, which modules read as they load.
_VERSIONS = "state_dict._metadata"
# Beside hyperparameters that are an OmegaConf container, Lightning stores its class.
_CLASS_OF = {"hparams_type": "hyper_parameters", "datamodule_hparams_type": "datamodule_hyper_parameters"}
_BASES = ("LightningModule", "LightningDataModule", "Callback")


def register_codecs(attribute_dict: type[Any]) -> None:
    register_codec(attribute_dict, dict, attribute_dict, name="lightning.AttributeDict")
    if importlib.util.find_spec("omegaconf") is None:
        return
    omegaconf = importlib.import_module("omegaconf")

    def encode(config: Any) -> Any:
        try:
            # It may refer to the rest of a Hydra config, which is not saved.
            return omegaconf.OmegaConf.to_container(config, resolve=True)
        except omegaconf.errors.InterpolationResolutionError:
            return omegaconf.OmegaConf.to_container(config)

    for cls in (omegaconf.DictConfig, omegaconf.ListConfig):
        register_codec(cls, encode, cls, name=f"omegaconf.{cls.__name__}")


def user_classes() -> list[type]:
    """Those that are handed a checkpoint's values. A saved dataclass is looked for in their modules."""
    packages = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
    found = [getattr(package, base) for package in packages for base in _BASES]
    for cls in found:  # It grows meanwhile.
        found.extend(cls.__subclasses__())
    return found


def storable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    stored = dict(checkpoint)
    for key, described in _CLASS_OF.items():
        if key in stored and stored[key] is type(stored.get(described)):
            stored[key] = None
    if (versions := module_versions(stored.get("state_dict"))) is not None:
        stored[_VERSIONS] = versions
    return stored


def restored(stored: dict[str, Any]) -> dict[str, Any]:
    for key, described in _CLASS_OF.items():
        if key in stored and stored[key] is None:
            stored[key] = type(stored[described])
    if (versions := stored.pop(_VERSIONS, None)) is not None and "state_dict" in stored:
        set_module_versions(stored["state_dict"], versions)
    return stored
