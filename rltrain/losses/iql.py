"""Implicit Q-learning (Kostrikov et al., 2022), which never asks for the value of an action outside the dataset."""

from functools import partial
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rltrain.core.settings import Count, NonNegative, Positive, Rule
from rltrain.core.specs import Obs, Specs
from rltrain.losses.functional import td_loss
from rltrain.losses.loss import Batch, Loss, Objective, frozen_copy
from rltrain.losses.networks import ModelSettings, actor_and_encoder, critic_network
from rltrain.losses.variants import named_maker
from rltrain.models import MLP, Encoders, ImageEncoder, Keys, Network, QCritics, StochasticActor, ValueCritic
from rltrain.models.actors import ClippedActor
from rltrain.models.critics import OneHotQCritics

_Expectile = Annotated[float, Rule(lambda value: 0 < value < 1, "above 0 and below 1")]


class IQLLoss(Loss):
    """Implicit Q-learning (Kostrikov et al., 2022), for actions of any kind.

    ``value`` learns the ``expectile`` of the Q-values of the dataset's actions, and the critics bootstrap from it. The
    actor clones each action with the weight ``exp(beta * advantage)``, up to ``max_weight``. A variant may set
    ``actor_class``.
    """

    is_offline = True
    actor: StochasticActor
    actor_class: ClassVar[type[StochasticActor]] = ClippedActor

    def __init__(
        self,
        actor: StochasticActor,
        critic: QCritics,
        value: ValueCritic,
        *,
        expectile: _Expectile = 0.7,
        beta: NonNegative = 3.0,
        max_weight: Positive = 100.0,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.actor, self.critic, self.value, self.target_critic = actor, critic, value, frozen_copy(critic)
        self.expectile, self.beta, self.max_weight = expectile, beta, max_weight

    @classmethod
    def build(
        cls,
        specs: Specs,
        network: Network | None = None,
        *,
        num_critics: Count = 2,
        critic_model: ModelSettings = None,
        tanh_mean: bool = True,
        image_encoder: ImageEncoder | str | None = None,
        encoders: Encoders = None,
        actor_keys: Keys = None,
        critic_keys: Keys = None,
        **settings: Any,
    ) -> Self:
        """``actor_keys`` and ``critic_keys`` name the entries of the observation that each reads, by default all.
        ``critic_model`` holds the settings of ``network`` in which the critics and ``value`` differ. With
        ``tanh_mean``, the mean of continuous actions lies within their bounds.
        """
        network, make_actor = network or MLP, partial(cls.actor_class, tanh_mean=tanh_mean)
        actor, encoder = actor_and_encoder(specs, network, make_actor, image_encoder, encoders, actor_keys, critic_keys)
        network = critic_network(network, critic_model)
        critic = (OneHotQCritics if specs.action.choices else QCritics)(specs, network, num_critics, encoder)
        return cls(actor, critic, ValueCritic(specs, network, encoder.for_sharing()), **settings)

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self.critic_loss, self.critic),
            Objective("value", self.value_loss, self.value, excludes=self.critic),
            Objective("actor", self.actor_loss, self.actor, excludes=self.critic),
        ]

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target_critic, self.critic)]

    def estimate_value(self, obs: Obs) -> Tensor:
        return self.value(obs)

    def estimate_q_value(self, obs: Obs, action: Tensor) -> Tensor:
        return self.critic(obs, action).mean(0)

    def critic_loss(self, batch: Batch) -> Tensor:
        """The critics' objective: their squared error against the reward plus the next observation's value."""
        with torch.no_grad():
            target = batch.reward + batch.discount * self.value(batch.next_obs)
        batch.obs = self.critic.encoder.once(batch.obs)  # for the other two objectives too
        return td_loss(batch, self.critic(batch.obs, batch.action), target)

    def value_loss(self, batch: Batch) -> Tensor:
        """Expectile regression on the lowest target critic, which also sets ``batch.advantage``."""
        with torch.no_grad():
            q_value = self.target_critic(batch.obs, batch.action).amin(0)
        advantage = q_value - self.value(batch.obs)
        batch.advantage = advantage.detach()
        tilt = (self.expectile - (batch.advantage < 0).float()).abs()
        return (batch.weight * tilt * advantage.square()).mean()

    def actor_loss(self, batch: Batch) -> Tensor:
        """The actor's objective: the negative log-likelihood of the batch's actions, weighted by their advantages."""
        weight = (self.beta * batch.advantage).exp().clamp(max=self.max_weight)
        batch.log("policy/bc_weight", weight)
        return -(batch.weight * weight * self.actor.distribution(batch.obs).log_prob(batch.action)).mean()


make_iql_loss = named_maker(IQLLoss, "make_iql_loss")
