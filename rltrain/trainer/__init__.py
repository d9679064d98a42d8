"""The training loop, the learner, and the contract of a hook."""

import importlib
from typing import TYPE_CHECKING, Any

from rltrain.trainer.agent import Agent
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer

if TYPE_CHECKING:
    from rltrain.hooks.recorder import Recorder
    from rltrain.runs.from_parts import make_trainer

__all__ = ["Agent", "Hook", "Recorder", "Trainer", "make_trainer"]

# Released here, but built on this package, so they are imported on first use.
_HOMES = {"Recorder": "rltrain.hooks.recorder", "make_trainer": "rltrain.runs.from_parts"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
