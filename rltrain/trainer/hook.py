"""The contract of a hook."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from tensordict import TensorDict

from rltrain.core.errors import InputError
from rltrain.core.isolation import HOOKS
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
        """Take back what ``state_dict`` gave. It is called after ``on_start``."""


class FunctionHook(Hook):
    """Calls a plain function with the trainer after each iteration."""

    def __init__(self, function: Callable[["Trainer"], object]) -> None:
        self._function = HOOKS(function)

    def on_iteration_end(self, trainer: "Trainer") -> None:
        self._function(trainer)


def as_hook(given: Any) -> Hook:
    if isinstance(given, type):
        raise InputError(f"A hook must be an instance or a function, so write {given.__name__}().")
    if hasattr(given, "on_iteration_end"):
        hook: Hook = given
        return hook
    try:
        inspect.signature(given).bind("trainer")
    except TypeError:
        name = getattr(given, "__name__", type(given).__name__)
        raise InputError(f"The hook {name} must be an rltrain.Hook, or a function that takes the trainer.") from None
    return FunctionHook(given)
