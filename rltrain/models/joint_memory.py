"""Shows the memories of a group's agents as one, which samplers and policies then treat like a single agent's."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor, nn

from rltrain.core.specs import ActionSpec, Obs
from rltrain.core.team import NEW, PRESENT, AgentGroup
from rltrain.models.cells import Cell
from rltrain.models.memory import Last, Memory, Placed, with_past
from rltrain.models.views import for_each, own_actions, own_obs, own_values


class JointMemory(nn.Module):
    """Has the methods of ``Memory``, for joint rows. The last of an agent's inputs says whether it has just joined."""

    def __init__(
        self, memory: Memory, group: AgentGroup, action: ActionSpec, observe: Callable[[Obs, AgentGroup], Obs] = own_obs
    ) -> None:
        super().__init__()
        self.memory, self.group, self.observe, self.settings = memory, group, observe, memory.settings
        self.count, self.action = len(group.agents), action
        self.cell, self.input_size = _SideBySide(memory.cell, self.count), self.count * (memory.input_size + 1)

    def encoder(self, obs: Obs) -> Tensor:
        features, new = self.memory.encoder(self.observe(obs, self.group)), own_values(obs[NEW], self.group)
        return torch.cat([features, new[:, None]], dim=1).reshape(len(obs[NEW]), -1)

    def inputs(self, encoded: Tensor, last: Last) -> Tensor:
        rows = encoded.reshape(len(encoded) * self.count, -1)
        first = for_each(last.first, self.group) | (rows[:, -1] != 0)
        action = own_actions(last.action, self.group) if self.settings.last_action else first
        inputs = self.memory.inputs(rows[:, :-1], Last(action, first, first))
        return torch.cat([inputs, rows[:, -1:]], dim=1).reshape(len(encoded), -1)

    def features(self, inputs: Tensor, state: Tensor) -> Tensor:
        """With a row for each agent."""
        inputs, state = (each.reshape(len(each) * self.count, -1) for each in (inputs, state))
        return self.memory.features(inputs[:, :-1], state)


class _SideBySide(nn.Module):
    def __init__(self, cell: Cell, count: int) -> None:
        super().__init__()
        self.cell, self.count, self.state_size, self.burn_in = cell, count, count * cell.state_size, cell.burn_in

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        rows, own = (each.reshape(len(each) * self.count, -1) for each in (inputs, state))
        return self.cell(rows[:, :-1], torch.where(rows[:, -1:] != 0, 0.0, own)).reshape(state.shape)

    def unroll(self, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        rows = inputs.reshape(len(inputs), len(state) * self.count, -1)
        first = first[..., None].expand(-1, -1, self.count).flatten(1) | (rows[..., -1] != 0)
        states = self.cell.unroll(rows[..., :-1], first, state.reshape(len(state) * self.count, -1))
        return states.reshape(len(inputs), *state.shape)


def with_own_past(
    rows: Obs,
    places: Tensor | None,
    joint: Obs,
    memories: Mapping[Memory, JointMemory],
    group: AgentGroup,
    keep: bool = False,
) -> Obs:
    """``rows`` are those of the group's at ``places``, by default all. To ``keep`` is to run each memory only once."""
    if (past := getattr(joint[PRESENT], "past", None)) is None:
        return rows

    def features(memory: Memory) -> Tensor:
        return past.recall(memories[memory], joint)

    if places is None:
        places = torch.arange(len(joint[PRESENT]) * len(group.agents), device=joint[PRESENT].device)
    look_up = cache(features) if keep else features
    return with_past(rows, Placed(lambda memory, _, chosen: look_up(memory).index_select(0, chosen), places))
