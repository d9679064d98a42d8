"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.settings import Count, NonNegative
from rltrain.core.specs import Obs, Specs
from rltrain.losses.functional import td_loss
from rltrain.losses.loss import Batch, Loss, Objective, frozen_copy
from rltrain.losses.networks import ModelSettings, actor_and_critics
from rltrain.losses.variants import named_maker
from rltrain.models import MLP, Encoders, ImageEncoder, Keys, Network, PolicyNoise, QCritics, SquashedActor, in_mode
from rltrain.models.noise import StateDependent


class SACLoss(Loss):
    """Soft actor-critic (Haarnoja et al., 2018), and the base class of REDQ, TQC and your own variants.

    The temperature is ``alpha`` times a factor that starts at 1. With ``learn_alpha``, that factor is learned so that
    the policy has the ``target_entropy``. The actor and the temperature are trained on every ``actor_interval``-th
    update. Without ``backup_entropy`` the critics' target has no entropy bonus. A variant may set ``actor_class`` and
    ``critic_class``.
    """

    actor: SquashedActor
    actor_class: ClassVar[type[SquashedActor]] = SquashedActor
    critic_class: ClassVar[type[QCritics]] = QCritics

    def __init__(
        self,
        actor: SquashedActor,
        critic: QCritics,
        *,
        alpha: NonNegative = 1.0,
        learn_alpha: bool = True,
        target_entropy: float | None = None,
        backup_entropy: bool = True,
        actor_interval: Count = 1,
        gsde_interval: Count = StateDependent.gsde_interval,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if learn_alpha and alpha == 0:
            raise InputError("loss.alpha=0 cannot be learned from. Start above 0, or set loss.learn_alpha=false.")
        self.actor, self.critic, self.target_critic = actor, critic, frozen_copy(critic)
        self.alpha, self.learn_alpha, self.log_alpha_factor = alpha, learn_alpha, nn.Parameter(torch.zeros(()))
        self.target_entropy = -float(actor.spec.continuous) if target_entropy is None else target_entropy
        self.backup_entropy, self.actor_interval, self.gsde_interval = backup_entropy, actor_interval, gsde_interval

    @classmethod
    def build(
        cls,
        specs: Specs,
        network: Network | None = None,
        *,
        num_critics: Count = 2,
        critic_model: ModelSettings = None,
        noise: PolicyNoise = "gaussian",
        image_encoder: ImageEncoder | str | None = None,
        encoders: Encoders = None,
        actor_keys: Keys = None,
        critic_keys: Keys = None,
        **settings: Any,
    ) -> Self:
        """``actor_keys`` and ``critic_keys`` name the entries of the observation that each reads, by default all.
        ``critic_model`` holds the settings of ``network`` in which the critics differ.
        """
        actor, critics = partial(cls.actor_class, noise=noise), partial(cls.critic_class, count=num_critics)
        options = image_encoder, critic_model, encoders, actor_keys, critic_keys
        return cls(*actor_and_critics(specs, network or MLP, actor, critics, *options), **settings)

    def objectives(self) -> list[Objective]:
        objectives = [
            Objective("critic", self.critic_loss, self.critic),
            Objective("actor", self.actor_loss, self.actor, self.actor_interval, excludes=self.critic),
        ]
        if self.learn_alpha:
            factor = self.log_alpha_factor  # which weight decay would pull back to its start
            objectives.append(Objective("alpha", self.alpha_loss, factor, self.actor_interval, weight_decay=False))
        return objectives

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target_critic, self.critic)]

    def estimate_value(self, obs: Obs) -> Tensor:
        return self.estimate_q_value(obs, self.actor(obs))

    def estimate_q_value(self, obs: Obs, action: Tensor) -> Tensor:
        return self.critic(obs, action).flatten(0, -2).mean(0)  # over any quantiles too

    def target_action(self, obs: Obs) -> Tensor:
        return self.actor.distribution(obs).sample()

    def temperature(self) -> Tensor:
        """The weight of the entropy bonus, without a gradient."""
        return self.alpha * self.log_alpha_factor.detach().exp()

    def critic_loss(self, batch: Batch) -> Tensor:
        """The critics' objective: their error against the reward plus the soft value of the next observation."""
        with torch.no_grad(), in_mode(self.actor, training=False):
            action, log_prob = self.actor.distribution(batch.next_obs).sample_with_log_prob()
            next_value = self.target_value(batch, action)
            if self.backup_entropy:
                next_value = next_value - self.temperature() * log_prob
            target = batch.reward + batch.discount * next_value
        batch.obs = self.critic.encoder.once(batch.obs)  # for the actor's loss too
        return self.regression_loss(batch, self.critic(batch.obs, batch.action), target)

    def actor_loss(self, batch: Batch) -> Tensor:
        """The actor's objective, which also sets ``batch.entropy``."""
        action, log_prob = self.actor.distribution(batch.obs).sample_with_log_prob()
        batch.entropy = -log_prob.detach().mean()
        batch.log("policy/entropy", batch.entropy)
        batch.log("policy/alpha", self.temperature())
        return (self.temperature() * log_prob - self.policy_value(batch, action)).mean()

    def alpha_loss(self, batch: Batch) -> Tensor:
        """The temperature's objective."""
        return self.log_alpha_factor * (batch.entropy - self.target_entropy)

    def target_value(self, batch: Batch, next_action: Tensor) -> Tensor:
        """The ``[batch]`` value of ``next_action`` in ``batch.next_obs``: the lowest of the target critics."""
        return self.target_critic(batch.next_obs, next_action).amin(0)

    def regression_loss(self, batch: Batch, values: Tensor, target: Tensor) -> Tensor:
        """The scalar error of the critics' ``[critic, batch]`` values against the target."""
        return td_loss(batch, values, target)

    def policy_value(self, batch: Batch, action: Tensor) -> Tensor:
        """The ``[batch]`` value that the actor maximises: the lowest of the critics."""
        return self.critic(batch.obs, action).amin(0)


make_sac_loss = named_maker(SACLoss, "make_sac_loss")
