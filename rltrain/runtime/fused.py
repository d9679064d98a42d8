"""Operations on many tensors at once: by torch's private kernels, or by public ones on a torch where those differ."""

import math
from typing import Any

import torch
from torch import Tensor

Tensors = list[Tensor]


class Plain:
    @staticmethod
    def norms(tensors: Tensors) -> Tensors:
        return [torch.linalg.vector_norm(tensor) for tensor in tensors]

    @staticmethod
    def lerp_(tensors: Tensors, ends: Tensors, weight: float) -> None:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, weight)

    @staticmethod
    def adam_(*tensors: Tensors, lr: Tensor, beta1: float, beta2: float, eps: float) -> None:
        """``tensors`` are the parameters, the gradients, the running means of those and of their squares, and steps.

        For AMSGrad, which only this plain form has, the largest means of the squares so far follow them.
        """
        for parameter, gradient, mean, square, step, *peak in zip(*tensors, strict=True):
            mean.lerp_(gradient, 1 - beta1)
            square.lerp_(gradient.square(), 1 - beta2)
            scale = peak[0].copy_(peak[0].maximum(square)) if peak else square
            parameter.sub_(lr / _share(beta1, step) * mean / ((scale / _share(beta2, step)).sqrt() + eps))


def _share(beta: float, step: Tensor) -> Tensor | float:
    """``1 - beta**step`` to full precision. Below 0, elu is expm1, for which the native runtime has no kernel."""
    return -torch.nn.functional.elu(step * math.log(beta)) if beta else 1.0


class Fused(Plain):
    @staticmethod
    def norms(tensors: Tensors) -> Tensors:
        return list(torch._foreach_norm(tensors))

    @staticmethod
    def lerp_(tensors: Tensors, ends: Tensors, weight: float) -> None:
        weights: Any = [weight] * len(tensors) if isinstance(weight, Tensor) else weight  # a scheduled setting
        torch._foreach_lerp_(tensors, ends, weights)

    @staticmethod
    def adam_(*tensors: Tensors, lr: Tensor, beta1: float, beta2: float, eps: float) -> None:
        *moved, steps = tensors
        torch._fused_adam_(  # type: ignore[call-overload]
            *moved, [], steps, lr=lr, beta1=beta1, beta2=beta2, weight_decay=0.0, eps=eps, amsgrad=False, maximize=False
        )


def _example(operations: type[Plain]) -> Tensor:
    values = torch.arange(1, 15, dtype=torch.float32, device="cpu")
    parameter, gradient, mean, square = values[:12].split(3)
    tensors = [parameter], [gradient], [mean], [square], [values[12]]
    operations.adam_(*tensors, lr=values[13], beta1=0.9, beta2=0.8, eps=0.5)
    operations.lerp_([gradient], [mean], 0.25)
    return torch.stack([*values, *operations.norms([parameter, gradient])])


def _find_fault() -> Exception | None:
    try:
        if not _example(Fused).allclose(_example(Plain)):
            raise ValueError("its fused kernels give other results")
    except Exception as error:
        return error
    return None


FAULT = _find_fault()
many = Plain if FAULT else Fused
