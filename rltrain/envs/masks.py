"""Moves a mask of legal actions into the observation, where policies and replay find it."""

from itertools import zip_longest
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rltrain.core.errors import InputError
from rltrain.core.transfers import as_array
from rltrain.envs.actions import ActionDecoder, limit_actions
from rltrain.transforms.arrays import MASK_KEY, is_mask, parts_of, shown

MASK_METHOD = "action_masks"


class MaskInObservation(gym.Wrapper):
    """Takes the mask from ``info["action_mask"]``, or else from the env's ``action_masks()``."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._actions = env.action_space  # a wrapper would look it up through every layer
        self._options = sum(ActionDecoder(limit_actions(self._actions, 1e9)).spec.choices)
        if not self._options:
            raise InputError(f"env.action_mask=true needs discrete actions, and the env has {env.action_space}.")
        if any(is_mask(place) for place, _ in parts_of(env.observation_space)):
            raise InputError("The observation holds an action_mask already, which is used. Remove env.action_mask.")
        self.observation_space = spaces.Dict(
            [("observation", env.observation_space), (MASK_KEY, spaces.MultiBinary(self._options))]
        )

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return self._join(obs, info, ended=False), info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._join(obs, info, terminated or truncated), reward, terminated, truncated, info

    def _join(self, obs: Any, info: dict[str, Any], ended: bool) -> dict[str, Any]:
        if MASK_KEY in info:
            mask = info[MASK_KEY]
        elif self.env.has_wrapper_attr(MASK_METHOD):
            mask = self.env.get_wrapper_attr(MASK_METHOD)()
        elif ended:  # nothing is chosen here, so an env need not give one
            mask = np.ones(self._options, bool)
        else:
            raise InputError(f"env.action_mask=true, but the env gives no info['{MASK_KEY}'] or {MASK_METHOD}().")
        return {"observation": obs, MASK_KEY: _flatten(mask, self._actions) != 0}


def require_flat_mask(observation: gym.Space) -> None:
    """A mask that is split into parts would be read as plain inputs, and limit nothing."""
    for place, _ in parts_of(observation):
        if MASK_KEY in place[:-1]:
            raise InputError(
                f"{shown(place[: place.index(MASK_KEY) + 1])} must be one Box or MultiBinary, not a Dict or Tuple. "
                "Join its parts, or give it in the info instead and set env.action_mask=true."
            )


def _flatten(mask: Any, space: Any) -> np.ndarray:
    """For several choices, envs give one long mask, or one for each part as Gymnasium's ``sample`` takes them."""
    parts: list[tuple[Any, Any]]
    if isinstance(mask, dict) and isinstance(space, spaces.Dict):
        parts = [(mask.get(key), part) for key, part in space.items()]
    elif isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0]):
        parts = list(zip_longest(mask, space.spaces if isinstance(space, spaces.Tuple) else ()))
    else:
        return as_array(mask).ravel()
    return np.concatenate([[], *(_flatten(*part) for part in parts if part[0] is not None)])
