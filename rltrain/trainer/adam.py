"""Adam, in a form that every runtime can record."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rltrain.runtime.fused import many


class Adam(nn.Module):
    """torch's fused kernel with the rate in a tensor. ``torch.optim`` takes seconds to import the compiler."""

    steps: Tensor
    lr: Tensor

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.register_buffer("steps", torch.zeros((), device=parameters[0].device))
        self.register_buffer("lr", torch.zeros((), device=parameters[0].device), persistent=False)
        for index, parameter in enumerate(parameters):
            self.register_buffer(f"mean_{index}", torch.zeros_like(parameter))
            self.register_buffer(f"square_{index}", torch.zeros_like(parameter))

    @torch.no_grad()
    def step(self, parameters: Sequence[Tensor], gradients: dict[int, Tensor], eps: float) -> None:
        """Step the parameters that have a gradient, which ``gradients`` holds by their index."""
        self.steps.add_(1)
        many.adam_(
            [parameters[index] for index in gradients],
            list(gradients.values()),
            [self.get_buffer(f"mean_{index}") for index in gradients],
            [self.get_buffer(f"square_{index}") for index in gradients],
            [self.steps] * len(gradients),
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            eps=eps,
        )
