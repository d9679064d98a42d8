"""VMAS's scenarios, which step all their envs at once in torch."""

import copy
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import vmas
from gymnasium import Space, spaces
from torch import Tensor
from vmas.scenarios import load as load_scenario
from vmas.simulator.environment import Environment

from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError, suggest
from rltrain.core.tree import map_leaves
from rltrain.envs.access import Access
from rltrain.envs.heap import Heap, UnseenStateError
from rltrain.envs.lineup import Casting
from rltrain.envs.simulator import Transitions
from rltrain.envs.team_simulator import TeamSimulator

_CPU = torch.device("cpu")
_MANY_ENVS = 32  # in a smaller batch, another axis may well be as long as that of the envs


class VmasSimulator(TeamSimulator):
    """Takes a made env, a scenario, or a scenario with the keywords for ``vmas.make_env``."""

    def __init__(
        self, env: Any, num_envs: int, max_episode_steps: int | None, casting: Casting, device: torch.device = _CPU
    ) -> None:
        env, kwargs = env if isinstance(env, tuple) else (env, {})
        self._random = [torch.get_rng_state(), np.random.get_state(), random.getstate()]
        self.has_own_size = isinstance(env, Environment)
        with self._own_randomness():
            self._env = env = copy.copy(env) if self.has_own_size else _build(env, num_envs, device, kwargs)
        env.dict_spaces, env.terminated_truncated, env.grad_enabled = True, True, False
        env.max_steps = min(filter(None, (env.max_steps, max_episode_steps)), default=None)
        super().__init__(casting.lineup or casting.cast(_spaces_of(env), is_fixed=True), env.num_envs, env.device)
        self.render_fps = 1 / env.world.dt
        entities = {f"entity {place}": entity for place, entity in enumerate(env.world.entities)}
        self._heap, self._resets_at_once = Heap({"scenario": env.scenario, **entities}), env.num_envs >= _MANY_ENVS

    @property
    def restorable(self) -> bool:  # type: ignore[override]
        try:
            self._heap.save()
        except UnseenStateError:
            return False
        return True

    @staticmethod
    def make(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None = None) -> Any:
        known = [file.stem for file in Path(vmas.__file__).parent.glob("scenarios/**/[!_]*.py")]
        if env_id not in known:
            raise InputError(f"env.id={env_id}: vmas has no such scenario. {suggest(env_id, known)}")
        return load_scenario(f"{env_id}.py").Scenario(), kwargs

    def reset(self, seeds: Sequence[int]) -> Any:
        self._returns = torch.zeros_like(self._returns)
        with self._own_randomness():
            return self._joint(self._env.reset(seed=seeds[0]), self._everyone, self._everyone)

    def step(self, action: Any) -> Transitions:
        with self._own_randomness():
            actions = {name: own.reshape(self.num_envs, -1) for name, own in action.items()}
            seen, paid, terminated, truncated, infos = self._env.step(actions)
            terminated = self._column(terminated, "done()").bool()
            truncated, ended = truncated & ~terminated, truncated | terminated
            rewards = torch.stack([self._column(paid[name], f"reward({name})") for name in self.lineup.names], 1)
            flags = [flag[:, None].expand_as(rewards) for flag in (terminated, truncated, ended)]
            obs = next_obs = self._joint(seen, ~flags[2], ~self._everyone)
            if ended.any():
                obs = self._joint(self._restart(ended, seen), self._everyone, flags[2])
        info = _with_means(infos) | self._pay(rewards := rewards.float(), flags[0], flags[1], ended)
        return Transitions(next_obs, rewards.mean(1), terminated, truncated, obs, info)

    def accesses(self) -> list[Access]:
        return [Access(self._env.scenario)]

    def render(self) -> Any:
        with self._own_randomness():
            return self._env.render(mode="rgb_array")

    def state_dict(self) -> dict[str, Any]:
        own = {"world": self._heap.save(), "steps": self._env.steps.clone(), "random": list(self._random)}
        return super().state_dict() | own | {"resets_at_once": self._resets_at_once}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self._heap.load(state["world"], self.device)
        except UnseenStateError as error:
            raise InputError(f"The scenario has changed since it was saved: {error}. Start a new run.") from None
        super().load_state_dict(state)
        self._env.steps, self._random = state["steps"].to(self.device, copy=True), list(state["random"])
        self._resets_at_once = state["resets_at_once"]

    def close(self) -> None:
        if self._env.viewer is not None:
            self._env.viewer.close()

    def _restart(self, ended: Tensor, seen: Mapping[str, Any]) -> Any:
        """Each reset of VMAS's would observe all envs. Here they are observed once, after the last."""
        rows = ended.nonzero()[:, 0]
        if len(rows) == self.num_envs:
            return self._env.reset()
        if not (len(rows) > 1 and self._resets_at_once and self._reset_at_once(ended)):
            for row in rows.tolist():
                self._env.reset_at(row, return_observations=False)
        (fresh,) = self._env.get_from_scenario(True, get_rewards=False, get_infos=False, get_dones=False)
        # The others keep what they saw, since to observe may add noise.
        return map_leaves(lambda old, new: old.index_copy(0, rows, new[rows]), seen, fresh)

    def _reset_at_once(self, ended: Tensor) -> bool:
        """To reset one env takes about as long as to reset all. So all are, and those that go on are put back."""
        mark, steps = None, self._env.steps
        try:
            mark = self._heap.mark()
            self._env.reset(return_observations=False)
            mark.restore_rows(~ended)
        except UnseenStateError as error:
            log.debug(f"The scenario's envs are reset one by one, because of {error}.")
            self._resets_at_once = False
            if mark:
                mark.restore()
        self._env.steps = steps.masked_fill(ended, 0)
        return self._resets_at_once

    def _column(self, values: Tensor, source: str) -> Tensor:
        if values.numel() != self.num_envs:
            shape = list(values.shape)
            raise RunError(f"The scenario's {source} has the shape {shape}. It must give one value for each env.")
        return values.reshape(-1)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """All envs of a process draw from one state of VMAS's, so an evaluation would change what training draws."""
        shared = Environment.vmas_random_state
        others, shared[:] = list(shared), self._random
        try:
            yield
        finally:
            self._random, shared[:] = list(shared), others


