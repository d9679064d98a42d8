"""The frames of a simulator, kept in torch on its device: no Python runs for each env."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.frames import tensors
from rltrain.core.isolation import ENVS
from rltrain.core.transfers import widened
from rltrain.core.tree import leaf_at, leaves, map_leaves
from rltrain.envs.actions import TensorActions
from rltrain.envs.batch import EnvBatch
from rltrain.envs.faults import Faults
from rltrain.envs.info import LoggedInfo
from rltrain.envs.journal import Answer, Journals, Request
from rltrain.envs.simulator import Simulator, Transitions
from rltrain.envs.spaces import Spaces
from rltrain.envs.tensor_info import TensorTally
from rltrain.envs.tensor_simulator import where_rows
from rltrain.runtime import Runtime
from rltrain.runtime.shortcuts import squares_are_finite
from rltrain.transforms.arrays import parts_of


class BatchOverSimulator(EnvBatch):
    """Base class of the batches whose envs are one simulator's. It keeps what hooks change in that simulator."""

    def __init__(self, simulator: Simulator, frames: TensorDict) -> None:
        self.simulator, self.frames, self.reset_makes_new_envs = simulator, frames, simulator.reset_makes_new_envs
        self._journals, self._is_new = Journals(simulator.accesses(), len(frames)), True

    @ENVS
    def close(self) -> None:
        if self.is_borrowed:
            self._journals.restore_changes([[]] * len(self.frames))
        self.simulator.close()

    @ENVS
    def reach(self, requests: Sequence[Request]) -> list[Answer]:
        return self._journals.reach(requests)

    @ENVS
    def restore_changes(self, changes: Sequence[Sequence[Request]]) -> None:
        self._journals.restore_changes(changes)


