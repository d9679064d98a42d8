"""Finds out whether a network's output for a row depends on more than that row."""

import copy
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from rltrain.core.seeding import global_random_state, set_global_random_state
from rltrain.models.modes import in_mode, layers_in_mode, layers_with_statistics, mixes_rows


def why_not_row_by_row(network: nn.Module, input_shape: tuple[int, ...]) -> str | None:
    """Two copies get the same row and the same random numbers, after other calls or beside other rows.

    So noise, a counter or a cached constant changes both alike, and only what is kept of other inputs shows.
    """
    if type(network).__module__.startswith("rltrain."):
        return None
    start, one, other, last = torch.rand(4, 3, *input_shape, generator=torch.Generator().manual_seed(0))
    for training in (False, True):
        for rows in (3, 1):  # a state may have been made for one row
            calls = [[start[:rows], earlier[:rows], last[:rows]] for earlier in (one, other)]
            if _differ(network, calls, training):
                return "keeps state of its own from one call to the next"
    beside = [[start, torch.stack([each[0], last[1], each[2]])] for each in (one, other)]
    if not any(map(mixes_rows, network.modules())) and _differ(network, beside, training=False):
        return "mixes the rows of a batch, as an RNN does that takes them for the steps of a sequence"
    return None


def _differ(network: nn.Module, calls_of_each_copy: Sequence[Sequence[Tensor]], training: bool) -> bool:
    def gives(calls: Sequence[Tensor], expected: Tensor) -> bool:
        output = _middle_row_after(network, calls, training)
        return torch.allclose(output, expected, rtol=1e-4, atol=1e-6, equal_nan=True)

    with suppress(Exception):  # one that cannot be copied or called is not judged here
        calls, other_calls = calls_of_each_copy
        expected = _middle_row_after(network, calls, training)
        # It must repeat itself, which it does not if its noise comes from a generator that all copies share.
        return not gives(other_calls, expected) and gives(calls, expected)
    return False


@torch.no_grad()
def _middle_row_after(network: nn.Module, calls: Sequence[Tensor], training: bool) -> Tensor:
    generators = global_random_state()
    try:
        network = copy.deepcopy(network)
        # Running statistics are kept from earlier inputs too, and rightly.
        with in_mode(network, training), layers_in_mode(layers_with_statistics(network), training=False):
            network(calls[0].clone())  # from which lazy layers take their shapes
            for weights in (weights for weights in network.parameters() if not weights.any()):
                weights.normal_(std=0.1)  # a last layer of zeros would hide everything
            output = [network(inputs.clone()) for inputs in calls[1:]][-1]
        return output[len(output) // 2]
    finally:
        set_global_random_state(generators)