def _build(scenario: Any, num_envs: int, device: torch.device, kwargs: Mapping[str, Any]) -> Environment:
    if taken := kwargs.keys() & {"num_envs", "device", "seed", "wrapper"}:
        raise InputError(f"rltrain gives VMAS its {min(taken)} itself. Remove env.kwargs.{min(taken)}.")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Scenario kwargs")
        try:
            return vmas.make_env(scenario, num_envs, device, **kwargs)
        except UserWarning as unused:
            raise InputError(f"{str(unused).partition(' This will')[0]} Remove them from env.kwargs.") from None


def _spaces_of(env: Environment) -> dict[str, tuple[Space, Space]]:
    if len({agent.name for agent in env.agents}) < len(env.agents):
        raise InputError("Two agents of the scenario have the same name. Give each its own.")
    seen = env.observation_space.spaces
    return {
        agent.name: (
            _convert(seen[agent.name if isinstance(seen, Mapping) else place]),
            _convert(env.get_agent_action_space(agent)),
        )
        for place, agent in enumerate(env.agents)
    }


def _convert(space: Any) -> Space:
    """From legacy gym's."""
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _convert(part) for key, part in space.spaces.items()})
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    return spaces.Discrete(space.n) if hasattr(space, "n") else spaces.Box(space.low, space.high)


def _with_means(infos: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """For ``env.log_info``: each agent's under its name, and each number's mean over the agents that give it."""
    numbers: dict[str, list[Tensor]] = {}
    for info in infos.values():
        for key, value in info.items():
            if isinstance(value, Tensor) and value.ndim and value.numel() == len(value):
                numbers.setdefault(key, []).append(value.reshape(-1).float())
    return {**infos, **{key: torch.stack(each).mean(0) for key, each in numbers.items()}}
