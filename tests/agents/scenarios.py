"""Small VMAS scenarios whose right results can be worked out by hand."""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils


class Countdown(BaseScenario):
    """Env i terminates after 2 + i % 3 steps. Agents see the time and a number that is drawn for each episode.

    The scout earns ``pay`` at each step, and each of the two carriers, which see a Dict, earns 4.
    """

    def make_world(self, batch_dim, device, **kwargs):
        self.pay = kwargs.pop("pay", 1.0)
        ScenarioUtils.check_kwargs_consumed(kwargs)
        world = World(batch_dim, device)
        for name in ("carrier_0", "scout", "carrier_1"):
            world.add_agent(Agent(name, collide=False))
        self.time, self.drawn = torch.zeros(2, batch_dim).unbind()
        return world

    def reset_world_at(self, env_index=None):
        rows = slice(None) if env_index is None else env_index
        self.time[rows], self.drawn = 0, self.drawn.clone()
        self.drawn[rows] = torch.rand(self.drawn[rows].shape)

    def post_step(self):
        self.time += 1

    def observation(self, agent):
        seen = torch.stack([self.time, self.drawn], 1)
        return seen if agent.name == "scout" else {"clock": seen, "place": agent.state.pos}

    def reward(self, agent):
        return torch.full_like(self.time, self.pay if agent.name == "scout" else 4)

    def done(self):
        return self.time >= 2 + torch.arange(len(self.time)) % 3

    def info(self, agent):
        return {"earned": self.reward(agent)}


class CountdownInLists(Countdown):
    """Keeps the time in Python, so one env's part cannot be told from another's."""

    def make_world(self, batch_dim, device, **kwargs):
        self.ages = [0] * batch_dim
        return super().make_world(batch_dim, device, **kwargs)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        for row in range(len(self.ages)) if env_index is None else [env_index]:
            self.ages[row] = 0

    def post_step(self):
        self.ages = [age + 1 for age in self.ages]
        self.time = torch.tensor(self.ages).float()


class CountdownWithGenerator(Countdown):
    def make_world(self, batch_dim, device, **kwargs):
        self.generator = torch.Generator()
        return super().make_world(batch_dim, device, **kwargs)
