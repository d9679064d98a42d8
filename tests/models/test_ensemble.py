import pytest
import torch

from rltrain.models import MLP
from rltrain.models.critics import make_ensemble


class Doubled(MLP):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize("members", [None, [3, 0]])
@pytest.mark.parametrize(("kind", "layer_norm"), [(MLP, False), (MLP, True), (Doubled, True)])
def test_an_ensemble_computes_what_its_networks_do_one_by_one(kind, layer_norm, members):
    networks = [kind(3, 2, (5, 7), "tanh", layer_norm) for _ in range(4)]
    parameters = [parameter for network in networks for parameter in network.parameters()]
    for parameter in parameters:
        torch.nn.init.normal_(parameter)  # or every member's layer norm would be the same
    ensemble, inputs = make_ensemble(networks), torch.randn(6, 3, requires_grad=True)
    expected = torch.stack([networks[member](inputs) for member in members or range(4)])
    found = ensemble(inputs, members and torch.tensor(members))

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.sum(), inputs) for out in (found, expected)), atol=1e-4, rtol=0
    )
    assert sum(map(torch.numel, ensemble.parameters())) == sum(map(torch.numel, parameters))


def test_layer_norm_comes_before_each_activation_and_not_after_the_output():
    layers = [type(layer).__name__ for layer in MLP(3, 2, (5, 7), layer_norm=True)]

    assert layers == ["Linear", "LayerNorm", "ReLU", "Linear", "LayerNorm", "ReLU", "Linear"]
