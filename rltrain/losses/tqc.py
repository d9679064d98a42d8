"""Truncated quantile critics (Kuznetsov et al., 2020): SAC that curbs overestimation by dropping the top quantiles."""

from functools import partial
from typing import Any, Self

from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.settings import Count, Whole
from rltrain.core.specs import Specs
from rltrain.losses.functional import quantile_td_loss
from rltrain.losses.loss import Batch
from rltrain.losses.networks import ModelSettings, actor_and_critics
from rltrain.losses.sac import SACLoss
from rltrain.losses.variants import named_maker
from rltrain.models import MLP, Encoders, ImageEncoder, Keys, Network, PolicyNoise, QCritics, SquashedActor


class TQCLoss(SACLoss):
    """Truncated quantile critics (Kuznetsov et al., 2020).

    The target pools the quantiles of all critics, and leaves out the highest: ``dropped_quantiles`` for each critic.
    """

    def __init__(
        self, actor: SquashedActor, critic: QCritics, *, dropped_quantiles: Whole = 2, **settings: Any
    ) -> None:
        super().__init__(actor, critic, **settings)
        if dropped_quantiles >= (count := critic.quantiles or 0):
            raise InputError(f"loss.dropped_quantiles={dropped_quantiles} must be below loss.num_quantiles={count}.")
        self.dropped_quantiles = dropped_quantiles

    @classmethod
    def build(
        cls,
        specs: Specs,
        network: Network | None = None,
        *,
        num_critics: Count = 5,
        num_quantiles: Count = 25,
        critic_model: ModelSettings = None,
        noise: PolicyNoise = "gaussian",
        image_encoder: ImageEncoder | str | None = None,
        encoders: Encoders = None,
        actor_keys: Keys = None,
        critic_keys: Keys = None,
        **settings: Any,
    ) -> Self:
        """Each of the ``num_critics`` critics learns ``num_quantiles`` quantiles of the return."""
        actor = partial(cls.actor_class, noise=noise)
        critics = partial(cls.critic_class, count=num_critics, quantiles=num_quantiles)
        options = image_encoder, critic_model, encoders, actor_keys, critic_keys
        return cls(*actor_and_critics(specs, network or MLP, actor, critics, *options), **settings)

    def target_value(self, batch: Batch, next_action: Tensor) -> Tensor:
        pooled = self.target_critic(batch.next_obs, next_action).flatten(0, 1)
        kept = len(pooled) - self.dropped_quantiles * self.critic.count
        return pooled.topk(kept, dim=0, largest=False, sorted=False).values

    def regression_loss(self, batch: Batch, values: Tensor, target: Tensor) -> Tensor:
        return quantile_td_loss(batch, values, target)

    def policy_value(self, batch: Batch, action: Tensor) -> Tensor:
        return self.critic(batch.obs, action).mean((0, 1))


make_tqc_loss = named_maker(TQCLoss, "make_tqc_loss")
