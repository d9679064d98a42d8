import pytest
import torch

from rltrain.replay.passes import Passes
from rltrain.runtime import Runtime


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 8, 11])
def test_a_recorded_pass_covers_every_row_and_follows_the_weights(count):
    network, runtime = torch.nn.Linear(2, 3), Runtime("native")
    passes = Passes(runtime, network, rows=4)
    with torch.no_grad():
        for _ in range(3):
            rows = torch.randn(count, 2)
            expected = rows @ network.weight.normal_().T + network.bias
            torch.testing.assert_close(passes(network, {"obs": rows}), expected)
            torch.testing.assert_close(passes(lambda obs: -network(obs), {"obs": rows}), -expected)
    assert runtime.left_to_torch() == {"a pass over a rollout": []}
