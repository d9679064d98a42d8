"""Small PettingZoo envs whose right results can be worked out by hand."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Game(ParallelEnv):
    metadata: ClassVar = {"name": "game"}
    sees, does = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def observation_space(self, agent):
        return self.sees

    def action_space(self, agent):
        return self.does

    def reset(self, seed=None, options=None):
        self.time, self.random, self.agents = 0, np.random.default_rng(seed), self.first_agents()
        self.begin()
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def first_agents(self):
        return list(self.possible_agents)

    def begin(self):
        pass

    def outcome(self, rewards, terminated=(), truncated=(), joined=()):
        listed = [*self.agents, *joined]
        self.agents = [agent for agent in listed if agent not in (*terminated, *truncated)]
        flags = [{agent: agent in ended for agent in listed} for ended in (terminated, truncated)]
        rewards = dict.fromkeys(listed, 0.0) | rewards
        return {agent: self.observe(agent) for agent in listed}, rewards, *flags, {agent: {} for agent in listed}


class Shifts(Game):
    """Worker 0 terminates at step 2 and worker 1 at 5. Worker 2 joins at 3 and is cut short at 5. Worker 3 never comes.

    Worker i sees 10 + i and the time, and earns i + 1 at each step.
    """

    possible_agents: ClassVar = [f"worker_{number}" for number in range(4)]

    def __init__(self, shuffled=False, continuous=False):
        self.order = np.random.default_rng(0) if shuffled else None
        self.does = spaces.Box(-2, 2, (1,)) if continuous else spaces.Discrete(2)

    def first_agents(self):
        return self.possible_agents[:2]

    def observe(self, agent):
        return np.float32([10 + int(agent[-1]), self.time])

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        self.time += 1
        terminated, truncated = {2: ["worker_0"], 5: ["worker_1"]}.get(self.time, []), ["worker_2"] * (self.time == 5)
        rewards = {agent: int(agent[-1]) + 1.0 for agent in actions}
        result = self.outcome(rewards, terminated, truncated, ["worker_2"] * (self.time == 3))
        if self.order is None:
            return result
        self.order.shuffle(self.agents)
        return tuple({str(key): each[key] for key in self.order.permutation(list(each))} for each in result)


class TwoStep(Game):
    """The game of the QMIX paper: the first agent chooses which of two matrix games both then play."""

    possible_agents: ClassVar = ["agent_0", "agent_1"]
    sees = spaces.Discrete(3)

    def begin(self):
        self.stage = 0

    def observe(self, agent):
        return self.stage

    def state(self):
        return np.eye(3)[self.stage]

    def step(self, actions):
        first, second = actions["agent_0"], actions["agent_1"]
        if self.stage == 0:
            self.stage = 1 + first
            return self.outcome({})
        reward = 7 if self.stage == 1 else [[0, 1], [1, 8]][first][second]
        return self.outcome(dict.fromkeys(self.agents, reward), terminated=self.agents)


class Cues(Game):
    """Each agent is shown a cue of its own as it comes, and is paid for naming it two steps later. One comes late."""

    possible_agents: ClassVar = ["pupil_0", "pupil_1"]

    def first_agents(self):
        return ["pupil_0"]

    def begin(self):
        self.cues = dict(zip(self.possible_agents, self.random.integers(2, size=2), strict=True))

    def observe(self, agent):
        age = self.time - int(agent[-1])
        return np.float32([(2 * self.cues[agent] - 1) * (age == 0), age])

    def step(self, actions):
        done = [agent for agent in actions if self.time - int(agent[-1]) == 2]
        self.time += 1
        rewards = {agent: float(actions[agent] == self.cues[agent]) for agent in done}
        return self.outcome(rewards, terminated=done, joined=["pupil_1"] * (self.time == 1))


class Unlike(Game):
    """A pilot steers to a target that it sees. A gunner has a choice among three, of which one is masked each step."""

    possible_agents: ClassVar = ["pilot", "gunner_0", "gunner_1"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "pilot" else spaces.Discrete(3, start=1)

    def action_space(self, agent):
        return spaces.Box(-2, 2, (1,)) if agent == "pilot" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self.infos()

    def begin(self):
        self.target, self.jammed = self.random.uniform(-1, 1), self.random.integers(3)

    def infos(self):
        mask = np.arange(3) != self.jammed
        return {"pilot": {}, "gunner_0": {"action_mask": mask}, "gunner_1": {"action_mask": mask}}

    def observe(self, agent):
        return np.float32([self.target]) if agent == "pilot" else 1 + self.jammed

    def step(self, actions):
        assert self.jammed not in (actions["gunner_0"], actions["gunner_1"])
        rewards = {f"gunner_{n}": float(actions[f"gunner_{n}"] == (self.jammed + 1 + n) % 3) for n in range(2)}
        rewards["pilot"], self.time = -abs(actions["pilot"].item() - self.target), self.time + 1
        self.begin()
        return *self.outcome(rewards, truncated=self.agents * (self.time == 4))[:4], self.infos()


class Meeting(Game):
    """Two agents are paid for the sum of their actions being the number that both see."""

    possible_agents: ClassVar = ["agent_0", "agent_1"]
    does = spaces.Box(-1, 1, (1,))

    def begin(self):
        self.wanted = self.random.uniform(-1, 1)

    def observe(self, agent):
        return np.float32([self.wanted, 0])

    def step(self, actions):
        miss = abs(sum(actions.values()).item() - self.wanted)
        return self.outcome(dict.fromkeys(self.agents, -miss), terminated=self.agents)


class Gifts(AECEnv):
    """Two players make three moves each. A move pays the *other* player ten times its number, plus the action."""

    metadata: ClassVar = {"name": "gifts"}
    possible_agents: ClassVar = ["white", "black"]

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.moves])

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "white", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves, self.agent_selection = self.moves + 1, "white" if mover == "black" else "black"
        self._cumulative_rewards[mover], self.rewards = 0, {mover: 0, self.agent_selection: 10 * self.moves + action}
        self.terminations = dict.fromkeys(self.agents, self.moves == 6)
        return self._accumulate_rewards()
