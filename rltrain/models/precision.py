"""Runs the large products of a model in bfloat16. Its weights, and all that its layers return, stay float32."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rltrain.core.console import log
from rltrain.core.devices import device_of, has_bfloat16
from rltrain.models.critics import StackedLinear

Precision = Literal["float32", "bfloat16"]

# A thinner layer costs little, and takes in observations or gives out values and actions, which need their digits.
_LEAST_WIDTH = 32


def set_precision(model: nn.Module, precision: Precision) -> None:
    """Call it once, with the model on its device. Copies of the model keep the precision, and state dicts do not."""
    if precision == "float32":
        return
    layers, device = [layer for layer in model.modules() if _is_large(layer)], device_of(model)
    for layer in layers:
        layer.forward = _InBfloat16(layer)
    if not layers:
        log.warning(f"precision=bfloat16 changes nothing: no layer has {_LEAST_WIDTH} inputs and as many outputs.")
    elif not has_bfloat16(device):
        log.warning(f"precision=bfloat16 is slower than float32 here: torch finds no instructions for it on {device}.")


@dataclass
class _InBfloat16:
    """A layer's ``forward``. Unlike a closure, it follows the layer into a copy."""

    layer: nn.Module

    def __call__(self, inputs: Tensor, *others: Any, **named: Any) -> Tensor:
        # A cached cast of the weights would outlive a recorded step.
        with torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False):
            return type(self.layer).forward(self.layer, inputs, *others, **named).float()


def _is_large(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Linear | StackedLinear):
        return min(layer.weight.shape[-2:]) >= _LEAST_WIDTH
    return isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)
