"""Steps a Simulator whose envs each need wrappers of their own, as a frame stack does."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from tensordict import TensorDict

from rltrain.core.isolation import ENVS
from rltrain.core.tree import map_leaves
from rltrain.envs.batch import EnvLoop
from rltrain.envs.relay import Relay
from rltrain.envs.simulator import Simulator
from rltrain.envs.simulator_batch import BatchOverSimulator
from rltrain.envs.spaces import Spaces
from rltrain.envs.vector import map_space, on_host, stack_actions
from rltrain.envs.vector_info import as_tensor, row_of_info
from rltrain.transforms.arrays import MASK_KEY


class RowBatch(BatchOverSimulator):
    """Hands each row of the simulator's results to a relay, so that they are wrapped and checked as single envs are.

    With ``masked``, the simulator has joined a mask to each observation, and the wrappers get it in the info again.
    """

    def __init__(
        self,
        simulator: Simulator,
        wrap: Callable[[gym.Env, int], gym.Env],
        names: Sequence[str],
        spaces: Spaces,
        frames: TensorDict,
        frames_per_step: int,
        info_fields: Sequence[str],
        masked: bool,
    ) -> None:
        super().__init__(simulator, frames)
        self.spaces, self._masked = spaces, masked
        space: Any = simulator.observation_space
        self._relays = [_Stateless(space["observation"] if masked else space, simulator.action_space) for _ in names]
        envs = [wrap(relay, row) for row, relay in enumerate(self._relays)]
        self._loop = EnvLoop(envs, names, spaces, frames, frames_per_step, info_fields)

    @ENVS
    def reset(self, seeds: Sequence[int]) -> None:
        self._hand_out_starts(self.simulator.reset(seeds), range(len(seeds)))
        self._loop.reset(seeds)

    @ENVS
    def step(self) -> None:
        simulator, space, rows = self.simulator, self.simulator.action_space, range(len(self._relays))
        simulator.next_seeds, self._is_new = self.next_seeds, False
        self._loop.check_actions()
        actions = stack_actions(space, self.spaces.decode_actions(self.frames["action"].numpy()))
        result = simulator.step(map_space(lambda _, part: as_tensor(part, simulator.device), space, actions))
        outcomes = list(zip(*(each.tolist() for each in result[1:4]), strict=True))
        values = map_leaves(on_host, result.info)
        for row, (successor, mask) in zip(rows, self._split(result.next_obs, rows), strict=True):
            self._relays[row].on_step = (successor, *outcomes[row], row_of_info(values, row) | mask)
        if ended := [row for row in rows if any(outcomes[row][1:])]:
            self._hand_out_starts(result.obs, ended)
        self._loop.step()

    @ENVS
    def state_dict(self) -> list[Any]:
        if not self.simulator.restorable:
            return self._journals.state_dict()
        states = self._loop.state_dict()
        states[0] |= {"simulator": self.simulator.state_dict(), "changes": self._journals.state_dict()}
        return states

    @ENVS
    def load_state_dict(self, states: list[Any], seeds: Sequence[int]) -> dict[int, str]:
        is_whole = "simulator" in (states[0] or {})
        self._journals.load_state_dict(states[0]["changes"] if is_whole else states, self._is_new)
        fresh = super().load_state_dict(states, seeds)  # which also starts every wrapper
        if not is_whole or len(states[0]["changes"]) != len(states):  # workers have shared the envs out otherwise
            return fresh
        self.simulator.load_state_dict(states[0]["simulator"])
        return self._loop.load_state_dict(states, seeds)

    def _hand_out_starts(self, obs: Any, rows: Sequence[int]) -> None:
        for row, start in zip(rows, self._split(obs, rows), strict=True):
            self._relays[row].on_reset = start

    def _split(self, obs: Any, rows: Sequence[int]) -> list[tuple[Any, dict[str, Any]]]:
        """The observation of each of these envs, and an info with its mask."""
        space = self.simulator.observation_space
        whole = map_space(lambda _, part: on_host(part), space, obs)
        own = [map_space(lambda _, part, row=row: part[row], space, whole) for row in rows]  # type: ignore[misc]
        return [(each["observation"], {MASK_KEY: each[MASK_KEY]}) if self._masked else (each, {}) for each in own]


class _Stateless(Relay):
    """The simulator saves the episodes, so the loop restores only the wrappers."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
