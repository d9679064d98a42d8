"""The contract of a hook."""

from typing import TYPE_CHECKING, Any, ClassVar

from tensordict import TensorDict

from rltrain.core.origins import Remembered

if TYPE_CHECKING:
    from rltrain.trainer.trainer import Trainer


class Hook(Remembered):
    """Watches or steers a run. Override the methods that you need."""

    state_key: ClassVar[str | None] = None  # names its state in checkpoints. By default, and in a subclass: its class

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first rollout."""

    def on_batch(self, trainer: "Trainer", batch: TensorDict) -> None:
        """A ``[time, env]`` rollout has been collected. It is safe to keep, and changes to it are learned from."""

    def on_iteration_end(self, trainer: "Trainer") -> None:
        """The updates on that rollout are done."""

    def on_end(self, trainer: "Trainer") -> None:
        """Training has finished."""

    def close(self, trainer: "Trainer") -> None:
        """Release what ``on_start`` opened. Unlike ``on_end``, this is called however the run ends."""

    def state_dict(self) -> dict[str, Any]:
        """What the hook must remember to continue: tensors, arrays and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
