"""Envs whose scores are known without playing them."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import rltrain


class Market(gym.Env):
    """An episode has a step for each number in its file. It pays ``wage``, and has the number as its profit."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def __init__(self, prices="train.csv", wage=1.0):
        self.prices, self.wage = [float(word) for word in Path(prices).read_text().split()], wage

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        price, self.time = self.prices[self.time], self.time + 1
        return np.float32([np.nan_to_num(price)]), self.wage, self.time == len(self.prices), False, {"profit": price}


class Volunteer(Market):
    def __init__(self, prices):
        super().__init__(prices, wage=0.0)


class WideMarket(Market):
    observation_space = Box(-np.inf, np.inf, (2,))


class Quotes(rltrain.Hook):
    """Puts the next of these profits into ``test.csv`` for each evaluation, of which there is one every ten frames."""

    def __init__(self, profits):
        self.profits = profits

    def on_batch(self, trainer, batch):
        Path("test.csv").write_text(str(self.profits[min(trainer.frames // 10, len(self.profits)) - 1]))


class Risk(rltrain.Hook):
    """Logs a metric of its own at each evaluation, and then spoils the weights."""

    def on_iteration_end(self, trainer):
        if trainer.evaluation.get("frames") == trainer.frames:
            trainer.log("eval/risk", abs(trainer.frames - 20))
            for weight in trainer.loss.parameters():
                weight.data.zero_()


class Counterer(gym.Env):
    """Rock-paper-scissors against one who plays what beats the agent's last move, and shows nothing."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last, self.time = None, 0
        return np.float32([0]), {}

    def step(self, action):
        reward = 0 if self.last is None else (-1, 0, 1)[(action - self.last) % 3]
        self.last, self.time = action, self.time + 1
        return np.float32([0]), float(reward), self.time == 21, False, {}


class Printing(Market):
    """Shows itself only when ``render`` is called."""

    def __init__(self, render_mode=None, **kwargs):
        super().__init__(**kwargs)
        self.render_mode = render_mode

    def render(self):
        print(f"{self.render_mode} at {self.time}")


class SelfPrinting(Printing):
    def step(self, action):
        result = super().step(action)
        if self.render_mode == "human":
            self.render()
        return result


class Drawing(Printing):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((8, 16, 3), self.prices[self.time - 1] if self.time else 0, np.uint8)
