"""Optimisers in a form that every runtime can record: modules whose state and learning rate are buffers.

They take the arguments of their namesakes in ``torch.optim``, and give the same results to rounding.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.settings import Fraction, NonNegative

Gradients = Mapping[int, Tensor]  # by the index of their parameter. One that is frozen or unused has none


class Optimiser(nn.Module):
    """Keeps a tensor ``<name>_<index>`` for each of the names in ``keeps`` and each parameter."""

    obstacle: str | None = None  # why a step with it cannot be replayed
    steps: Tensor
    ages: Tensor  # each parameter's own count of steps, which a reset takes back to 0
    lr: Tensor

    def __init__(
        self, parameters: Sequence[Tensor], keeps: Sequence[str] = (), penalty: float = 0, maximize: bool = False
    ) -> None:
        super().__init__()
        self.keeps, self.penalty, self.maximize, device = keeps, penalty, maximize, parameters[0].device
        self.register_buffer("steps", torch.zeros((), device=device))
        self.register_buffer("ages", torch.zeros(len(parameters), device=device))
        self.register_buffer("lr", torch.zeros((), device=device), persistent=False)
        for index, parameter in enumerate(parameters):
            for name in keeps:
                self.register_buffer(f"{name}_{index}", torch.zeros_like(parameter))

    def set_rate(self, rate: float) -> None:
        self.lr.fill_(rate)

    @torch.no_grad()
    def step(self, parameters: Sequence[Tensor], gradients: Gradients, adam_eps: float) -> None:
        """Step the parameters that have a gradient. No gradient is written to, since several may be one tensor."""
        self.steps.add_(1)
        if self.maximize:
            gradients = {index: -gradient for index, gradient in gradients.items()}
        if self.penalty:
            gradients = {index: each.add(parameters[index], alpha=self.penalty) for index, each in gradients.items()}
        self._descend(parameters, gradients, adam_eps)

    def forget(self, index: int) -> None:
        """Treat this parameter as one that has never been stepped."""
        for tensor in (self.ages[index], *(self._kept(name, index) for name in self.keeps)):
            tensor.zero_()

    def saved(self) -> dict[str, Any]:
        state = self.state_dict()
        if (self.ages == self.steps).all():
            del state["ages"]
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict({"ages": state["steps"].expand_as(self.ages), **state})

    def _descend(self, parameters: Sequence[Tensor], gradients: Gradients, adam_eps: float) -> None:
        raise NotImplementedError

    def _kept(self, name: str, index: int) -> Tensor:
        return self.get_buffer(f"{name}_{index}")


class SGD(Optimiser):
    def __init__(
        self,
        parameters: Sequence[Tensor],
        *,
        momentum: NonNegative = 0,
        dampening: Fraction = 0,
        weight_decay: NonNegative = 0,
        nesterov: bool = False,
        maximize: bool = False,
    ) -> None:
        if nesterov and (dampening or not momentum):
            raise InputError("optimizer.nesterov=true needs optimizer.momentum above 0, and no optimizer.dampening.")
        super().__init__(parameters, ["momentum"] * bool(momentum), weight_decay, maximize)
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov

    def _descend(self, parameters: Sequence[Tensor], gradients: Gradients, adam_eps: float) -> None:
        for index, gradient in gradients.items():
            direction = gradient
            if self.momentum:
                velocity = self._kept("momentum", index).mul_(self.momentum)
                if self.dampening:  # which spares a parameter's first gradient
                    velocity.addcmul_(gradient, 1 - self.dampening * (self.ages[index].add_(1) - 1).clamp(max=1))
                else:
                    velocity.add_(gradient)
                direction = gradient.add(velocity, alpha=self.momentum) if self.nesterov else velocity
            parameters[index].sub_(self.lr * direction)


class RMSprop(Optimiser):
    def __init__(
        self,
        parameters: Sequence[Tensor],
        *,
        alpha: Fraction = 0.99,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0,
        momentum: NonNegative = 0,
        centered: bool = False,
        maximize: bool = False,
    ) -> None:
        keeps = ["square", *["mean"] * centered, *["momentum"] * bool(momentum)]
        super().__init__(parameters, keeps, weight_decay, maximize)
        self.alpha, self.eps, self.momentum, self.centered = alpha, eps, momentum, centered

    def _descend(self, parameters: Sequence[Tensor], gradients: Gradients, adam_eps: float) -> None:
        for index, gradient in gradients.items():
            square = self._kept("square", index).mul_(self.alpha).addcmul_(gradient, gradient, value=1 - self.alpha)
            if self.centered:
                mean = self._kept("mean", index).lerp_(gradient, 1 - self.alpha)
                square = square.addcmul(mean, mean, value=-1).clamp(min=0)  # rounding may take it below
            direction = gradient / (square.sqrt() + self.eps)
            if self.momentum:
                direction = self._kept("momentum", index).mul_(self.momentum).add_(direction)
            parameters[index].sub_(self.lr * direction)
