"""Where each agent's part lies in the frames of an env with several.

Such an env looks like any other: its observation holds those of all agents, stacked by group, and its action all their
actions. So collectors, replay and checkpoints need know nothing of agents.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from rltrain.core.frames import FrameField

if TYPE_CHECKING:
    from rltrain.core.specs import Specs

# Entries of the joint observation: each group's observations, who acts now, and who does so for the first time.
GROUPS, PRESENT, NEW = "groups", "present", "new"
# Entries of what one agent's networks may read. The last two are for critics.
OWN, INDEX, STATE, ACTIONS = "observation", "index", "state", "actions"
# Frame fields with an element for each agent. In self-play, the last says whether the trained policy had its seat.
REWARD, TERMINATED, TRUNCATED = "agent_reward", "agent_terminated", "agent_truncated"
RETURN, PLAYED, LEARNS = "agent_return", "agent_played", "agent_learns"


@dataclass(frozen=True)
class AgentGroup:
    """Like agents, which share a policy. ``specs`` are one agent's."""

    name: str
    agents: tuple[str, ...]
    specs: "Specs"
    places: slice  # among all agents
    continuous: slice  # among the columns of the joint action
    choices: slice


@dataclass(frozen=True)
class SelfPlay:
    pool_size: int
    snapshot_interval: int
    latest_share: float


@dataclass(frozen=True)
class TeamSpecs:
    groups: tuple[AgentGroup, ...]
    takes_turns: bool
    is_fixed: bool  # every agent acts at every step
    tells_index: bool
    self_play: SelfPlay | None

    @property
    def agents(self) -> list[str]:
        return [agent for group in self.groups for agent in group.agents]


def group_returns(team: TeamSpecs, returns: np.ndarray, played: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """From ``[episode, agent]``: each group's mean over those that played, in the episodes in which any did."""
    for group in team.groups:
        totals, counts = returns[:, group.places].sum(1, dtype=np.float64), played[:, group.places].sum(1)
        if counts.any():
            yield group.name, totals[counts > 0] / counts[counts > 0]


def agent_fields(count: int) -> dict[str, FrameField]:
    flags = FrameField((count,), torch.bool, "last")
    return {
        REWARD: FrameField((count,), step="sum"),
        TERMINATED: flags,
        TRUNCATED: flags,
        RETURN: FrameField((count,), step=None),  # so far in this episode
        PLAYED: FrameField((count,), torch.bool, None),
    }
