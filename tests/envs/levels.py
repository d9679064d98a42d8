"""Envs with a difficulty, for envs.call, get and set."""

import gymnasium as gym
import numpy as np

import rltrain


class Levels(gym.Env):
    """Starts at ``level`` plus noise, and each of its five steps adds ``level``, which is also the reward."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, level=1.0):
        self.level, self.goals, self.physics = level, [0, 0], Physics()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.position = 0, self.level + self.np_random.random()
        return np.array([self.position], np.float32), {}

    def step(self, action):
        self.count += 1
        self.position += self.level + self.physics.wind + 0.1 * float(action[0])
        return np.array([self.position], np.float32), self.level, self.count == 5, False, {}

    def level_up(self, by=1):
        self.level += by
        return self.level

    def strengthen_wind(self):
        self.physics.wind += 0.5

    def draw(self):
        return self.np_random.random()

    def progress(self):
        return self.count / 5

    def jam(self):
        raise ValueError("the gate is jammed")

    @property
    def doubled(self):
        return 2 * self.level


class Physics:
    def __init__(self):
        self.wind = 0.0


class SavesItself(Levels):
    """But not its level."""

    def state_dict(self):
        return {"count": self.count, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class Forwarding(gym.Wrapper):
    """As wrappers were before Gymnasium 1.0."""

    bonus = 0

    def __getattr__(self, name):
        return getattr(self.env, name)


class Curriculum(rltrain.Hook):
    def on_start(self, trainer):
        trainer.envs.set("level", 0.5)
        trainer.envs.call("strengthen_wind")

    def on_iteration_end(self, trainer):
        if trainer.every(48):
            trainer.envs.call("level_up", by=0.25)
        if trainer.every(80):
            trainer.envs.set("level", per_env=np.linspace(0.1, 0.2, trainer.envs.num_envs))
        trainer.log("train/level", np.mean(trainer.envs.get("level")))
