"""Behaviour cloning: the policy under which a dataset's actions are most likely."""

from typing import Any, ClassVar, Self

from torch import Tensor

from rltrain.core.settings import NonNegative
from rltrain.core.specs import Specs
from rltrain.losses.loss import Batch, Loss, Objective
from rltrain.losses.variants import named_maker
from rltrain.models import MLP, Encoders, ImageEncoder, Keys, Network, StochasticActor, make_encoder
from rltrain.models.actors import ClippedActor


class BCLoss(Loss):
    """Behaviour cloning by maximum likelihood, for actions of any kind.

    ``entropy_coef`` weighs an entropy bonus. A variant may set ``actor_class``.
    """

    needs_rewards, is_offline = False, True
    actor: StochasticActor
    actor_class: ClassVar[type[StochasticActor]] = ClippedActor

    def __init__(
        self, actor: StochasticActor, *, entropy_coef: NonNegative = 0.0, lr: NonNegative = 1e-3, **settings: Any
    ) -> None:
        super().__init__(lr=lr, **settings)
        self.actor, self.entropy_coef = actor, entropy_coef

    @classmethod
    def build(
        cls,
        specs: Specs,
        network: Network | None = None,
        *,
        tanh_mean: bool = True,
        image_encoder: ImageEncoder | str | None = None,
        encoders: Encoders = None,
        actor_keys: Keys = None,
        **settings: Any,
    ) -> Self:
        """``actor_keys`` names the entries of the observation to read, by default all. With ``tanh_mean``, the mean of
        continuous actions lies within their bounds.
        """
        encoder = make_encoder(specs, image_encoder, encoders=encoders, keys=actor_keys)
        return cls(cls.actor_class(specs, network or MLP, encoder, tanh_mean=tanh_mean), **settings)

    def objectives(self) -> list[Objective]:
        return [Objective("actor", self.actor_loss, self.actor)]

    def actor_loss(self, batch: Batch) -> Tensor:
        """The only objective: the negative log-likelihood of the batch's actions, less the entropy bonus."""
        distribution = self.actor.distribution(batch.obs)
        entropy = distribution.entropy()
        batch.log("policy/entropy", entropy)
        return -(batch.weight * (distribution.log_prob(batch.action) + self.entropy_coef * entropy)).mean()


make_bc_loss = named_maker(BCLoss, "make_bc_loss")
