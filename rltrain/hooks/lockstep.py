"""The hook that keeps several ranks alike."""

from typing import Any

from tensordict import TensorDict

from rltrain.core.errors import RunError
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer

_UPDATES_BETWEEN_COPIES = 1000


class Lockstep(Hook):
    """Equal gradients keep the weights equal on equal machines. Rank 0's are copied now and then all the same: other
    CPUs round differently, and buffers such as batch norm's follow each rank's own data.
    """

    state_key = "Lockstep"

    def __init__(self) -> None:
        self._next_copy = 0

    def on_start(self, trainer: Trainer) -> None:
        _copy_weights(trainer)

    def on_batch(self, trainer: Trainer, batch: TensorDict) -> None:
        _require_same_settings(trainer)  # before they are learned with

    def on_iteration_end(self, trainer: Trainer) -> None:
        _require_same_settings(trainer)  # before they are saved
        trainer.agree_on_stopping()
        if trainer.updates >= self._next_copy or trainer.done:
            self._next_copy = trainer.updates + _UPDATES_BETWEEN_COPIES
            _copy_weights(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"next_copy": self._next_copy}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next_copy = state["next_copy"]


def _copy_weights(trainer: Trainer) -> None:
    modules = trainer.loss, trainer.policy.transforms
    trainer.ranks.copy_from_first(tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))


def _require_same_settings(trainer: Trainer) -> None:
    if trainer.ranks.all_equal(repr(changed := trainer.changes.state_dict())):
        return
    first, *others = trainer.ranks.gather(changed)
    for rank, theirs in enumerate(others, start=1):
        for key in sorted(first.keys() | theirs.keys()):
            if repr(first.get(key)) != repr(theirs.get(key)):
                raise RunError(
                    f"A hook has made {'.'.join(key)} differ between rank 0 and rank {rank}. "
                    "Hooks run on every rank, and must change settings alike on all."
                )
