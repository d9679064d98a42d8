"""The pool of earlier policies that a run plays against."""

import copy
from typing import Any

from rltrain.core.seeding import derive_seed
from rltrain.core.team import SelfPlay
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer

_FRAMES_OF_AN_OPPONENT = 500


class OpponentPool(Hook):
    """``snapshots`` holds the weights of the groups' actors by frame count. A full pool keeps the first, which plays
    nearly at random, and drops another by chance, so that it spans the run and is densest near its end.
    """

    state_key = "OpponentPool"

    def __init__(self, settings: SelfPlay, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self.snapshots: dict[int, dict[str, Any]] = {}

    def on_start(self, trainer: Trainer) -> None:
        if not trainer.frames:
            self._take_snapshot(trainer)
            self._choose_opponent(trainer)

    def on_iteration_end(self, trainer: Trainer) -> None:
        if trainer.every(self._settings.snapshot_interval):
            self._take_snapshot(trainer)
        if trainer.every(_FRAMES_OF_AN_OPPONENT):
            self._choose_opponent(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"snapshots": list(self.snapshots.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.snapshots = copy.deepcopy(dict(state["snapshots"]))

    def _take_snapshot(self, trainer: Trainer) -> None:
        if len(counts := list(self.snapshots)) >= self._settings.pool_size:
            del self.snapshots[self._draw(counts[1:] or counts, "snapshot to drop", trainer)]
        self.snapshots[trainer.frames] = copy.deepcopy(trainer.loss.actor.get_submodule("members").state_dict())

    def _choose_opponent(self, trainer: Trainer) -> None:
        chosen = self.snapshots[self._draw(list(self.snapshots), "opponent", trainer)]
        trainer.loss.actor.get_submodule("opponents").load_state_dict(chosen)

    def _draw(self, counts: list[int], stream: str, trainer: Trainer) -> int:
        return counts[derive_seed(self._seed, stream, trainer.frames) % len(counts)]
