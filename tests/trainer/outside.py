"""An env, an actor, a sampler and a loss that use the three contracts, as a user would write them."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import rltrain
from rltrain import FrameField
from rltrain.losses import Objective
from rltrain.models import Actor
from rltrain.replay import Sampler


class Cue(gym.Env):
    """Shows +1 or -1 at the first of four steps, and then 0. Each step pays the cue times the action."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    frame_fields = {"answer": FrameField(), "cost": FrameField((2,), step="sum"), "step": FrameField(step="last")}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.choice([-1.0, 1.0]), 0
        return np.array([self.cue], np.float32), {}

    def step(self, action):
        self.steps += 1
        info = {"answer": self.cue, "cost": np.array([1.0, self.steps]), "step": self.steps}
        return np.zeros(1, np.float32), self.cue * action[0], self.steps == 4, False, info


class Cues(gym.vector.SyncVectorEnv):
    def __init__(self, num_envs):
        super().__init__([Cue] * num_envs)


class Remembering(Actor):
    """Acts on the episode's first observation, with a weight that starts with the wrong sign."""

    frame_fields = {"memory": FrameField((1,))}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(-0.5))

    def initial_state(self, count):
        return {"memory": torch.zeros(count, 1)}

    def act(self, obs, first, state, explore):
        return self.weight * state["memory"].copy_(torch.where(first[:, None], obs, state["memory"]))


class Halved(Sampler):
    """Stores a target for each frame: half of the env's answer."""

    frame_fields = {"target": FrameField()}  # noqa: RUF012

    def add(self, rollout):
        super().add(rollout.set("target", rollout["answer"] / 2))


class Imitation(rltrain.Loss):
    """Needs the env's field, by way of the sampler's, and the actor's. Its best weight is 0.5."""

    def __init__(self, specs, network=None, *, target: str = "target", **settings):
        super().__init__(**{"lr": 0.05, **settings})
        self.actor, self.target = Remembering(), target

    def objectives(self):
        return [Objective("fit", self.error, self.actor)]

    def error(self, batch):
        batch.priority = (self.actor.weight * batch.memory[:, 0] - getattr(batch, self.target)).detach()
        return (self.actor.weight * batch.memory[:, 0] - getattr(batch, self.target)).square().mean()


class OnPolicyImitation(Imitation):
    on_policy = True

    def prepare(self, rollout):
        return {"memory": rollout.memory, "target": rollout.target}


class Aging(Halved):
    """Its targets shrink with the number of rollouts, which only its saved state knows."""

    def __init__(self, inner, decay: float):
        super().__init__(inner)
        self.decay, self.rollouts = decay, 0

    def add(self, rollout):
        self.rollouts += 1
        super().add(rollout.set("answer", rollout["answer"] * self.decay**self.rollouts))

    def state_dict(self):
        return super().state_dict() | {"rollouts": self.rollouts}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.rollouts = state["rollouts"]


class Effort(gym.Wrapper):
    def __init__(self, env, value=1.0, dtype="float32"):
        super().__init__(env)
        self.value, self.frame_fields = value, {"effort": FrameField(dtype=getattr(torch, dtype), step="sum")}

    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"effort": self.value}


def effortful_pendulum():
    return Effort(gym.make("Pendulum-v1"))
