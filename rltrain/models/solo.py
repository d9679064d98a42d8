"""Takes one agent's policy out of the policy of several: a plain one, for that agent's own observations."""

from typing import Any

import torch

from rltrain.core.specs import Obs, Specs
from rltrain.core.team import INDEX, OWN, TeamSpecs
from rltrain.core.tree import KeyPath, leaves
from rltrain.models.policy import Policy, unread_fields
from rltrain.transforms import Transform, Transforms


class AsAgent(Transform):
    """Lays an observation out as its group's networks read it, beside the agent's index in the group."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def observation(self, obs: Obs) -> Obs:
        _, some = next(iter(leaves(obs)))
        return {OWN: obs, INDEX: torch.full((some.shape[0],), self.index, device=some.device)}


def place_of(team: TeamSpecs, agent: str) -> tuple[int, int]:
    """The number of the agent's group, and its index there."""
    return next((number, each.agents.index(agent)) for number, each in enumerate(team.groups) if agent in each.agents)


def parts_of_group(policy: Policy, number: int) -> tuple[Transforms, Any]:
    """The transforms and the actor, which stay the joint policy's own."""
    return policy.get_submodule(f"transforms.groups.{number}"), policy.get_submodule(f"actor.members.{number}")  # type: ignore[return-value]


def unread_entries(policy: Policy, specs: Specs) -> list[KeyPath]:
    """An observation without entries is read, though an agent's actor takes it as one entry among others."""
    return unread_fields(policy, specs) if isinstance(specs.obs, dict) else []


def solo_policy(policy: Policy, team: TeamSpecs, agent: str) -> Policy:
    number, index = place_of(team, agent)
    transforms, actor = parts_of_group(policy, number)
    return Policy(Transforms([*transforms, AsAgent(index)]), actor)
