"""Gives parts of a loss the weights that a new run would draw for them."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.isolation import standard_switches
from rltrain.core.origins import origin_of
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import parameters_of
from rltrain.losses import Loss


@torch.no_grad()
def reset_weights(loss: Loss, networks: Iterable[nn.Module | nn.Parameter], seed: int) -> set[Tensor]:
    """In place, with their statistics and their targets. Returns the tensors that were reset."""
    names = {tensor: name for name, tensor in state_tensors(loss).items()}
    chosen = {tensor for network in networks for tensor in _to_reset(network, names)}
    if not any(tensor.requires_grad for tensor in chosen):
        raise InputError(
            "reset_networks was given no weights that are trained. Name a network such as trainer.loss.critic, "
            "and its target is reset with it."
        )
    with separate_randomness(seed), standard_switches():
        fresh = _fresh_values(loss, {name: tensor for tensor, name in names.items() if tensor in chosen})
    for tensor in chosen:
        tensor.copy_(fresh[names[tensor]])
    changed = set(chosen)
    for target, source in reversed(loss.targets()):  # a target may follow one that moves after it
        pairs = [*zip(target.parameters(), source.parameters(), strict=True)]
        for follower, leader in pairs + [(buffer, source.get_buffer(name)) for name, buffer in target.named_buffers()]:
            if leader in changed:
                changed.add(follower.copy_(leader))
    return chosen


def _to_reset(network: Any, names: dict[Tensor, str]) -> list[Tensor]:
    if isinstance(network, nn.Parameter) and network in names:
        return [network] * network.requires_grad
    if isinstance(network, nn.Module) and {*network.parameters()} <= names.keys():
        return [tensor for tensor in _trained_in(network) if tensor in names]
    raise InputError(
        f"reset_networks takes modules or parameters of trainer.loss, such as trainer.loss.actor, and this "
        f"{type(network).__name__} is none."
    )


def _trained_in(module: nn.Module) -> Iterator[Tensor]:
    """A frozen layer keeps its weights and its statistics, since it could never learn them again."""
    parameters = list(module.parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        yield from (parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad)
        yield from module.buffers(recurse=False)
        for child in module.children():
            yield from _trained_in(child)


def _fresh_values(loss: Loss, live: dict[str, Tensor]) -> dict[str, Tensor]:
    """From the loss made once more. What that lacks or shares, such as a layer that a hook added, resets itself."""
    made = state_tensors(_made_again(loss, {}))
    fresh = {name: made[name] for name, old in live.items() if made.get(name, old) is not old}
    if any(name not in fresh or fresh[name].shape != old.shape for name, old in live.items()):
        fitting = {name: tensor for name, tensor in fresh.items() if tensor.shape == live[name].shape}
        fresh = state_tensors(_redrawn(loss)) | fitting
    for name in live:
        if fresh[name].isnan().any():
            raise InputError(
                f"reset_networks cannot tell how loss.{name} was initialised. Give the module that holds it a "
                "reset_parameters() method, or build it inside the loss or its maker."
            )
    return fresh


def _made_again(value: Any, done: dict[nn.Module, nn.Module]) -> Any:
    """The same, with each module in it made anew by the call that first made it."""
    if type(value) is dict:
        return {key: _made_again(item, done) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_made_again(item, done) for item in value)
    if not isinstance(value, nn.Module):
        return value
    if value not in done:
        if origin := origin_of(value):
            arguments = _made_again(origin.arguments, done)
            if "seed" not in parameters_of(origin.target)[0]:  # the one that every maker gains, and no config keeps
                arguments.pop("seed", None)
            elif isinstance(arguments.get("seed"), int):  # which would give the first weights again
                arguments["seed"] = int(torch.randint(2**31, ()))
            done[value] = origin.target(**arguments)
        else:
            done[value] = _redrawn(value)
    return done[value]


def _redrawn(module: nn.Module) -> nn.Module:
    """A copy after each layer's ``reset_parameters``. The trained parameters that none of them draws are NaN."""
    fresh = copy.deepcopy(module)
    with torch.no_grad():
        for parameter in fresh.parameters():
            if parameter.requires_grad:
                parameter.fill_(math.nan)
        return fresh.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())  # parents last, to win


def state_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
