"""envpool's simulators, which step in C++ threads."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.core.errors import InputError, import_extra, suggest
from rltrain.envs.access import Access
from rltrain.envs.vector import RowSimulator, Start

_OURS = ("num_envs", "batch_size", "seed", "env_seed", "max_num_players")


class EnvPool(RowSimulator):
    """A pool is seeded only as it is made, so each seeded reset makes a new one."""

    resets_in_step, reset_makes_new_envs = False, True

    def __init__(self, env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> None:
        envpool = import_extra("envpool", "envpool")
        if env_id not in (known := envpool.list_all_envs()):
            hint = suggest(env_id, known)
            raise InputError(f"envpool has no env '{env_id}'. {hint if hint.startswith('Did') else ''}".rstrip())
        settings = [key for key in envpool.make_spec(env_id).config._fields if key not in _OURS]
        for key in kwargs:
            if key not in settings:
                raise InputError(f"env.kwargs.{key} cannot be set for envpool's {env_id}. {suggest(key, settings)}")
        self._id, self._kwargs = env_id, dict(kwargs)
        if max_episode_steps is not None:
            self._kwargs["max_episode_steps"] = max_episode_steps
        with warnings.catch_warnings(action="ignore"):  # about float64 bounds in its own spaces
            spec = envpool.make_spec(env_id, **self._kwargs)
            self.observation_space, self.action_space = spec.gymnasium_observation_space, spec.gymnasium_action_space
        self.vector: Any = None

    def reset(self, seeds: Sequence[int]) -> list[Start]:
        self.close()
        make = import_extra("envpool", "envpool").make_gymnasium
        with warnings.catch_warnings(action="ignore"):
            self.vector = make(self._id, num_envs=len(seeds), seed=list(seeds), **self._kwargs)
            # It builds its spaces, and warns, on first use.
            self.observation_space, self.action_space = self.vector.observation_space, self.vector.action_space
        obs, info = self.vector.reset()
        return self.split(obs, info, len(seeds))

    def restart(self, ended: np.ndarray, now: list[Start], seeds: list[int | None] | None) -> list[Start]:
        rows = np.flatnonzero(ended).astype(np.int32)
        obs, info = self.vector.reset(rows)
        starts = self.split(obs, info, len(rows))
        return [starts[place] for place in np.argsort(info["env_id"])]

    def accesses(self) -> list[Access]:
        return []

    def close(self) -> None:
        if self.vector is not None:
            self.vector.close()
            self.vector = None
