"""Fixed changes to the rewards that the loss sees. Reported returns stay raw."""

from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.settings import Positive, checked
from rltrain.transforms.transform import Transform


class RewardScale(Transform):
    """Multiplies rewards by ``scale``."""

    @checked
    def __init__(self, scale: Positive = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def reward(self, reward: Tensor) -> Tensor:
        return reward * self.scale

    def unscale(self, value: Tensor) -> Tensor:
        return value / self.scale


class RewardClip(Transform):
    """Clips rewards to the range from ``low`` to ``high``."""

    @checked
    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__()
        if low >= high:
            raise InputError(f"Reward clipping needs low below high, and has low={low}, high={high}.")
        self.low, self.high = low, high

    def reward(self, reward: Tensor) -> Tensor:
        return reward.clamp(self.low, self.high)
