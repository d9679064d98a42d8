"""A policy acting in a batch of envs: the inner loop of collection, evaluation and filming."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from rltrain.collectors.collector import Setup
from rltrain.core.devices import device_of
from rltrain.core.errors import InputError
from rltrain.core.frames import arrays, tensors, zero_frames
from rltrain.core.transfers import Mirror, between
from rltrain.core.tree import leaf_at, leaves, map_leaves
from rltrain.envs import EnvBatch
from rltrain.models import Policy, RandomActor, in_mode
from rltrain.models.actors import annealing_clock
from rltrain.models.policy import copied_fields, fed_back
from rltrain.runtime import Runtime, Step
from rltrain.runtime.shortcuts import copy_into_row, either
from rltrain.transforms import Transforms

Copies = tuple[Any, Any]  # pairs of a rollout's field and the batch's: before the envs step, and after


class Player:
    """Keeps what the policy needs between steps: its ``state``, and which envs are at the ``first`` of an episode."""

    def __init__(self, batch: EnvBatch, policy: Policy, runtime: Runtime, explore: bool) -> None:
        count, fields = len(batch.frames), policy.frame_fields
        self.batch, self.state = batch, policy.initial_state(count)
        for name, field in fields.items():
            if name not in self.state or self.state[name].shape != (count, *field.shape):
                raise InputError(
                    f"{type(policy.actor).__name__} adds the frame field '{name}', so its initial_state needs an "
                    f"entry of that name with shape {[count, *field.shape]}."
                )
        device = batch.frames["reward"].device
        self.first = torch.ones(count, dtype=torch.bool, device=device)
        self._frames = tensors(batch.frames) | tensors(zero_frames(fields, count, device=device))
        self._frames |= {name: self._frames[source] for name, source in copied_fields(policy).items()}
        view: Any = arrays if self.first.is_cpu else tensors  # numpy is quicker, where it can be had
        self._now, self._first = view(self._frames), view(self.first)
        self._terminated, self._truncated = self._now["terminated"], self._now["truncated"]
        self._fed_back = fed_back(policy, self.state, self._frames)
        self._act = self._acting_step(policy, runtime, explore, "the policy's action")

    def reset(self, seeds: Sequence[int]) -> None:
        self.batch.reset(seeds)
        self._first[:] = True

    def step(self) -> None:
        self._act()
        self._step_envs()

    def _step_envs(self) -> None:
        self.batch.step()
        if not either(self._terminated, self._truncated, self._first):
            self._first[:] = self._terminated | self._truncated
        if self._fed_back:
            self._feed_back()

    def _feed_back(self) -> None:
        for entry, field in self._fed_back:
            entry.copy_(field)

    def _acting_step(self, policy: Policy, runtime: Runtime, explore: bool, name: str) -> Step:
        """Writes the action and the actor's own fields into the frames, wherever they lie."""
        device, state, fields = device_of(policy), self.state, list(policy.frame_fields)
        given = Mirror({"obs": self._frames["obs"], "first": self.first}, device)
        written = Mirror({key: self._frames[key] for key in ("action", *fields)}, device)

        @torch.no_grad()
        def act() -> None:
            with in_mode(policy, training=False):  # inside the step, where a replay skips it
                written.tensors["action"].copy_(policy.act(**given.tensors, state=state, explore=explore))
            for key in fields:
                written.tensors[key].copy_(state[key])

        # A random policy has nothing on the device.
        return between(given, self._runtime_on(runtime, device).step(act, name=name, watch=[policy]), written)

    @staticmethod
    def _runtime_on(runtime: Runtime, device: torch.device) -> Runtime:
        if device.type == "cpu":
            return runtime.on_host()
        is_there = device.type == runtime.device.type and runtime.device.index in (None, device.index)
        return runtime if is_there else Runtime("eager" if runtime.requested == "eager" else "auto", device)


class RolloutPlayer(Player):
    """``batch`` holds all of the run's envs or some of them. ``frames`` counts the frames of all either way."""

    def __init__(self, setup: Setup, batch: EnvBatch) -> None:
        envs, policy, runtime, _, init_random_frames = setup
        super().__init__(batch, policy, runtime, explore=True)
        self.frames, self._frames_per_step, self.random_frames = 0, envs.frames_per_step, init_random_frames
        self._fields, self._acts_in_warm_up = list(leaves(self._now)), policy.is_stateful
        self._annealing_clock = clock = annealing_clock(self.state)
        self._set_clock: Any = None if clock is None else clock.numpy().fill if clock.is_cpu else clock.fill_
        warm_up = Policy(Transforms(), RandomActor(envs.spaces.specs.action))
        self._act_randomly = self._acting_step(warm_up, runtime, True, "the random action")
        self._shape = torch.Size((setup.frames_per_batch // envs.num_envs, len(self.first)))
        self._lent: tuple[TensorDict, Copies] | None = None

    def rollout(self, lend: bool = False) -> TensorDict:
        """The next ``[time, env]`` frames. They are the caller's to keep, unless it asks only to be lent them."""
        if lend and self._lent is None:
            self._lent = self._new_rollout()
        rollout, copies = self._lent if lend and self._lent else self._new_rollout()
        self._play_steps(self._shape[0], copies, None)
        return rollout

    def play(self, rollout: Any, after_step: Callable[[], None] = lambda: None) -> None:
        """Fill ``rollout``, a tree of ``[time, env]`` arrays."""
        self._play_steps(len(rollout["reward"]), self._copies_into(rollout), after_step)

    def load_state(self, state: dict[str, Any]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(torch.as_tensor(state[name]))

    def _play_steps(self, count: int, copies: Copies, after_step: Callable[[], None] | None) -> None:
        (before, after), act, step_envs = copies, self._act, self._step_envs
        only_acts = self.frames >= self.random_frames and not self._set_clock
        for time in range(count):
            if only_acts:  # one call fewer shows beside a fast env
                act()
            else:
                self._choose_actions(self.frames, self.frames < self.random_frames)
            copy_into_row(before, time)
            step_envs()
            copy_into_row(after, time)
            self.frames += self._frames_per_step
            if after_step:
                after_step()

    def _new_rollout(self) -> tuple[TensorDict, Copies]:
        fields = map_leaves(lambda now: now.new_empty(self._shape[0], *now.shape), self._frames)
        return self._as_frames(fields), self._copies_into(arrays(fields))

    def _as_frames(self, fields: Any) -> TensorDict:
        return TensorDict._new_unsafe(fields, self._shape)  # its constructor's checks take as long as an env's step

    def _copies_into(self, rollout: Any) -> Copies:
        before, after = list[Any](), list[Any]()
        for path, now in self._fields:
            (before if path[0] == "obs" else after).append((leaf_at(rollout, path), now))
        return tuple(before), tuple(after)

    def _choose_actions(self, frames: int, warming_up: bool) -> None:
        if self._acts_in_warm_up or not warming_up:
            if self._set_clock:
                self._set_clock(frames)
            self._act()
        if warming_up:
            self._act_randomly()
