"""Value decomposition: VDN (Sunehag et al., 2018) and QMIX (Rashid et al., 2018), on DQN's actors."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.settings import Count
from rltrain.core.specs import Obs, Specs
from rltrain.core.team import PRESENT, REWARD
from rltrain.losses.dqn import DQNLoss
from rltrain.losses.functional import td_loss
from rltrain.losses.loss import Batch, Loss, Objective, frozen_copy
from rltrain.losses.team import Team, goes_on
from rltrain.losses.variants import named_maker
from rltrain.models import MLP, Network, in_mode
from rltrain.models.views import state_width


class Mixer(nn.Module):
    """Rises with each agent's value, so that all of them acting greedily is greedy for the team."""

    def __init__(self, state: int, agents: int, size: int, hypernet_size: int) -> None:
        super().__init__()
        self.first, self.second = MLP(state, agents * size, [hypernet_size]), MLP(state, size, [hypernet_size])
        self.bias, self.value = nn.Linear(state, size), MLP(state, 1, [size])

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        weights = self.first(state).abs().unflatten(1, (values.shape[1], -1))
        hidden = F.elu((values[..., None] * weights).sum(1) + self.bias(state))
        return (hidden * self.second(state).abs()).sum(1) + self.value(state).squeeze(1)


class MixedTeam(Team):
    """Learns one value for the team, whose reward is the mean over the agents that acted."""

    def __init__(self, specs: Specs, members: Sequence[Loss]) -> None:
        super().__init__(specs, members)
        if self._team.self_play:
            raise InputError(f"{self.title} is for one team with a common reward. Set agents.self_play=false.")
        sizes = [getattr(self, name) for name in ("mixing_size", "hypernet_size") if self.state is not None]
        self.mixer = Mixer(state_width(specs), len(self._team.agents), *sizes) if sizes else None
        self.target_mixer = self.mixer and frozen_copy(self.mixer)

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self.critic_loss, nn.ModuleList([*self.actor.members, *filter(None, [self.mixer])]))
        ]

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        return super().targets() + ([(self.target_mixer, self.mixer)] if self.mixer and self.target_mixer else [])

    def critic_loss(self, batch: Batch) -> Tensor:
        pairs = [
            (member, self._batch_of(batch, group, None))
            for group, member in zip(self._groups, self.members, strict=True)
        ]
        acted, stays = batch.obs[PRESENT], goes_on(batch)
        with torch.no_grad(), in_mode(self, training=False):
            following = [member.next_value(own) for member, own in pairs]
            next_value = self._mix(following, stays, batch.next_obs, self.target_mixer)
            reward = (getattr(batch, REWARD) * acted).sum(1) / acted.sum(1)
            target = reward + batch.discount * next_value
        taken = [
            member.actor.values(own.obs).gather(-1, member.actor.actions.index(own.action)) for member, own in pairs
        ]
        return td_loss(batch, self._mix(taken, acted, batch.obs, self.mixer)[None], target)

    def _mix(self, values: list[Tensor], counted: Tensor, obs: Obs, mixer: Mixer | None) -> Tensor:
        joined = torch.cat([each.reshape(len(counted), -1) for each in values], dim=1) * counted
        return joined.sum(1) if mixer is None or self.state is None else mixer(joined, self.state(obs))

    def _reads_state(self) -> bool:
        return isinstance(self.members[0], QMIXLoss)


class VDNLoss(DQNLoss):
    """One group's part in VDN (Sunehag et al., 2018), where the team's value is the sum of its agents' values."""

    team_class = MixedTeam


class QMIXLoss(VDNLoss):
    """One group's part in QMIX (Rashid et al., 2018), where a network that reads the state mixes the agents' values."""

    @classmethod
    def build(
        cls,
        specs: Specs,
        network: Network | None = None,
        *,
        mixing_size: Count = 32,
        hypernet_size: Count = 64,
        **settings: Any,
    ) -> Self:
        """``mixing_size`` is the width of the mixer's hidden layer, and ``hypernet_size`` that of the networks which
        make its weights.
        """
        return super().build(specs, network, **settings)


make_vdn_loss, make_qmix_loss = named_maker(VDNLoss, "make_vdn_loss"), named_maker(QMIXLoss, "make_qmix_loss")
