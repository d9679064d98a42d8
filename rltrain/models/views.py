"""From joint frames to the rows that one group's networks take: a row for each of its agents in each frame."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.specs import Field, Obs, Specs
from rltrain.core.team import ACTIONS, GROUPS, INDEX, OWN, PRESENT, STATE, AgentGroup, TeamSpecs
from rltrain.core.tree import leaves, map_leaves
from rltrain.models.critics import ValueCritic
from rltrain.models.encoder import Encoder, Features, OneHot

_WIDEST_STATE = 128  # of an on-policy critic's input. More agents would otherwise cost each of them more


def agent_specs(specs: Specs, group: AgentGroup, on_policy: bool) -> Specs:
    """What a group's loss is built from. By default its networks read the agent's own observation, and its index."""
    assert specs.team is not None
    width, count, action = state_width(specs), len(group.agents), group.specs.action
    entries = {
        OWN: group.specs.obs,
        INDEX: Field("choices", (), (count,), (0,)),
        STATE: Field("numbers", (min(width, _WIDEST_STATE) if on_policy else width,)),
        ACTIONS: Field("numbers", (specs.action.continuous + sum(specs.action.choices),)),
    }
    keys = (OWN, INDEX) if specs.team.tells_index and count > 1 else (OWN,)
    mask = None if action.mask is None else (OWN, *action.mask)
    return Specs(entries, replace(action, mask=mask), keys, keys, specs.memory)


def entries_read(module: nn.Module) -> set[str]:
    return {path[0] for each in module.modules() if isinstance(each, Encoder) for path in each.paths}


def state_width(specs: Specs) -> int:
    entries: Any = specs.obs
    assert specs.team is not None
    if STATE in entries:
        return math.prod(entries[STATE].shape)
    widths = [sum(field.width for _, field in leaves(group.specs.obs)) for group in specs.team.groups]
    return sum(len(group.agents) * width for group, width in zip(specs.team.groups, widths, strict=True))


class JointState(nn.Module):
    """The env's own state if it was recorded, or else the observations of all agents, side by side."""

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        assert specs.team is not None
        entries: Any = specs.obs
        groups = () if STATE in entries else specs.team.groups
        if any(field.kind == "image" for group in groups for _, field in leaves(group.specs.obs)):
            raise InputError(
                "A central critic cannot read the images of all agents. Give the env a state() of numbers."
            )
        self.names, self.encoders = (
            [each.name for each in groups],
            nn.ModuleList(Encoder(each.specs.obs) for each in groups),
        )

    def forward(self, obs: Obs) -> Tensor:
        if not self.names:
            return obs[STATE].flatten(1)
        rows = (encoder(flat_rows(obs[GROUPS][name])) for name, encoder in zip(self.names, self.encoders, strict=True))
        return torch.cat([each.reshape(len(obs[PRESENT]), -1) for each in rows], dim=1)


class JointAction(nn.Module):
    """For each agent of a group, the actions of the others that are present, with choices one-hot."""

    owners: Tensor

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        assert specs.team is not None
        self.continuous, choices = specs.action.continuous, specs.action.choices
        self.one_hot = OneHot(Field("choices", (len(choices),), choices, (0,) * len(choices))) if choices else None
        actions = [group.specs.action for group in specs.team.groups for _ in group.agents]
        widths = [each.continuous for each in actions] + [sum(each.choices) for each in actions]
        owners = torch.arange(len(actions)).repeat(2).repeat_interleave(torch.tensor(widths))
        self.register_buffer("owners", owners, persistent=False)

    def forward(self, action: Tensor, present: Tensor, group: AgentGroup) -> Tensor:
        if self.one_hot:
            action = torch.cat([action[:, : self.continuous], self.one_hot(action[:, self.continuous :])], dim=1)
        agents = torch.arange(group.places.start, group.places.stop, device=action.device)
        others = (self.owners != agents[:, None]).float()
        return ((action * present.index_select(1, self.owners))[:, None] * others).flatten(0, 1)


class FrameCritic(nn.Module):
    """A value function that reads only the state, and so need run only once for all agents of a frame."""

    FRAMES = "frames"  # an entry of its observations, if they have it: each frame's state, and each row's frame

    def __init__(self, critic: ValueCritic) -> None:
        super().__init__()
        self.critic = critic

    @property
    def encoder(self) -> Features:
        return self.critic.encoder

    def forward(self, obs: Obs) -> Tensor:
        if not (isinstance(obs, dict) and self.FRAMES in obs):
            return self.critic(obs)
        states, frames = obs[self.FRAMES]
        return self.critic({STATE: states}).index_select(0, frames)


def flat_rows(stacked: Any) -> Any:
    return map_leaves(lambda tensor: tensor.flatten(0, 1), stacked)


def own_obs(obs: Obs, group: AgentGroup, entries: Collection[str] = (INDEX,)) -> dict[str, Any]:
    """From a batch of joint observations."""
    rows, present = {OWN: flat_rows(obs[GROUPS][group.name])}, obs[PRESENT]
    if INDEX in entries:
        rows[INDEX] = torch.arange(len(group.agents), device=present.device).expand(len(present), -1).flatten()
    return rows


def own_values(values: Tensor, group: AgentGroup) -> Tensor:
    """From ``[batch, agent]``."""
    return values[:, group.places].flatten()


def for_each(values: Tensor, group: AgentGroup) -> Tensor:
    """A frame's row, for each of the group's agents."""
    return values[:, None].expand(-1, len(group.agents), *values.shape[1:]).flatten(0, 1)


def own_actions(action: Tensor, group: AgentGroup) -> Tensor:
    rows = len(action) * len(group.agents)
    parts = [action[:, own].reshape(rows, -1) for own in (group.continuous, group.choices) if own.stop > own.start]
    return torch.cat(parts, dim=1)


def joint_action(actions: list[Tensor], team: TeamSpecs) -> Tensor:
    """The inverse of ``own_actions``, given those of all groups."""
    count, pairs = len(actions[0]) // len(team.groups[0].agents), list(zip(actions, team.groups, strict=True))
    parts = [rows[:, : group.specs.action.continuous] for rows, group in pairs]
    parts += [rows[:, group.specs.action.continuous :] for rows, group in pairs]
    return torch.cat([part.reshape(count, -1) for part in parts if part.shape[1]], dim=1)
