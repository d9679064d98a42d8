"""JaxMARL's SMAX: the allies of a StarCraft-like battle, against its scripted enemy."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import torch
from gymnasium import spaces
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX, HeuristicEnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO, SMAX

from rltrain.core.errors import InputError
from rltrain.core.settings import parameters_of
from rltrain.core.team import OWN, STATE
from rltrain.envs.adapters.jax import JaxSimulator, JaxStep, photograph, require_known, require_settings
from rltrain.envs.lineup import Casting
from rltrain.envs.simulator import Transitions
from rltrain.envs.team_simulator import TeamSimulator
from rltrain.transforms.arrays import MASK_KEY


class SmaxSimulator(TeamSimulator):
    """A unit terminates as it dies, and is absent from then on. The info says whether the battle is ``won``."""

    restorable = True
    render_fps = 4

    def __init__(
        self, env: Any, num_envs: int, max_episode_steps: int | None, casting: Casting, device: Any = None
    ) -> None:
        if not isinstance(env, EnemySMAX):
            raise InputError(f"Of JaxMARL's envs, rltrain runs HeuristicEnemySMAX and not {type(env).__name__}.")
        self._battles = battles = copy.copy(_compiled(env, num_envs, max_episode_steps, device))
        seen: Any = battles.observation_space
        own, action = spaces.Box(-np.inf, np.inf, (env.obs_size,)), spaces.Box(0, 1, (4,))
        pair: Any = own, action
        if env.action_type == "discrete":
            count = env.num_ally_actions
            pair = spaces.Dict([(OWN, own), (MASK_KEY, spaces.MultiBinary(count))]), spaces.Discrete(count)
        lineup = casting.lineup or casting.cast(dict.fromkeys(env.agents, pair), seen[STATE])
        super().__init__(lineup, num_envs, battles.device)
        self._alive = self._everyone

    @staticmethod
    def make(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None = None) -> Any:
        return _Battles.make(env_id, kwargs, max_episode_steps)

    def reset(self, seeds: Sequence[int]) -> Any:
        self._returns, self._alive = torch.zeros_like(self._returns), self._everyone
        return self._observe(self._battles.reset(seeds), self._everyone, self._everyone)

    def step(self, action: Any) -> Transitions:
        step, acted = self._battles.step(action), self._alive
        ended = step.terminated | step.truncated
        survives = torch.stack([step.next_obs["alive"][name] for name in self.lineup.names], 1)
        terminated = acted & (~survives | step.terminated[:, None])
        truncated = acted & ~terminated & step.truncated[:, None]
        rewards, new = step.reward[:, None] * acted, ended[:, None].expand_as(acted)
        self._alive = survives | new
        next_obs = self._observe(step.next_obs, survives & ~new, ~self._everyone)
        info = {**step.info, **self._pay(rewards, terminated, truncated, ended)}
        obs = self._observe(step.obs, self._alive, new)
        return Transitions(next_obs, rewards.mean(1), step.terminated, step.truncated, obs, info)

    def render(self) -> Any:
        return self._battles.render()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._battles.state_dict() | {"alive": self._alive}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._battles.load_state_dict(state)
        self._alive = state["alive"].to(self.device, copy=True)

    def _observe(self, obs: Any, present: torch.Tensor, new: torch.Tensor) -> Any:
        return self._joint(obs["agents"], present, new, obs[STATE])


class _Battles(JaxSimulator):
    """The battles as a single agent would see them. The reward is the team's."""

    @staticmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
        require_known("smax", env_id, MAP_NAME_TO_SCENARIO)
        known = {*parameters_of(SMAX)[0], *parameters_of(HeuristicEnemySMAX)[0]}
        require_settings(env_id, kwargs, known - {"scenario", "num_allies", "num_enemies"})  # the map sets these
        limit = {"max_steps": max_episode_steps} if max_episode_steps else {}
        return _map(env_id, json.dumps({**limit, **kwargs}))

    def _start(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self._env.reset(key)
        return state, self._show(obs, state)

    def _advance(self, key: jax.Array, state: Any, action: Any) -> JaxStep:
        env = self._env
        obs, state, rewards, dones, _ = env.step_env(key, state, action)
        allies, enemies = (side.any() for side in jax.numpy.split(state.state.unit_alive, [env.num_allies]))
        reward, info = rewards[env.agents[0]], {"won": allies & ~enemies}
        return JaxStep(state, self._show(obs, state), reward, ~(allies & enemies), dones["__all__"], info)

    def _show(self, obs: Mapping[str, Any], state: Any) -> dict[str, Any]:
        env = self._env
        seen = {name: obs[name] for name in env.agents}
        if env.action_type == "discrete":
            seen = {name: {OWN: obs[name], MASK_KEY: mask != 0} for name, mask in env.get_avail_actions(state).items()}
        alive = {name: state.state.unit_alive[place] for place, name in enumerate(env.agents)}
        return {"agents": seen, "alive": alive, STATE: obs["world_state"]}

    def _draw(self, state: Any) -> np.ndarray:
        import matplotlib.pyplot as plt

        battle = state.state
        shots = dict(zip(self._env.all_agents, battle.prev_attack_actions, strict=True))
        return photograph(lambda: self._env.init_render(plt.subplots()[1], (None, battle, shots), 0, int(battle.step)))


@lru_cache(8)
def _map(name: str, settings: str) -> Any:
    kwargs = {key: jax.numpy.asarray(it) if isinstance(it, list) else it for key, it in json.loads(settings).items()}
    return HeuristicEnemySMAX(scenario=MAP_NAME_TO_SCENARIO[name], **kwargs)


_compiled = lru_cache(8)(_Battles)  # or each evaluation would compile again, for longer than it plays
