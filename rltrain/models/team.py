"""The actor of several agents, made of one for each group."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.frames import FrameField
from rltrain.core.specs import Obs, Specs
from rltrain.core.team import LEARNS, NEW, AgentGroup
from rltrain.models.actors import Actor
from rltrain.models.joint_memory import JointMemory, with_own_past
from rltrain.models.memory import memories_in
from rltrain.models.views import joint_action, own_obs, own_values

_CLOCK = "frames"  # the entry of a state that all actors share


class TeamActor(Actor):
    """In self-play, ``opponents`` hold an earlier policy, which takes one seat in some of the explored episodes."""

    def __init__(self, specs: Specs, members: Sequence[Actor], opponents: Sequence[Actor] = ()) -> None:
        super().__init__()
        assert specs.team is not None
        self.team = specs.team
        self.members: Any = nn.ModuleList(members)
        self.opponents: Any = nn.ModuleList(opponents)
        self.joint_memories = {
            memory: JointMemory(memory, group, specs.action)
            for group, member in zip(self.team.groups, members, strict=True)
            for memory in memories_in(member)
        }

    @property
    def frame_fields(self) -> Mapping[str, FrameField]:  # type: ignore[override]
        return {LEARNS: FrameField((2,), torch.bool)} if self.opponents else {}

    @property
    def is_stateful(self) -> bool:
        return bool(self.opponents) or any(member.is_stateful for member in self.members)

    def initial_state(self, count: int) -> dict[str, Tensor]:
        state = {LEARNS: torch.ones(count, 2, dtype=torch.bool)} if self.opponents else {}
        for role, actors in ("", self.members), ("opponent/", self.opponents):
            for group, actor in zip(self.team.groups, actors, strict=False):
                own = actor.initial_state(count * len(group.agents))
                state |= {key if key == _CLOCK else f"{role}{group.name}/{key}": value for key, value in own.items()}
        return state

    def act(self, obs: Obs, first: Tensor, state: dict[str, Tensor], explore: bool) -> Tensor:
        if has_opponent := explore and bool(self.opponents):
            self._draw_seats(first, state[LEARNS])
        actions = []
        for place, group in enumerate(self.team.groups):
            rows = with_own_past(own_obs(obs, group), None, obs, self.joint_memories, group)
            new = own_values(obs[NEW], group) != 0
            action = self.members[place].act(rows, new, _state_of(state, "", group), explore)
            if has_opponent:
                other = self.opponents[place].act(rows, new, _state_of(state, "opponent/", group), explore)
                action = torch.where(own_values(state[LEARNS], group)[:, None], action, other)
            actions.append(action)
        return joint_action(actions, self.team)

    def exploration_metrics(self, frames: int) -> dict[str, float]:
        return dict(self.members[0].exploration_metrics(frames))

    def _draw_seats(self, first: Tensor, learns: Tensor) -> None:
        assert self.team.self_play is not None
        draw, each = torch.rand(len(first), 1, device=first.device), (1 - self.team.self_play.latest_share) / 2
        learns.copy_(torch.where(first[:, None], torch.cat([draw >= each, draw < 1 - each], dim=1), learns))


def _state_of(state: Mapping[str, Tensor], role: str, group: AgentGroup) -> dict[str, Tensor]:
    prefix = f"{role}{group.name}/"
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix) or key == _CLOCK}
