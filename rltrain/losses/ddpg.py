"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.settings import Count, Fraction, NonNegative
from rltrain.core.specs import Obs, Specs
from rltrain.losses.functional import td_loss
from rltrain.losses.loss import Batch, Loss, Objective, frozen_copy, loss_maker
from rltrain.losses.networks import ModelSettings, actor_and_critics
from rltrain.models import MLP, AddedNoise, DeterministicActor, ImageEncoder, Network, QCritics, in_mode
from rltrain.models.noise import Annealed, OrnsteinUhlenbeck, StateDependent

DDPG_NETWORK = partial(MLP, hidden_sizes=(400, 300))


class DDPGLoss(Loss):
    def __init__(
        self,
        actor: DeterministicActor,
        critic: QCritics,
        *,
        actor_interval: Count = 1,
        noise_std: NonNegative = Annealed.noise_std,
        final_noise_std: NonNegative | None = Annealed.final_noise_std,
        noise_anneal_frames: Count = Annealed.noise_anneal_frames,
        ou_theta: Fraction = OrnsteinUhlenbeck.ou_theta,
        gsde_interval: Count = StateDependent.gsde_interval,
        lr: NonNegative = 1e-3,
        **settings: Any,
    ) -> None:
        super().__init__(lr=lr, **settings)
        self.actor, self.critic, self.actor_interval = actor, critic, actor_interval
        self.target_actor, self.target_critic = frozen_copy(actor), frozen_copy(critic)
        self.noise_std, self.ou_theta, self.gsde_interval = noise_std, ou_theta, gsde_interval
        self.final_noise_std, self.noise_anneal_frames = final_noise_std, noise_anneal_frames

    def objectives(self) -> list[Objective]:
        return [
            Objective("critic", self.critic_loss, self.critic),
            Objective("actor", self.actor_loss, self.actor, self.actor_interval, excludes=self.critic),
        ]

    def targets(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.target_actor, self.actor), (self.target_critic, self.critic)]

    def estimate_value(self, obs: Obs) -> Tensor:
        return self.estimate_q_value(obs, self.actor(obs))

    def estimate_q_value(self, obs: Obs, action: Tensor) -> Tensor:
        return self.critic(obs, action).mean(0)

    def critic_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad(), in_mode(self.target_actor, training=False):
            target = batch.reward + batch.discount * self.target_value(batch, self.target_actor(batch.next_obs))
        batch.obs = self.critic.encoder.once(batch.obs)  # for the actor's loss too
        return td_loss(batch, self.critic(batch.obs, batch.action), target)

    def actor_loss(self, batch: Batch) -> Tensor:
        return -self.policy_value(batch, self.actor(batch.obs)).mean()

    def target_value(self, batch: Batch, next_action: Tensor) -> Tensor:
        return self.target_critic(batch.next_obs, next_action)

    def policy_value(self, batch: Batch, action: Tensor) -> Tensor:
        return self.critic(batch.obs, action)


@loss_maker
def make_ddpg_loss(
    specs: Specs,
    network: Network | None = None,
    *,
    critic_model: ModelSettings = None,
    noise: AddedNoise = "gaussian",
    image_encoder: ImageEncoder | str | None = None,
    **settings: Any,
) -> DDPGLoss:
    parts = partial(DeterministicActor, noise=noise), partial(QCritics, count=1)
    return DDPGLoss(*actor_and_critics(specs, network or DDPG_NETWORK, *parts, image_encoder, critic_model), **settings)
