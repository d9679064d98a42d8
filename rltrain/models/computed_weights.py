"""Lets layers whose weight is computed, as by spectral norm or weight norm, be copied, pickled and replayed."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_FIRST_POWER_ITERATIONS = 15  # as in torch's parametrization


def adapt_computed_weights(module: nn.Module) -> None:
    """The names of parameters and buffers stay as they are."""
    for layer in module.modules():
        for key, hook in list(layer._forward_pre_hooks.items()):
            if isinstance(hook, SpectralNorm | WeightNorm):
                del layer._forward_pre_hooks[key]
                _compute_on_reading(layer, hook)
        if is_parametrized(layer) and "__getstate__" in vars(type(layer)):
            del type(layer).__getstate__  # it refuses pickling, but the cloudpickle that workers use can do it


def _compute_on_reading(layer: nn.Module, hook: Any) -> None:
    """The old forms keep each call's weight on the layer, with its graph, which no copy and no replay can take."""
    is_spectral = isinstance(hook, SpectralNorm)

    def weight(layer: nn.Module) -> Any:
        return hook.compute_weight(layer, layer.training) if is_spectral else hook.compute_weight(layer)

    delattr(layer, hook.name)
    kind = type(layer)
    layer.__class__ = type(kind.__name__, (kind,), {hook.name: property(weight), "__module__": kind.__module__})
    if is_spectral:  # its vectors start at random, and acting comes before any call in train mode
        with torch.no_grad():
            for _ in range(_FIRST_POWER_ITERATIONS):
                hook.compute_weight(layer, do_power_iteration=True)
