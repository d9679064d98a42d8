import pytest
import torch

from rltrain.core import generators


def draws(generator, count):
    """An odd count leaves a spare normal number of each type behind."""
    kinds = torch.float32, torch.float64
    return [torch.empty(count, dtype=kind).normal_(generator=generator).tolist() for kind in kinds]


@pytest.mark.parametrize("knows_layout", [True, False])
def test_swapped_generators_continue_each_others_streams(monkeypatch, knows_layout):
    assert generators.find_offsets() is not None
    if not knows_layout:
        monkeypatch.setattr(generators, "find_offsets", lambda: None)
    one, other, like_one, like_other = (torch.Generator().manual_seed(seed) for seed in (1, 2, 1, 2))
    for generator, count in (one, 3), (like_one, 3), (other, 1000), (like_other, 1000):
        draws(generator, count)
    generators.swapper(one, other)()
    assert (one.initial_seed(), other.initial_seed()) == (2, 1)
    assert (draws(one, 5), draws(other, 5)) == (draws(like_other, 5), draws(like_one, 5))
