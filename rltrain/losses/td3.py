"""Twin delayed DDPG (Fujimoto et al., 2018): the lower of two critics, smoothed targets, and a slower actor."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from rltrain.core.settings import Count, NonNegative
from rltrain.core.specs import Specs
from rltrain.losses.ddpg import DDPG_NETWORK, DDPGLoss
from rltrain.losses.loss import Batch
from rltrain.losses.networks import ModelSettings, actor_and_critics
from rltrain.losses.variants import named_maker
from rltrain.models import AddedNoise, DeterministicActor, Encoders, ImageEncoder, Keys, Network, QCritics


class TD3Loss(DDPGLoss):
    """Twin delayed DDPG (Fujimoto et al., 2018).

    The target's action gets normal noise of scale ``target_noise_std``, clipped to ``target_noise_clip``.
    """

    def __init__(
        self,
        actor: DeterministicActor,
        critic: QCritics,
        *,
        target_noise_std: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        actor_interval: Count = 2,
        target_interval: Count = 2,
        **settings: Any,
    ) -> None:
        super().__init__(actor, critic, actor_interval=actor_interval, target_interval=target_interval, **settings)
        self.target_noise_std, self.target_noise_clip = target_noise_std, target_noise_clip

    @classmethod
    def build(
        cls,
        specs: Specs,
        network: Network | None = None,
        *,
        num_critics: Count = 2,
        critic_model: ModelSettings = None,
        noise: AddedNoise = "gaussian",
        image_encoder: ImageEncoder | str | None = None,
        encoders: Encoders = None,
        actor_keys: Keys = None,
        critic_keys: Keys = None,
        **settings: Any,
    ) -> Self:
        """The target is the lowest of ``num_critics`` critics."""
        actor, critics = partial(cls.actor_class, noise=noise), partial(cls.critic_class, count=num_critics)
        options = image_encoder, critic_model, encoders, actor_keys, critic_keys
        return cls(*actor_and_critics(specs, network or DDPG_NETWORK, actor, critics, *options), **settings)

    def target_value(self, batch: Batch, next_action: Tensor) -> Tensor:
        return self.target_critic(batch.next_obs, self.smoothed(next_action)).amin(0)

    def smoothed(self, action: Tensor) -> Tensor:
        """The action with the target's noise."""
        noise = self.target_noise_std * torch.randn_like(action)
        return (action + noise.clamp(-self.target_noise_clip, self.target_noise_clip)).clamp(-1, 1)

    def policy_value(self, batch: Batch, action: Tensor) -> Tensor:
        first = torch.zeros(1, dtype=torch.int64, device=action.device)
        return self.critic(batch.obs, action, members=first)


make_td3_loss = named_maker(TD3Loss, "make_td3_loss")
