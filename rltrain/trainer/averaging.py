"""Ends a run on the mean of the actor's latest weights (Izmailov et al., 2018), for a steadier policy."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.console import log
from rltrain.core.tree import map_leaves
from rltrain.trainer.resets import state_tensors

_MOST_SAMPLES = 1000  # a sample after every frame would slow a small network's run


class WeightAverage:
    """The mean of an actor's weights and statistics, sampled evenly over the last ``share`` of a run."""

    def __init__(self, share: float) -> None:
        self.share = share
        self.restart()

    def restart(self) -> None:
        """Forget the iterations so far."""
        self._count, self._means, self._replaced = 0, dict[str, Tensor](), dict[str, Tensor]()

    def advance(self, actor: nn.Module, frames: int, total_frames: int, every: Callable[[int], bool]) -> None:
        """After an iteration's updates, given ``Trainer.every``. At ``total_frames`` the mean replaces the weights."""
        if not self.share or frames <= (1 - self.share) * total_frames:
            self.restart()  # a budget that has grown leaves the earlier iterations behind
            return
        is_last = frames >= total_frames
        if not (is_last or every(math.ceil(self.share * total_frames / _MOST_SAMPLES))):
            return
        weights = _weights_of(actor)
        self._count += 1
        for name, tensor in weights.items():
            mean = self._means.get(name, tensor).to(tensor)
            self._means[name] = torch.where(mean == tensor, mean, mean.lerp(tensor, 1 / self._count))  # keeps a -inf
        if is_last:
            self._replaced = {name: tensor.clone() for name, tensor in weights.items()}
            for name, tensor in weights.items():
                tensor.copy_(self._means[name])
            log.info(f"The final policy is the mean of the actor's late weights (samples: {self._count:,}).")

    def take_back(self, actor: nn.Module) -> None:
        """Before an iteration. If a finished run goes on, it trains from the weights that the mean replaced."""
        if self._replaced:
            for name, tensor in _weights_of(actor).items():
                if name in self._replaced and tensor.equal(self._means[name].to(tensor)):  # or else the user has set it
                    tensor.copy_(self._replaced[name])
            self._replaced = {}

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "means": self._means, "replaced": self._replaced}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._means, self._replaced = (map_leaves(torch.clone, state.get(key, {})) for key in ("means", "replaced"))


def _weights_of(actor: nn.Module) -> dict[str, Tensor]:
    return {name: each.detach() for name, each in state_tensors(actor).items() if each.is_floating_point()}
