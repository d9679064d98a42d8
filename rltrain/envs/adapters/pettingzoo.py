"""PettingZoo's parallel and turn-based envs, as one Gymnasium env with the joint spaces of their lineup."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays
from rltrain.core.seeding import generator_state, is_generator, set_generator_state
from rltrain.core.team import GROUPS, NEW, PLAYED, PRESENT, RETURN, REWARD, STATE, TERMINATED, TRUNCATED
from rltrain.core.transfers import as_array
from rltrain.core.tree import leaf_at, leaves, map_leaves
from rltrain.envs.batch import read_reward
from rltrain.envs.lineup import Casting, Lineup
from rltrain.envs.observations import BadOutputError
from rltrain.envs.repairs import layers
from rltrain.envs.restore import has_state_dict
from rltrain.transforms.arrays import MASK_KEY, is_mask, parts_of

_MOST_STATE = 10_000  # numbers. A larger state is an image, which a critic would read flat


def adapt(env: Any, casting: Casting, max_episode_steps: int | None) -> gym.Env:
    return TurnTaking(env, casting, max_episode_steps) if hasattr(env, "agent_iter") else Simultaneous(env, casting)


class _JointEnv(gym.Env):
    """Each episode is seeded from ``np_random``, so that it can be replayed whatever generator the env uses."""

    takes_turns: bool

    def __init__(self, env: Any, casting: Casting) -> None:
        self.inner = env
        self.lineup = lineup = casting.lineup or self._cast(casting)
        self.observation_space, self.action_space = lineup.observation_space, lineup.action_space
        self.frame_fields, self.metadata = lineup.frame_fields, dict(getattr(env, "metadata", {}))
        self._places = {agent: lineup.names.index(str(agent)) for agent in env.possible_agents}
        self._has_info_mask = {
            agent: not _has_mask(_space(env, "observation", agent)) and _has_mask(lineup.spaces[str(agent)].observation)
            for agent in self._places
        }
        self._obs: dict[str, Any] = {
            key: np.zeros(space.shape, np.float32) for key, space in self.observation_space.items() if space.shape
        }
        self._obs[GROUPS], self._slots, self._masks, option = {}, [], list[Any](), 0
        for group in lineup.team.groups:
            self._obs[GROUPS][group.name] = stacked = arrays(group.specs.zero_obs(len(group.agents)))
            writer, action = lineup.spaces[group.agents[0]].reader.writer(stacked), group.specs.action
            for row in range(len(group.agents)):
                self._slots.append((writer, row))
                options = slice(option, option := option + sum(action.choices))
                self._masks.append(None if action.mask is None else (options, leaf_at(stacked, action.mask)[row]))
        self._blanks = [
            (leaf_at(self._obs[GROUPS][group.name], path), np.reshape(field.starts, field.shape) if field.starts else 0)
            for group in lineup.team.groups
            for path, field in leaves(group.specs.obs)
        ]
        self._flags = np.zeros((3, len(self._places)), bool)
        self._terminated, self._truncated, self._played = self._flags
        self._sums = np.zeros((2, len(self._places)))
        self._rewards, self._returns = self._sums
        self._shown = self._sums.astype(np.float32)  # as the frames hold them, which is the quickest to write
        self._fields = dict(
            zip((REWARD, RETURN, TERMINATED, TRUNCATED, PLAYED), (*self._shown, *self._flags), strict=True)
        )

    @property
    def render_mode(self) -> Any:
        return getattr(self.inner.unwrapped, "render_mode", None)

    @render_mode.setter
    def render_mode(self, mode: Any) -> None:
        self.inner.unwrapped.render_mode = mode

    @property
    def saves_itself(self) -> bool:
        """PettingZoo's own wrappers hold nothing of an episode. Any other may, so the episode is then replayed."""
        *wrappers, own = layers(self.inner)
        return has_state_dict(own) and all(type(each).__module__.startswith("pettingzoo.") for each in wrappers)

    def state_dict(self) -> dict[str, Any]:
        own = self.inner.unwrapped
        generators = {name: generator_state(held) for name, held in vars(own).items() if is_generator(held)}
        return {"own": own.state_dict(), "generators": generators, "arrays": map_leaves(np.copy, self._kept())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()  # which PettingZoo's wrappers insist on
        own = self.inner.unwrapped
        own.load_state_dict(state["own"])
        for name, saved in state["generators"].items():
            set_generator_state(getattr(own, name), saved)
        map_leaves(np.copyto, self._kept(), state["arrays"])
        self._present = set(np.flatnonzero(self._obs[PRESENT]).tolist())
        self._mean_return = sum(self._returns.tolist()) / max(1, int(self._played.sum()))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._flags[:], self._returns[:], self._present, self._mean_return = False, 0, set[int](), 0.0
        self._clear()
        if not (acting := self._begin(int(self.np_random.integers(2**31)))):
            raise RunError("The env has no agents after its reset. Set env.agents there.")
        return self._observe(acting), {}

    def step(self, action: Any) -> Any:
        self._flags[:2], self._rewards[:] = False, 0
        self._clear()
        acting, infos = self._advance(action)
        for place, reward in enumerate(self._rewards.tolist()):
            if reward or place in self._present:
                self._played[place] = True
        self._returns += self._rewards
        # So that the rewards sum to the mean return of the agents that took part.
        before, self._mean_return = self._mean_return, sum(self._returns.tolist()) / np.count_nonzero(self._played)
        self._shown[:] = self._sums
        info = _merged(infos) | self._fields if any(infos.values()) else dict(self._fields)
        is_cut = not acting and bool((self._truncated & ~self._terminated).any())
        return self._observe(acting), self._mean_return - before, not acting and not is_cut, is_cut, info

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def _begin(self, seed: int) -> list[Any]:
        """Reset the env, ``_write`` what it shows, and return who is to act."""
        raise NotImplementedError

    def _advance(self, action: Mapping[str, Any]) -> tuple[list[Any], Mapping[Any, Any]]:
        """Likewise for a step, with its outcomes. Also returns the infos by agent."""
        raise NotImplementedError

    def _kept(self) -> dict[str, Any]:
        return {"obs": self._obs, "flags": self._flags, "returns": self._returns}

    def _clear(self) -> None:
        for stacked, blank in self._blanks:
            stacked[:] = blank

    def _place(self, agent: Any) -> int:
        if agent not in self._places:
            raise RunError(f"The env has the agent {agent!r}, which is not among its possible_agents. List it there.")
        return self._places[agent]

    def _write(self, agent: Any, obs: Any, info: Any) -> None:
        writer, row = self._slots[self._place(agent)]
        if obs is None:
            raise RunError(f"The env gives no observation for the agent {agent}, which is among its agents.")
        mask, slot = info.get(MASK_KEY) if info else None, self._masks[self._places[agent]]
        if self._has_info_mask[agent]:
            obs = {"observation": obs, MASK_KEY: np.ones_like(slot[1]) if mask is None else mask}
        elif mask is not None and slot is None and not np.all(mask):
            raise RunError(f"The agent {agent} gets an action_mask only now. Give masks in the infos of reset() too.")
        try:
            writer.write(row, obs)
        except BadOutputError as fault:
            raise RunError(f"For the agent {agent}, {fault}.") from None

    def _pay(self, agent: Any, reward: Any, terminated: Any, truncated: Any) -> None:
        place = self._place(agent)
        if reward is None:
            raise RunError(f"The env gives no reward for the agent {agent}. Give one to each agent that has acted.")
        try:
            self._rewards[place] += read_reward(reward)
        except BadOutputError as fault:
            raise RunError(f"For the agent {agent}, {fault}.") from None
        self._terminated[place], self._truncated[place] = terminated, truncated

    def _observe(self, acting: Iterable[Any]) -> dict[str, Any]:
        obs, places = self._obs, [self._places[agent] for agent in acting]
        present, new = obs[PRESENT], obs[NEW]
        present.fill(0)
        new.fill(0)
        for place in places:
            present[place] = 1
            if place not in self._present and not (self.takes_turns and self._played[place]):
                new[place] = 1
        self._present = set(places)
        if MASK_KEY in obs:
            obs[MASK_KEY][:] = 1
            for options, mask in filter(None, map(self._masks.__getitem__, places)):
                obs[MASK_KEY][options] = mask.ravel()
        if STATE in obs:
            obs[STATE] = as_array(self.inner.state()).astype(np.float32).ravel()
        return obs

    def _cast(self, casting: Casting) -> Lineup:
        env = self.inner
        if not getattr(env, "possible_agents", None):
            raise InputError(f"{type(env.unwrapped).__name__} needs possible_agents: a list of all that may take part.")
        result = env.reset(seed=0)
        if not self.takes_turns and not _are_dicts(result, 2):
            raise InputError("A parallel env's reset() must return (observations, infos), each a dict by agent.")
        infos = env.infos if self.takes_turns else result[1]
        has_masks = any(isinstance(info, Mapping) and MASK_KEY in info for info in infos.values())
        agents = {}
        for agent in env.possible_agents:
            observation, action = (_space(env, kind, agent) for kind in ("observation", "action"))
            if has_masks and not _has_mask(observation) and isinstance(action, spaces.Discrete | spaces.MultiDiscrete):
                mask = spaces.MultiBinary(int(action.n if isinstance(action, spaces.Discrete) else action.nvec.sum()))
                observation = spaces.Dict([("observation", observation), (MASK_KEY, mask)])
            agents[str(agent)] = observation, action
        return casting.cast(agents, _state_space(env) if casting.settings.state else None, self.takes_turns)


class Simultaneous(_JointEnv):
    takes_turns = _has_warned = False
    _done: set[Any]

    def state_dict(self) -> dict[str, Any]:
        agents = {"listed": self._listed, "done": self._done, "acting": self._acting}
        places = {key: [self._places[agent] for agent in each] for key, each in agents.items()}
        return super().state_dict() | places | {"seen": list(self._acting.values())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        agents = {place: agent for agent, place in self._places.items()}
        listed, done, acting = ([agents[place] for place in state[key]] for key in ("listed", "done", "acting"))
        self._listed, self._done, self._acting = listed, set(done), dict(zip(acting, state["seen"], strict=True))

    def _begin(self, seed: int) -> list[Any]:
        self._done = set()
        return self._show(*self.inner.reset(seed=seed))

    def _advance(self, action: Mapping[str, Any]) -> tuple[list[Any], Mapping[Any, Any]]:
        result = self.inner.step({agent: action[str(agent)] for agent in self._listed})
        if not _are_dicts(result, 5):
            raise RunError(
                "A parallel env's step() must return (observations, rewards, terminations, truncations, infos), "
                "each a dict by agent."
            )
        obs, rewards, terminations, truncations, infos = result
        listed = set(self.inner.agents)
        for agent, last in self._acting.items():
            terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
            if agent not in listed and not (terminated or truncated):  # it is gone without a word
                terminated = True
            self._pay(agent, rewards.get(agent), terminated, truncated)
            if terminated or truncated:
                self._done.add(agent)
                self._write(agent, obs.get(agent, last), infos.get(agent))
        if rewards.keys() - self._acting.keys():
            self._mind_rewards_of_absent(rewards)
        self._done &= listed  # an env may list an agent that is done. One that it drops may come back
        return self._show(obs, infos), infos

    def _mind_rewards_of_absent(self, rewards: Mapping[Any, Any]) -> None:
        if not self._has_warned and (paid := [each for each in rewards if each not in self._acting and rewards[each]]):
            self._has_warned = True
            log.warning(
                f"The env pays {paid[0]} for a step in which it was absent, and such rewards are left out. "
                "To have them count, end that agent only with the episode."
            )

    def _show(self, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> list[Any]:
        self._listed = list(self.inner.agents)
        self._acting = {agent: obs.get(agent) for agent in self._listed if agent not in self._done}
        for agent, seen in self._acting.items():
            self._write(agent, seen, infos.get(agent))
        return list(self._acting)


class TurnTaking(_JointEnv):
    """A step is one agent's move. An agent is paid, and told of its end, when its turn comes again."""

    takes_turns = True

    def __init__(self, env: Any, casting: Casting, most_moves: int | None) -> None:
        super().__init__(env, casting)
        self._most_moves, self._moves = most_moves, np.zeros((), np.int64)

    def _kept(self) -> dict[str, Any]:
        return super()._kept() | {"moves": self._moves}

    def _begin(self, seed: int) -> list[Any]:
        self.inner.reset(seed=seed)
        self._rewards[:], self._moves[...] = 0, 0
        acting = self._next_turn()[0]
        self._returns += self._rewards
        return acting

    def _advance(self, action: Mapping[str, Any]) -> tuple[list[Any], Mapping[Any, Any]]:
        env, playing = self.inner, list(self.inner.agents)
        env.step(action[str(env.agent_selection)])
        acting, infos = self._next_turn()
        self._moves += 1
        is_cut = self._moves == self._most_moves
        # Those whose turn will not come again: the env has dropped them, or the time is up.
        for agent in (each for each in playing if each not in infos and (is_cut or each not in env.agents)):
            if is_listed := agent in env.agents:
                self._write(agent, env.observe(agent), env.infos[agent])
            terminated = not is_listed or env.terminations[agent]
            self._pay(agent, env._cumulative_rewards.get(agent, 0), terminated, not terminated)
        if is_cut:
            self._truncated[[self._places[agent] for agent in acting]] = True
        return [] if is_cut else acting, infos

    def _next_turn(self) -> tuple[list[Any], Mapping[Any, Any]]:
        env, infos = self.inner, dict[Any, Any]()
        while env.agents:
            if (agent := env.agent_selection) in infos:
                raise RunError(
                    f"The agent {agent} is done, and step(None) does not remove it. Call _was_dead_step there."
                )
            obs, reward, terminated, truncated, infos[agent] = env.last()
            self._write(agent, obs, infos[agent])
            self._pay(agent, reward, terminated, truncated)
            if not (terminated or truncated):
                return [agent], infos
            env.step(None)
        return [], infos


def _are_dicts(result: Any, count: int) -> bool:
    return isinstance(result, tuple) and len(result) == count and all(hasattr(each, "keys") for each in result)


def _space(env: Any, kind: str, agent: Any) -> gym.Space:
    try:
        return getattr(env, f"{kind}_space")(agent)
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"The env needs a method {kind}_space(agent) that gives the space of {agent}.") from None


def _has_mask(space: gym.Space) -> bool:
    return any(is_mask(place) for place, _ in parts_of(space))


def _state_space(env: Any) -> gym.Space | None:
    with suppress(NotImplementedError):
        state = as_array(env.state() if callable(env.unwrapped.state) else None)
        if state.dtype.kind in "biuf" and 0 < state.size <= _MOST_STATE:
            return spaces.Box(-np.inf, np.inf, (state.size,))
    return None


def _merged(infos: Mapping[Any, Any]) -> dict[str, Any]:
    """For ``env.log_info``: each agent's under its name, and each number's mean over the agents that give it."""
    numbers: dict[str, list[Any]] = {}
    for info in (info for info in infos.values() if isinstance(info, Mapping)):
        for key, value in info.items():
            if isinstance(value, int | float | np.number | np.bool_):
                numbers.setdefault(key, []).append(float(value))
    return {str(agent): info for agent, info in infos.items()} | {
        key: sum(each) / len(each) for key, each in numbers.items()
    }
