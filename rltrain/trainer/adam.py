"""Adam and AdamW, on torch's fused kernel. ``torch.optim`` takes seconds to import the compiler."""

from collections.abc import Sequence
from typing import Annotated, Any

from torch import Tensor

from rltrain.core.settings import NonNegative, Rule
from rltrain.runtime.fused import Plain, many
from rltrain.trainer.descent import Gradients, Optimiser

_Beta = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]


class Adam(Optimiser):
    def __init__(
        self,
        parameters: Sequence[Tensor],
        *,
        betas: tuple[_Beta, _Beta] = (0.9, 0.999),
        weight_decay: NonNegative = 0,
        amsgrad: bool = False,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        self.decay, penalty = (weight_decay, 0.0) if decoupled_weight_decay else (0.0, weight_decay)
        super().__init__(parameters, ["mean", "square", *["peak"] * amsgrad], penalty, maximize)
        self.betas, self.amsgrad = tuple(betas), amsgrad

    def _descend(self, parameters: Sequence[Tensor], gradients: Gradients, adam_eps: float) -> None:
        stepped = [parameters[index] for index in gradients]
        if self.decay:
            remaining = 1 - self.lr * self.decay
            for parameter in stepped:
                parameter.mul_(remaining)
        means, squares, *peaks = ([self._kept(name, index) for index in gradients] for name in self.keeps)
        tensors = stepped, list(gradients.values()), means, squares, self._count(gradients), *peaks
        fits_the_kernel = not (self.amsgrad or isinstance(adam_eps, Tensor))  # which it is while it is scheduled
        adam_ = many.adam_ if fits_the_kernel else Plain.adam_
        adam_(*tensors, lr=self.lr, beta1=self.betas[0], beta2=self.betas[1], eps=adam_eps)

    def _count(self, gradients: Gradients) -> list[Tensor]:
        """Unlike torch's, it counts for frozen parameters too, as the runs of earlier releases did."""
        ages = self.ages.add_(1).unbind()
        return [ages[index] for index in gradients]


class AdamW(Adam):
    def __init__(self, parameters: Sequence[Tensor], *, weight_decay: NonNegative = 0.01, **settings: Any) -> None:
        super().__init__(parameters, weight_decay=weight_decay, **{"decoupled_weight_decay": True, **settings})

    def _count(self, gradients: Gradients) -> list[Tensor]:
        return [self.ages[index].add_(1) for index in gradients]
