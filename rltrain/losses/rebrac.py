"""ReBRAC (Tarasov et al., 2023): TD3 with a penalty for leaving a dataset's actions, in the actor and the target."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from rltrain.core.settings import NonNegative
from rltrain.core.specs import Specs
from rltrain.losses.functional import relative_to_size
from rltrain.losses.loss import Batch
from rltrain.losses.networks import ModelSettings, require_offline_actions
from rltrain.losses.td3 import TD3Loss
from rltrain.losses.variants import named_maker
from rltrain.models import MLP, DeterministicActor, Network, QCritics

_WITH_LAYER_NORM = {"layer_norm": True}


class ReBRACLoss(TD3Loss):
    """Revisited behaviour-regularised actor-critic (Tarasov et al., 2023).

    The squared distance from the dataset's action costs the actor ``actor_bc_coef``, against a value in units of its
    mean size. At the next step it costs the critics' target ``critic_bc_coef``.
    """

    needs_next_action, is_offline = True, True

    def __init__(
        self,
        actor: DeterministicActor,
        critic: QCritics,
        *,
        actor_bc_coef: NonNegative = 0.01,
        critic_bc_coef: NonNegative = 0.01,
        **settings: Any,
    ) -> None:
        super().__init__(actor, critic, **settings)
        self.actor_bc_coef, self.critic_bc_coef = actor_bc_coef, critic_bc_coef

    @classmethod
    def build(
        cls,
        specs: Specs,
        network: Network | None = None,
        *,
        critic_model: ModelSettings = _WITH_LAYER_NORM,
        **settings: Any,
    ) -> Self:
        """The default network has three layers of 256. If yours takes no ``layer_norm``, give ``critic_model=None``."""
        require_offline_actions(specs, "continuous")
        network = network or partial(MLP, hidden_sizes=(256, 256, 256))
        return super().build(specs, network, critic_model=critic_model, **settings)

    def actor_loss(self, batch: Batch) -> Tensor:
        action = self.actor(batch.obs)
        errors, value = (action - batch.action).square(), relative_to_size(self.policy_value(batch, action))
        batch.log("policy/bc_error", errors)
        return (batch.weight * (self.actor_bc_coef * errors.sum(-1) - value)).mean()

    def target_value(self, batch: Batch, next_action: Tensor) -> Tensor:
        action = self.smoothed(next_action)
        distance = torch.where(batch.has_next_action, (action - batch.next_action).square().sum(-1), 0.0)
        return self.target_critic(batch.next_obs, action).amin(0) - self.critic_bc_coef * distance

    def policy_value(self, batch: Batch, action: Tensor) -> Tensor:
        return self.critic(batch.obs, action).amin(0)


make_rebrac_loss = named_maker(ReBRACLoss, "make_rebrac_loss")
