"""envpool's simulators, which step in C++ threads."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.core.errors import InputError, import_extra, suggest
from rltrain.envs.access import Access
from rltrain.envs.vector import Parts, VectorSimulator

_OURS = ("num_envs", "batch_size", "seed", "env_seed", "max_num_players")


class EnvPool(VectorSimulator):
    """A pool is seeded only as it is made, so each seeded reset makes a new one."""

    reset_makes_new_envs = True

    def __init__(
        self,
        env_id: str,
        kwargs: Mapping[str, Any],
        max_episode_steps: int | None,
        num_envs: int = 1,
        action_mask: bool = False,
        whole_info: bool = False,
    ) -> None:
        envpool = import_extra("envpool", "envpool")
        if env_id not in (known := envpool.list_all_envs()):
            hint = suggest(env_id, known)
            raise InputError(f"envpool has no env '{env_id}'. {hint if hint.startswith('Did') else ''}".rstrip())
        settings = [key for key in envpool.make_spec(env_id).config._fields if key not in _OURS]
        for key in kwargs:
            if key not in settings:
                raise InputError(f"env.kwargs.{key} cannot be set for envpool's {env_id}. {suggest(key, settings)}")
        self._name, self._kwargs, self.num_envs = env_id, dict(kwargs), num_envs
        if max_episode_steps is not None:
            self._kwargs["max_episode_steps"] = max_episode_steps
        with warnings.catch_warnings(action="ignore"):  # about float64 bounds in its own spaces
            spec = envpool.make_spec(env_id, **self._kwargs)
            self._set_up(spec.gymnasium_observation_space, spec.gymnasium_action_space, action_mask, whole_info)
        self.vector: Any = None

    def accesses(self) -> list[Access]:
        return []

    def render(self) -> None:
        return None

    def close(self) -> None:
        if self.vector is not None:
            self.vector.close()
            self.vector = None

    def _reset(self, seeds: Sequence[int]) -> Any:
        self.close()
        make = import_extra("envpool", "envpool").make_gymnasium
        with warnings.catch_warnings(action="ignore"):
            self.vector = make(self._name, num_envs=self.num_envs, seed=list(seeds), **self._kwargs)
            _ = self.vector.observation_space, self.vector.action_space  # it builds them, and warns, on first use
        return self.vector.reset()

    def _restart(self, ended: Tensor, now: Parts) -> Parts:
        obs, info = self.vector.reset(np.flatnonzero(ended.numpy()).astype(np.int32))
        rows = torch.from_numpy(info["env_id"]).long()
        starts = self._read(obs, info, len(rows), needs_mask=True)
        return [part.index_copy(0, rows, start) for part, start in zip(now, starts, strict=True)]
