"""All that `zero_core` uses of `engines`. The two are released together, so this is not a public interface.

ZeRO says only where each parameter's pieces live: by a `Sharded` for each weight, given to `describe_module`
and `ModuleLoad`, and by a `ParameterPieces` for each parameter of an `OptimizerState`. What is saved, how
it is matched and what is refused are the same as without ZeRO. Names are imported on first use.
"""

from typing import TYPE_CHECKING

from engines.runtime.lazy import exports

if TYPE_CHECKING:
    from engines.checkpointer.front import Checkpointer as Checkpointer
    from engines.checkpointer.front import prepare_together as prepare_together
    from engines.config import CheckpointConfig as CheckpointConfig
    from engines.config import Config as Config
    from engines.config import ConfigSource as ConfigSource
    from engines.config import ZeroConfig as ZeroConfig
    from engines.config import load_config as load_config
    from engines.config.problems import suggestion as suggestion
    from engines.convert.formats.peft import is_saved_module as is_saved_module
    from engines.convert.live import ExportHandle as ExportHandle
    from engines.convert.live import save_pretrained as save_pretrained
    from engines.format.regions import Box as Box
    from engines.saving.handle import SaveHandle as SaveHandle
    from engines.staging.devices import HostBuffer as HostBuffer
    from engines.state.changes import OptimizerSettings as OptimizerSettings
    from engines.state.changes import Rename as Rename
    from engines.state.fence import Fence as Fence
    from engines.state.model_configs import model_configs as model_configs
    from engines.state.module_loading import ModuleLoad as ModuleLoad
    from engines.state.module_loading import is_module_state as is_module_state
    from engines.state.module_parts import ModuleParts as ModuleParts
    from engines.state.modules import as_tensor as as_tensor
    from engines.state.modules import check_loadable as check_loadable
    from engines.state.modules import describe_module as describe_module
    from engines.state.modules import is_dense as is_dense
    from engines.state.new_names import module_with_new_names as module_with_new_names
    from engines.state.optimizer_matching import GroupMember as GroupMember
    from engines.state.optimizers import OptimizerState as OptimizerState
    from engines.state.optimizers import ParameterPieces as ParameterPieces
    from engines.state.optimizers import numbered_parameters as numbered_parameters
    from engines.state.own_code import OwnCode as OwnCode
    from engines.state.own_code import note_metadata as note_metadata
    from engines.state.own_code import saves_itself as saves_itself
    from engines.state.parameter_index import ParameterIndex as ParameterIndex
    from engines.state.parameter_index import changes_only_in_step as changes_only_in_step
    from engines.state.parameter_index import note_step as note_step
    from engines.state.protocol import SaveContext as SaveContext
    from engines.state.recurring import Memo as Memo
    from engines.state.recurring import Recurring as Recurring
    from engines.state.recurring import glance as glance
    from engines.state.resizing import can_resize as can_resize
    from engines.state.restore import LoadContext as LoadContext
    from engines.state.rng import RngState as RngState
    from engines.state.sharded import Piece as Piece
    from engines.state.sharded import Sharded as Sharded
    from engines.state.sharded import Spread as Spread
    from engines.state.sharded import is_dtensor as is_dtensor
    from engines.state.stored import Stored as Stored
    from engines.state.subclasses import wraps_tensors as wraps_tensors
    from engines.state.tokenizers import GivenTokenizer as GivenTokenizer
    from engines.state.wrappers import plain_key as plain_key
    from engines.state.wrappers import wrapped_key as wrapped_key
    from engines.trees import map_leaves as map_leaves
else:
    __all__, __getattr__, __dir__ = exports(__name__)
