"""The state of a data loader that accelerate has prepared."""

from __future__ import annotations

from typing import Any

import torch

from engines.state.protocol import SaveContext
from engines.state.restore import ELSEWHERE, LoadContext
from engines.state.sharded import PerRank


class LoaderState:
    """The number of the pass, what shuffles it, and for a stateful loader each rank's position in it."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._sampler = loader, loader.get_sampler()
        self._generator = getattr(loader, "synchronized_generator", None) or getattr(
            self._sampler, "generator", None
        )

    def checkpoint_state(self, context: SaveContext) -> dict[str, Any]:
        loader = self._loader
        # `skip_first_batches` makes another loader, which runs the pass in this one's place.
        running = next(
            (
                other
                for other in loader.gradient_state.dataloader_references
                if other is loader or getattr(other, "skips_batches_of", None) is loader
            ),
            None,
        )
        between_passes = running is None or running.end_of_dataloader
        # Within a pass the generator has moved on already, and could not shuffle that pass again.
        keeps_generator = between_passes and isinstance(self._generator, torch.Generator)
        position = loader.state_dict() if loader.use_stateful_dataloader else None
        return {
            "pass": loader.iteration if running is None else running.iteration + between_passes,
            "generator": self._generator if keeps_generator else None,
            "positioned": position is not None and not position.get("_iterator_finished", True),
            "own": PerRank({"seed": getattr(self._sampler, "initial_seed", None), "position": position}),
        }

    def restore_state(self, saved: Any, context: LoadContext) -> None:
        if not (isinstance(saved, dict) and isinstance(saved.get("own"), PerRank)):
            context.mismatch("a prepared data loader here, but something else in the checkpoint")
            return
        own = {} if saved["own"].value is ELSEWHERE else context.fetch(saved["own"].value)
        if saved["positioned"] and not (own and self._loader.use_stateful_dataloader):
            why = "it is not stateful now" if own else f"it was saved by {context.saved_world_size} processes"
            context.warn(f"{context.name} starts its pass again, since {why}.")
        context.after(lambda: self._restore(saved, own))

    def _restore(self, saved: dict[str, Any], own: dict[str, Any]) -> None:
        loader = self._loader
        loader.iteration = saved["pass"]
        if saved["generator"] is not None and self._generator is not None:
            self._generator.set_state(saved["generator"].get_state())
        if own.get("seed") is not None and hasattr(self._sampler, "initial_seed"):
            self._sampler.initial_seed = own["seed"]
        if own.get("position") is not None and loader.use_stateful_dataloader:
            loader.load_state_dict(own["position"])
            loader.dl_state_dict = own["position"]  # What it would save before its next batch.
