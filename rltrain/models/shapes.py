"""Tries a network out before training, since a wrong shape would broadcast in a loss without a word."""

from collections import deque

import torch
from torch import Tensor, nn

from rltrain.core.console import log
from rltrain.core.errors import InputError, brief_fault
from rltrain.models.dependence import why_not_row_by_row
from rltrain.models.mlp import Network
from rltrain.models.modes import in_mode, mixes_rows

_USE_A_MEMORY = (
    "To remember earlier steps, use a network without state, and add memory=gru, or memory._target_ for a cell of "
    "your own (docs/memory.md)."
)
_warned_of: deque[object] = deque(maxlen=1)  # the actor and each critic come from the same maker


def make_network(network: Network, inputs: int, outputs: int) -> nn.Module:
    made = network(inputs, outputs)
    output_width(made, (inputs,), expected=outputs, maker=network)
    return made


@torch.no_grad()
def output_width(
    network: nn.Module, input_shape: tuple[int, ...], expected: int | None = None, maker: object = None
) -> int:
    """The ``width`` of a network that maps ``[batch, *input_shape]`` to ``[batch, width]``. Any other is refused."""
    name = type(network).__name__
    if not isinstance(network, nn.Module):
        raise InputError(f"A network must be a torch.nn.Module, and this one is a {name}.")
    if any(map(mixes_rows, network.modules())):
        log.warning(
            f"The network {name} has a batch norm with track_running_stats=False. An action then depends on the other "
            "envs' observations, and a single one may fail. Let it track them, or use layer norm."
        )
    fault = why_not_row_by_row(network, input_shape)
    try:
        width = _try_shapes(network, input_shape, expected)
    except Exception as error:
        if not (fault or any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in network.modules())):
            raise
        cause = (
            error if isinstance(error, InputError) else f"The network {name} fails on a trial: {brief_fault(error)}."
        )
        raise InputError(f"{cause}\nIt {fault or 'has a recurrent layer'}. {_USE_A_MEMORY}") from error
    if fault and (maker or network) not in _warned_of:
        _warned_of.append(maker or network)
        log.warning(
            f"The network {name} {fault}. It will learn wrongly, since the rows of an update are shuffled steps of "
            f"many episodes. {_USE_A_MEMORY}"
        )
    return width


def _try_shapes(network: nn.Module, input_shape: tuple[int, ...], expected: int | None) -> int:
    name = type(network).__name__
    for rows in (3, 1):  # a bare squeeze() goes wrong only for one row
        with in_mode(network, training=False):  # so that the trial moves no statistics and draws no random numbers
            output = network(torch.zeros(rows, *input_shape))
        shape = list(output.shape) if isinstance(output, Tensor) else []
        if expected is None and len(shape) == 2:
            expected = shape[1]
        if shape != [rows, expected]:
            found = f"shape {shape}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise InputError(
                f"The network {name} returns {found} for an input of shape {[rows, *input_shape]}. "
                f"It must return one tensor of shape [{rows}, {expected or 'features'}]."
            )
    return shape[1]
