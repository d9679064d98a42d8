"""What a goal env says of other goals than the one that it set."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rltrain.core.errors import InputError, brief_fault
from rltrain.core.isolation import ENVS
from rltrain.core.seeding import separate_randomness
from rltrain.core.tree import KeyPath, leaves
from rltrain.envs.batch import EnvBatch, EnvLoop
from rltrain.envs.factory import EnvFactory
from rltrain.transforms.arrays import parts_of

Infos = Mapping[str, np.ndarray]  # the env's frame fields, which are all that is stored of its info


class Goals:
    """Asks an env of its own, which is never stepped. ``achieved`` and ``desired`` are paths in an observation."""

    def __init__(self, envs: EnvFactory) -> None:
        self._envs, self.id, self.info_fields = envs, envs.id, envs.info_fields
        self.achieved, self.desired = (_find(envs, name) for name in ("achieved_goal", "desired_goal"))
        self._dtype = next(part.dtype for place, part in parts_of(envs.spaces.raw) if place[-1:] == self.achieved[-1:])
        self.endings = [0, 0]  # how many of the env's own successes did not end their episode, and how many did
        self._batch: EnvBatch | None = None
        self._methods: dict[str, _ForRows] = {}
        try:
            self.has_terminations = "compute_terminated" in self._open()
        finally:
            self.close()

    @property
    def success_has_ended(self) -> bool:
        return self.endings[1] > self.endings[0]

    def rewards(self, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        return self._ask("compute_reward", achieved, desired, infos)

    def terminations(self, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        return self._ask("compute_terminated", achieved, desired, infos) != 0

    def successes(self, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        """Where the reward is that for being exactly at the goal."""
        return self.rewards(achieved, desired, infos) >= self.rewards(desired, desired, infos)

    def close(self) -> None:
        if self._batch is not None:
            self._batch.close()
        self._batch, self._methods = None, {}

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        method, count = (self._methods or self._open())[name], len(achieved)
        rows = [dict(zip(infos, row, strict=True)) for row in zip(*infos.values(), strict=True)] or [{}] * count
        try:
            with ENVS:
                values = method(achieved.astype(self._dtype), desired.astype(self._dtype), rows)
        except KeyError as error:
            raise InputError(
                f"{name} of {self.id} reads {error} from the info, which replay does not store. "
                "Declare it in the env's frame_fields."
            ) from error
        if not np.isfinite(values).all():
            raise InputError(f"{name} of {self.id} gives {values[~np.isfinite(values)][0]} for an achieved goal.")
        return values

    def _open(self) -> dict[str, "_ForRows"]:
        if not self._envs.is_playable or self._envs.traits.steps_as_one or len(set(self._envs.tasks)) > 1:
            raise InputError("replay_buffer=hindsight needs env.id to be one Gymnasium env, for its compute_reward.")
        with separate_randomness(0):
            self._batch = batch = self._envs.open_for_evaluation()
            assert isinstance(batch, EnvLoop)
            batch.reset(range(len(batch.envs)))
        if not (env := batch.envs[0]).has_wrapper_attr("compute_reward"):
            raise InputError(
                f"replay_buffer=hindsight needs {self.id} to have compute_reward(achieved, desired, info)."
            )
        goal, infos = (
            batch.frames["obs", *self.achieved][:1].numpy(),
            {name: batch.frames[name][:1].numpy() for name in self.info_fields},
        )
        for name in filter(env.has_wrapper_attr, ("compute_reward", "compute_terminated")):
            self._methods[name] = _ForRows(env.get_wrapper_attr(name))
            try:
                self._ask(name, goal, goal, infos)
            except InputError:
                raise
            except Exception as error:
                if name == "compute_reward" or not isinstance(error, NotImplementedError):
                    raise InputError(
                        f"{name}(achieved, desired, info) of {self.id} fails: {brief_fault(error)}."
                    ) from error
                del self._methods[name]  # a base class only declares it
        return self._methods


class _ForRows:
    """Calls a method once for all rows if that gives what a call for each row does. Many take only one."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._takes_rows: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, infos: list[Any]) -> np.ndarray:
        if self._takes_rows and (together := self._together(achieved, desired, infos)) is not None:
            return together
        singly = np.array([*map(self._method, achieved, desired, infos)], np.float64).reshape(len(infos))
        if self._takes_rows is None and len(infos) not in (0, 1, *achieved.shape[1:]):
            together = self._together(achieved, desired, infos)
            self._takes_rows = together is not None and np.allclose(together, singly)
        return singly

    def _together(self, achieved: np.ndarray, desired: np.ndarray, infos: list[Any]) -> np.ndarray | None:
        with suppress(Exception):
            return np.asarray(self._method(achieved, desired, infos), np.float64).reshape(len(infos))
        return None


def _find(envs: EnvFactory, name: str) -> KeyPath:
    raw = [part.shape for place, part in parts_of(envs.spaces.raw) if place[-1:] == (name,)]
    for path, field in leaves(envs.spaces.specs.obs):
        if path[-1:] == (name,) and raw[:1] == [field.shape]:
            return path
    if raw:
        raise InputError(
            f"replay_buffer=hindsight needs {name} as the env gives it, and {', '.join(envs.spaces.steps)} "
            "changes it. Name the other entries in that transform's keys."
        )
    raise InputError(
        f"replay_buffer=hindsight needs a goal env, whose Dict observation has achieved_goal and desired_goal, "
        f"and {envs.id} has no {name}. Use replay_buffer=uniform."
    )
