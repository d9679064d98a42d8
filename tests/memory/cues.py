"""Tasks that only a memory solves, and parts as users write them."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import rltrain
from rltrain.losses import Objective, frozen_copy, td_loss
from rltrain.models import Actor, DeterministicActor, QCritics


class Cue(gym.Env):
    """Only the first of four observations shows -1 or 1, and each step pays 1 for an action on that side."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1, 1]), 0
        return self.show(self.cue), {}

    def step(self, action):
        self.time += 1
        return self.show(0), self.pay(action), self.time == 4, False, {}

    def show(self, value):
        return np.array([value], np.float32)

    def pay(self, action):
        return float(action[0] * self.cue)


class CueToPick(Cue):
    action_space = spaces.Discrete(2)

    def pay(self, action):
        return float((2 * action - 1) * self.cue)


class CueInAnImage(CueToPick):
    """A third action pays most, and is masked."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (16, 16, 1), np.uint8), time=spaces.Discrete(5), action_mask=spaces.MultiBinary(3)
    )

    def show(self, value):
        image = np.zeros((16, 16, 1), np.uint8)
        image[:8], image[8:] = 255 * (value > 0), 255 * (value < 0)
        return {"image": image, "time": self.time, "action_mask": np.array([1, 1, 0], np.int8)}

    def pay(self, action):
        return 9.0 if action == 2 else super().pay(action)


class CueInTheReward(CueToPick):
    """Nothing shows it. The first action's reward tells whether that was right."""

    def show(self, value):
        return super().show(0)


class CutShort(Cue):
    """The cue alone sets every reward to 0 or 1, and each step is the last with probability 0.2."""

    def step(self, action):
        return self.show(0), float(self.cue > 0), False, self.np_random.random() < 0.2, {}


class Noise(gym.Env):
    """Random observations and rewards, in episodes of random length that end in both ways."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        obs, (reward, end) = self.np_random.uniform(-1, 1, 2).astype(np.float32), self.np_random.random(2)
        return obs, reward, end < 0.1, end > 0.9, {}


class BatchedCue(rltrain.TensorEnv):
    observation_space, action_space = Cue.observation_space, Cue.action_space

    def reset(self, count):
        return {"cue": torch.randn(count, 1).sign(), "time": torch.zeros(count)}

    def observe(self, state):
        return state["cue"] * (state["time"] == 0)[:, None]

    def step(self, state, action):
        time = state["time"] + 1
        return {"cue": state["cue"], "time": time}, (action * state["cue"])[:, 0], time == 4


class Leaky(nn.Module):
    """A cell that needs its state to be given."""

    def __init__(self, inputs, size, leak: float = 0.5):
        super().__init__()
        self.linear, self.leak = nn.Linear(inputs, size), leak

    def forward(self, inputs, state):
        return (1 - self.leak) * state + self.linear(inputs).tanh()


class ReturnsAPair(Leaky):
    def forward(self, inputs, state):
        return state, state


class OwnLoss(rltrain.Loss):
    """Off-policy, from public parts, and with no thought of a memory."""

    def __init__(self, specs, network, **settings):
        super().__init__(**settings)
        self.actor, self.critic = DeterministicActor(specs, network), QCritics(specs, network, 1)
        self.target = frozen_copy(self.critic)

    def objectives(self):
        policy = Objective("actor", lambda batch: -self.critic(batch.obs, self.actor(batch.obs)).mean(), self.actor)
        return [Objective("critic", self.critic_loss, self.critic), policy]

    def targets(self):
        return [(self.target, self.critic)]

    def critic_loss(self, batch):
        with torch.no_grad():
            target = batch.reward + batch.discount * self.target(batch.next_obs, self.actor(batch.next_obs))[0]
        return td_loss(batch, self.critic(batch.obs, batch.action), target)


class Linear(Actor):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)


class WithoutEncoders(OwnLoss):
    def __init__(self, specs, network, **settings):
        super().__init__(specs, network, **settings)
        self.actor = Linear()
