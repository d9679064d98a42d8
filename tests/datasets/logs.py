"""Small envs and the episodes that they give."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rltrain
from rltrain import Episode


def play(env, count, choose=None, seed=0):
    episodes = []
    env.action_space.seed(seed)
    for number in range(count):
        seen, actions, rewards, ended = [env.reset(seed=seed + number)[0]], [], [], False
        while not ended:
            actions.append(choose(seen[-1]) if choose else env.action_space.sample())
            obs, reward, terminated, truncated, _ = env.step(actions[-1])
            seen.append(obs)
            rewards.append(reward)
            ended = terminated or truncated
        episodes.append(Episode(seen, actions, rewards, terminated))
    return episodes


def pendulum(count=3, steps=20):
    return play(gym.make("Pendulum-v1", max_episode_steps=steps), count)


def counting(first, steps, terminated=False, final=True, action=0.0):
    """For Pendulum's spaces. Every number of an observation, and the step's reward, is a count from ``first``."""
    counts = first + np.arange(steps + final, dtype=float)
    return Episode(counts[:, None].repeat(3, 1), np.full((steps, 1), action), counts[:steps], terminated)


def offline(data, envs=None, make_loss=rltrain.make_td3_loss, **settings):
    envs = envs or rltrain.make_env("Pendulum-v1")
    loss = make_loss(envs.specs, seed=0)
    return rltrain.make_trainer(
        None, loss, envs=envs, dataset=data, **{"total_updates": 1, "progress": False} | settings
    )


def stored(trainer):
    ring = trainer.learning.buffer.ring
    return ring.frames(np.arange(len(ring)))


class Line(gym.Env):
    """A walk towards a goal, with no compute_terminated. Falling off at 0 is a failure, which ends the episode."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(-99, 99, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, stops=True, goal=None, steps=9):
        self.stops, self.fixed, self.limit, self.episode = stops, goal, steps, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps, self.episode = 4, 0, self.np_random.integers(2**20)
        self.goal = self.fixed or self.np_random.choice([1, 2, 6, 7])
        return self._observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + 2 * int(action) - 1, self.steps + 1
        reached = self.place == self.goal
        return self._observe(), reached - 1.0, (reached and self.stops) or self.place == 0, self.steps == self.limit, {}

    def compute_reward(self, achieved, desired, info):
        return float(achieved[0] == desired[0]) - 1  # for one row only, as users often write it

    def _observe(self):
        values = {"observation": self.steps, "achieved_goal": self.place, "desired_goal": self.goal}
        return {key: np.array([value], np.float32) for key, value in values.items()}


class TellingLine(Line):
    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return bool(self.stops and achieved[0] == desired[0])
