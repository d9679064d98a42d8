"""Envs in torch that keep the conventions of Isaac Lab and ManiSkill, neither of which runs without a GPU.

In all of them env i counts its steps, is paid that count, and ends at step 3 + 2 * (i % 2): an even one terminates and
an odd one is truncated. Like the real ones, they hand out buffers that they go on to change.
"""

from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

SIMS = "tests.envs.simulators"


class Counting:
    def set_up(self, num_envs, device):
        self.num_envs, self.device, self.pay = num_envs, device, 1.0
        self.single_observation_space, self.single_action_space = Box(0, 1000, (1,)), Box(-2, 2, (1,))
        self.count, self.reward = torch.zeros(num_envs, 1, device=device), torch.zeros(num_envs, device=device)
        self.is_odd = (torch.arange(num_envs) % 2 == 1).to(device)
        self.terminated, self.truncated = torch.zeros_like(self.is_odd), torch.zeros_like(self.is_odd)

    def batch_spaces(self):
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def advance(self, actions):
        assert (actions.shape, actions.dtype, actions.device) == ((self.num_envs, 1), torch.float32, self.count.device)
        self.count += 1
        self.reward.copy_(self.pay * self.count[:, 0])
        self.terminated.copy_((self.count[:, 0] == 3) & ~self.is_odd)
        self.truncated.copy_((self.count[:, 0] == 5) & self.is_odd)
        return self.terminated | self.truncated

    def clear(self, rows=None):
        self.count.mul_(0 if rows is None else ~rows[:, None])


class InTorch(Counting, VectorEnv):
    """A user's own. ``final`` is the key of its final observations, and the other arguments go into its metadata."""

    def __init__(self, num_envs=2, device="cpu", mode="SameStep", final="final_obs", **metadata):
        self.set_up(num_envs, torch.device(device))
        self.mode, self.final, self.metadata = mode, final, {"autoreset_mode": AutoresetMode(mode), **metadata}

    def reset(self, *, seed=None, options=None):
        self.clear(options["reset_mask"] if options else None)
        for buffer in (self.reward, self.terminated, self.truncated):
            buffer.zero_()
        return self.count, self.info()

    def step(self, actions):
        was_over = self.terminated | self.truncated
        ended = self.advance(actions)
        if self.mode == "NextStep":
            self.clear(was_over)
        info = self.info()
        if self.mode == "SameStep":
            final = {"final_info": info} | ({self.final: self.count.clone()} if self.final else {})
            self.clear(ended)
            info = self.info() | final
        return self.count, self.reward, self.terminated, self.truncated, info

    def info(self):
        return {"count": self.count[:, 0].clone()}


class Masked(InTorch):
    """The one legal action is the step count's last bit."""

    def __init__(self, num_envs=2, mode="SameStep"):
        super().__init__(num_envs, mode=mode)
        self.single_action_space = gym.spaces.Discrete(2)

    def step(self, actions):
        assert actions.dtype == torch.int64
        return super().step(actions[:, None].float())

    def info(self):
        return {"action_mask": self.count % 2 == torch.arange(2)}


class Once:
    """As in Isaac Sim, there is one context in a process. Here it cannot even be made again after a close."""

    made: ClassVar = []

    def take_context(self):
        if self.made:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        self.made.append(self)
        self.is_closed = False

    def close(self, **options):
        self.is_closed = True


class OnceInTorch(Once, InTorch):
    def __init__(self, num_envs=2, **metadata):
        self.take_context()
        super().__init__(num_envs, **metadata)


class LabLike(Once, Counting, gym.Env):
    """As Isaac Lab's DirectRLEnv: a gym.Env, with groups, unbounded actions, and extras that it never clears."""

    is_vector_env = True

    def __init__(self, num_envs=2, device="cpu", compute_final_obs=False, is_finite_horizon=False):
        self.take_context()
        self.set_up(num_envs, device)
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs, is_finite_horizon=is_finite_horizon)
        self.single_action_space, self.extras = Box(-np.inf, np.inf, (1,)), {}
        self.batch_spaces()  # of the policy's group alone
        self.single_observation_space = Dict(policy=Box(0, 1000, (1,)), critic=Box(-np.inf, np.inf, (2,)))

    def observe(self):
        return {"policy": self.count, "critic": torch.cat([-self.count, self.is_odd[:, None].float()], 1)}

    def reset(self, seed=None, options=None):
        self.clear()
        return self.observe(), self.extras

    def step(self, action):
        assert not self.is_closed
        ended = self.advance(action)
        if ended.any():
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {key: group.clone() for key, group in self.observe().items()}
            self.extras["log"] = {"Episode_Reward/alive": self.count[ended].mean(), "Metrics/resets": int(ended.sum())}
            self.clear(ended)
        return self.observe(), self.reward, self.terminated, self.truncated, self.extras


class SkillLike(Counting, gym.Env):
    """As ManiSkill's BaseEnv: it resets only the envs that options["env_idx"] names, and only when told to."""

    __module__ = "mani_skill.envs.sapien_env"
    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}  # as any of its vector envs leaves it

    def __init__(self, num_envs=2):
        self.set_up(num_envs, torch.device("cpu"))
        self.batch_spaces()

    def reset(self, seed=None, options=None):
        self.count[(options or {}).get("env_idx", slice(None))] = 0
        return self.count, {"reconfigure": False}

    def step(self, action):
        self.advance(torch.as_tensor(action).reshape(-1, 1))
        info = {"elapsed_steps": self.count[:, 0], "success": self.terminated}
        return self.count, self.reward, self.terminated, self.truncated, info


class SkillVector(VectorEnv):
    """As ManiSkillVectorEnv, whose ``unwrapped`` is no vector env."""

    def __init__(self, num_envs=2, auto_reset=True):
        self._env, self.num_envs, self.auto_reset = SkillLike(num_envs), num_envs, auto_reset
        for name in ("single_observation_space", "single_action_space", "observation_space", "metadata"):
            setattr(self, name, getattr(self._env, name))

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed, options)

    def step(self, actions):
        obs, reward, terminated, truncated, info = self._env.step(actions)
        if (ended := terminated | truncated).any() and self.auto_reset:
            final = {"final_observation": obs.clone(), "final_info": {key: info[key].clone() for key in info}}
            obs, info = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info |= final | dict.fromkeys(["_final_info", "_final_observation", "_elapsed_steps"], ended)
        return obs, reward, terminated, truncated, info


class Countdown(VectorEnv):
    """Episodes start at 1 and are truncated after two steps at 0, which pay nothing. Only leaving the start pays.

    So the value of 0 is 0, unless a truncation bootstraps from the next episode's start.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP, "final_obs": False}
    single_observation_space, single_action_space = Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs, self.steps = num_envs, torch.zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        return (self.steps.zero_() == 0)[:, None].float(), {}

    def step(self, actions):
        reward, truncated = (self.steps == 0).float(), self.steps == 2
        self.steps = (self.steps + 1) % 3
        return (self.steps == 0)[:, None].float(), reward, torch.zeros_like(truncated), truncated, {}
