"""A game of two whose returns tell what each player did."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces

from tests.agents.games import Game


class Bids(Game):
    """Both bid 0, 2 or 3 at once. Each earns ten times its own bid plus the other's, or 1 for bidding ``pays_for``."""

    possible_agents: ClassVar = ["west", "east"]
    sees = spaces.Dict({"observation": spaces.Box(0, 1, (1,)), "action_mask": spaces.MultiBinary(4)})
    does = spaces.Discrete(4)

    def __init__(self, pays_for=None):
        self.pays_for = pays_for

    def observe(self, agent):
        return {"observation": np.float32([agent == "west"]), "action_mask": np.int8([1, 0, 1, 1])}

    def step(self, actions):
        rewards = {
            agent: 9 * bid + sum(actions.values()) if self.pays_for is None else float(bid == self.pays_for)
            for agent, bid in actions.items()
        }
        return self.outcome(rewards, terminated=self.agents)
