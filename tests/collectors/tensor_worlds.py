"""TensorEnvs whose every frame can be worked out by hand."""

import numpy as np
import torch
from gymnasium import spaces

from rltrain import FrameField
from rltrain.envs import TensorEnv


class Clock(TensorEnv):
    """Observes its step count and earns ``pay`` times that. Even envs terminate at step 3, and odd ones never."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))
    max_episode_steps = 5
    pay = 1.0

    def reset(self, count):
        zeros = torch.zeros(count, device=self.device)
        return {"time": zeros, "before": zeros - 1, "env": torch.arange(count, device=self.device)}

    def observe(self, state):
        return state["time"][:, None]

    def step(self, state, action):
        time = state["time"] + 1
        after = {"time": time, "before": state["time"], "env": state["env"]}  # two entries are passed on as they are
        return after, self.pay * time, (time == 3) & (state["env"] % 2 == 0)


class Stamped(Clock):
    frame_fields = {"before": FrameField()}  # noqa: RUF012


class Drift(TensorEnv):
    """Draws in all three functions, and reads a table."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-2, 2, (1,))
    max_episode_steps = 7

    def __init__(self, wind: float = 0.1):
        self.wind, self.tables = wind, {"starts": torch.linspace(-1, 1, 1000)}

    def reset(self, count):
        return {"x": self.tables["starts"][torch.randint(1000, (count, 1), device=self.device)]}

    def observe(self, state):
        return torch.cat([state["x"], torch.rand_like(state["x"])], dim=1)

    def step(self, state, action):
        x = state["x"] + 0.1 * self.push(action) + self.wind * torch.randn_like(state["x"])
        return {"x": x}, -x[:, 0].abs(), x[:, 0].abs() > 1.1

    def push(self, action):
        return action

    def render(self, state):
        return (torch.arange(16) < 8 + 7 * state["x"][0])[None, :, None].expand(16, 16, 3).to(torch.uint8) * 255


class Switched(Drift):
    action_space = spaces.Discrete(3, start=-1)

    def push(self, action):
        return action[:, None]


class Branching(Drift):
    def push(self, action):
        return action if action.sum().item() > 0 else 2 * action


class Everything(TensorEnv):
    """Observes the action that it was given. Of its four moves, the last one taken is not legal."""

    action_space = spaces.Dict(
        move=spaces.Discrete(4, start=10), push=spaces.Box(np.float32([0, -4]), np.float32([1, 8]))
    )
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(4),
        last=spaces.Tuple([spaces.Discrete(4, start=10), action_space["push"]]),
        grid=spaces.MultiDiscrete([2, 4]),
        image=spaces.Box(0, 255, (8, 8, 1), np.uint8),
    )
    max_episode_steps = 6

    def reset(self, count):
        return {"move": torch.full((count,), 10, device=self.device), "push": torch.zeros(count, 2, device=self.device)}

    def observe(self, state):
        index = state["move"] - 10
        return {
            "action_mask": torch.arange(4, device=self.device) != index[:, None],
            "last": (state["move"], state["push"]),
            "grid": torch.stack([index % 2, index], dim=1),
            "image": (80 * index)[:, None, None, None].expand(-1, 8, 8, 1),
        }

    def step(self, state, action):
        is_illegal = action["move"] == state["move"]
        return dict(action), action["push"][:, 0], is_illegal