class SimulatorBatch(BatchOverSimulator):
    """A step has three parts. ``decode`` and ``account`` are plain torch, so a runtime can record them. Between them
    comes ``simulate``, or ``simulate_in_torch`` where that is recorded too.

    ``name`` gives an env's name in errors, from its row. ``frames_per_step`` counts the run's other envs too.
    """

    def __init__(
        self,
        simulator: Simulator,
        name: Callable[[int], str],
        spaces: Spaces,
        frames: TensorDict,
        frames_per_step: int,
        info_fields: Sequence[str],
        log_info: LoggedInfo,
    ) -> None:
        super().__init__(simulator, frames)
        self._now, count, device = tensors(frames), len(frames), frames["reward"].device
        self.faults = Faults(name, spaces, frames_per_step, info_fields, count, device)
        # A recorded simulator shares the policy's generator, since a replay cannot swap the two.
        self._isolation = nullcontext() if simulator.recordable else ENVS
        self._reward = self._now["reward"] if simulator.recordable else widened(self._now["reward"]).clone()
        self._decode = TensorActions(spaces.decode_actions, device, self._reward.dtype)
        self._actions = self._decode(self._now["action"].clone())
        # On the host, actions are checked before each step: a physics engine may hang on one that is not finite.
        self._chosen = self._now["action"].numpy() if device.type == "cpu" else None
        self._action_places = [place for place, _ in parts_of(spaces.action)]
        self._places = {tuple(map(str, place)): place for place, _ in parts_of(spaces.observation)}
        self._info_fields, self._last_info = info_fields, dict[str, Any]()
        self._tally = TensorTally(log_info, self._now["episode_info"]) if log_info else None
        self._earned, self._age = self._now["episode_return"].clone(), self._now["episode_length"].clone()
        self.ended = self._now["terminated"].clone()  # in the last step
        self.run_on(Runtime("eager"))

    def run_on(self, runtime: Runtime) -> None:
        """Let ``step`` replay its parts, which pays in a batch that is stepped for long."""
        self._before = runtime.repeated(self.decode, name="the decoding of actions")
        self._after = runtime.repeated(self.account, name="the writing of frames")

    def reset(self, seeds: Sequence[int]) -> None:
        with self._isolation:
            self._write_obs("obs", self.simulator.reset(seeds))
        for so_far in self._sums().values():
            so_far.zero_()
        self.faults.unchecked = 0
        self.faults.check_start(self._now["obs"])

    def step(self) -> None:
        self._before(1)
        self.simulate()
        self._after(1)
        self.check_steps(map_leaves(lambda rows: rows[None], self._now), acted_on=False)

    def decode(self) -> None:
        decoded = self._decode(self._now["action"])
        for place in self._action_places:
            leaf_at(self._actions, place).copy_(leaf_at(decoded, place))

    def simulate(self) -> None:
        if (chosen := self._chosen) is not None and not squares_are_finite(chosen):
            self.faults.check_actions(self._now["action"][None], self.faults.unchecked + 1)
        self.simulator.next_seeds = self.next_seeds
        with self._isolation:
            result = self.simulator.step(self._actions)
        self._last_info = dict(result.info)
        self._receive(result)
        self.faults.unchecked += 1
        self.faults.watch_resolution(result.next_obs, self._places)

    def simulate_in_torch(self) -> None:
        """In place of both ``decode`` and ``simulate``."""
        self._receive(self.simulator.step(self._decode(self._now["action"])))

    def account(self) -> None:
        now = self._now
        ended = torch.logical_or(now["terminated"], now["truncated"], out=self.ended)
        if self._reward is not now["reward"]:
            now["reward"].copy_(self._reward)
        now["episode_return"].copy_(self._earned.add_(self._reward))
        self._earned.masked_fill_(ended, 0)
        self._age.sub_(torch.mul(self._age.add_(1), ended, out=now["episode_length"]))
        if self._tally:
            self._tally.add(ended)

    def check_steps(self, steps: Any, acted_on: bool = True) -> None:
        """Raise the first fault in the ``[time, env]`` frames of the steps since the last check.

        Their ``obs`` are those that were ``acted_on``, or else those that came after.
        """
        self._is_new = False
        self.faults.check(steps, self._now["obs"], acted_on)
        if self._tally:
            self._tally.warn_of_absent_keys(steps, self._last_info)

    @ENVS
    def state_dict(self) -> list[Any]:
        """The first env's entry holds all of a simulator that is restorable."""
        changes = self._journals.state_dict()
        if not self.simulator.restorable:
            return changes
        whole = {"simulator": self.simulator.state_dict(), "obs": self._now["obs"], "sums": self._sums()}
        return [whole | {"changes": changes[:1], "steps": self.faults.steps}, *[None] * (len(changes) - 1)]

    def load_state_dict(self, states: list[Any], seeds: Sequence[int]) -> dict[int, str]:
        saved = states[0] if "simulator" in (states[0] or {}) else None
        with ENVS:
            self._journals.load_state_dict(saved["changes"] if saved else states, self._is_new)
        fresh = super().load_state_dict(states, seeds)
        if saved is None or len(saved["sums"]["lengths"]) != len(states):  # workers have shared them out otherwise
            return fresh
        with ENVS:
            self.simulator.load_state_dict(saved["simulator"])
        map_leaves(Tensor.copy_, self._now["obs"], saved["obs"])
        for key, so_far in self._sums().items():
            if key in saved["sums"]:  # env.log_info may have changed
                so_far.copy_(saved["sums"][key])
        self.faults.steps = saved["steps"]
        return {}

    def _sums(self) -> dict[str, Tensor]:
        return {"returns": self._earned, "lengths": self._age, **(self._tally.sums() if self._tally else {})}

    def _receive(self, result: Transitions) -> None:
        now = self._now
        self._reward.copy_(result.reward)
        now["terminated"].copy_(result.terminated)
        now["truncated"].copy_(result.truncated)
        self._write_obs("next_obs", result.next_obs)
        if not self.simulator.gives_final_observations:  # the last one stands in, and never the next episode's first
            ended = now["terminated"] | now["truncated"]
            for path, successor in leaves(now["next_obs"]):
                successor.copy_(where_rows(ended, leaf_at(now["obs"], path), successor))
        self._write_obs("obs", result.obs)
        for name in self._info_fields:
            self.faults.write(now[name], self.faults.info_field(result.info, name, now[name]), ("info", name))
        if self._tally:
            self._tally.receive(result.info)

    def _write_obs(self, key: str, obs: Mapping[Any, Any]) -> None:
        for path, place in self._places.items():
            self.faults.write(leaf_at(self._now[key], path), leaf_at(obs, place), ("obs", *path))
