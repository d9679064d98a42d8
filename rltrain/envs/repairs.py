"""Makes resets work that Gymnasium's wrappers and vector envs would get wrong.

Envs are changed in place: another wrapper would shift the wrappers' states in a checkpoint.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from gymnasium.wrappers.vector import NormalizeObservation

from rltrain.core.errors import InputError
from rltrain.core.settings import parameters_of


def layers(env: Any) -> Iterator[Any]:
    """The env and those inside it that are in this process, outermost first."""
    yield env
    if isinstance(env, SyncVectorEnv):
        for member in env.envs:
            yield from layers(member)
    elif (inner := wrapped_by(env)) is not None:
        yield from layers(inner)


def wrapped_by(env: Any) -> Any:
    """What a wrapper wraps, also one of legacy gym or ManiSkill's vector env. None for any other env."""
    if getattr(env, "unwrapped", env) is env:
        return None
    if "aec_env" in vars(env):  # PettingZoo's conversion from turns
        return env.aec_env
    return env.env if hasattr(env, "env") else vars(env).get("_env")


def accept_reset_options(env: Any) -> None:
    """Wrappers pass ``options=None`` on, which ``reset(self, seed=None)`` does not take."""
    for layer in layers(env):
        is_single_env = hasattr(layer, "unwrapped") and not isinstance(layer, VectorEnv)
        if is_single_env and _takes(layer, "seed") and not _takes(layer, "options"):
            layer.reset = partial(_without_options, layer.reset)


def require_reset_options(name: str, vector: VectorEnv) -> None:
    """A vector env is told in them which of its envs to reset."""
    if not _takes(vector, "options"):
        raise InputError(
            f"The reset() of the vector env {name} takes no options, so its envs cannot be reset one by one. "
            "Define reset(self, *, seed=None, options=None), and honour or pass on options['reset_mask']."
        )


def allow_partial_resets(vector: VectorEnv, undo: ExitStack) -> None:
    """NormalizeObservation refuses them, since its statistics then count the other envs' observations twice."""
    for layer in layers(vector):
        if type(layer).reset is NormalizeObservation.reset:
            layer.reset = partial(VectorObservationWrapper.reset, layer)
            undo.callback(vars(layer).pop, "reset", None)


def cancel_autoresets(vector: VectorEnv, ended: np.ndarray) -> None:
    """Without shared memory, a worker of AsyncVectorEnv spends its next step on a reset even if it has just had one.

    So each is given that step now, with its env's reset switched off: a real one might skip a scenario.
    """
    if not isinstance(vector, AsyncVectorEnv) or vector.shared_memory:
        return
    if vector.autoreset_mode != AutoresetMode.NEXT_STEP:
        return
    switch_off: Any = "_call", ("__setattr__", ("reset", partial(tuple, (None, {}))), {})
    switch_on: Any = "_call", ("__delattr__", ("reset",), {})
    for row in np.flatnonzero(ended):
        for command in switch_off, ("step", None), switch_on:
            vector.parent_pipes[row].send(command)
            vector.parent_pipes[row].recv()


def _takes(env: Any, argument: str) -> bool:
    parameters, takes_any = parameters_of(env.reset)
    return takes_any or argument in parameters


def _without_options(reset: Callable[..., Any], *arguments: Any, options: Any = None, **keywords: Any) -> Any:
    return reset(*arguments, **keywords)
