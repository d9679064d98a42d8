"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor stays near the actions of a dataset."""

from typing import Any, Self

from torch import Tensor

from rltrain.core.settings import NonNegative
from rltrain.core.specs import Specs
from rltrain.losses.functional import relative_to_size
from rltrain.losses.loss import Batch
from rltrain.losses.networks import require_offline_actions
from rltrain.losses.td3 import TD3Loss
from rltrain.losses.variants import named_maker
from rltrain.models import MLP, DeterministicActor, Network, QCritics


class TD3BCLoss(TD3Loss):
    """TD3+BC (Fujimoto and Gu, 2021).

    The actor maximises ``alpha`` times the value, in units of its mean size, less the mean squared distance from the
    dataset's action.
    """

    is_offline = True

    def __init__(
        self,
        actor: DeterministicActor,
        critic: QCritics,
        *,
        alpha: NonNegative = 2.5,
        lr: NonNegative = 3e-4,
        **settings: Any,
    ) -> None:
        super().__init__(actor, critic, lr=lr, **settings)
        self.alpha = alpha

    @classmethod
    def build(cls, specs: Specs, network: Network | None = None, **settings: Any) -> Self:
        """The default network has two layers of 256."""
        require_offline_actions(specs, "continuous")
        return super().build(specs, network or MLP, **settings)

    def actor_loss(self, batch: Batch) -> Tensor:
        action = self.actor(batch.obs)
        distance = (action - batch.action).square().mean(-1)
        batch.log("policy/bc_error", distance)
        return (batch.weight * (distance - self.alpha * relative_to_size(self.policy_value(batch, action)))).mean()


make_td3_bc_loss = named_maker(TD3BCLoss, "make_td3_bc_loss")
