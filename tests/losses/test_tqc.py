import numpy as np
import pytest
import torch

from rltrain.core.errors import InputError
from rltrain.losses import Batch, make_tqc_loss
from rltrain.losses.functional import quantile_td_loss
from tests.losses.linear import LINEAR, ONE_BY_ONE, replayed, tensor


def with_quantiles(critics, targets, dropped):
    """Critics whose quantiles are the same for every input, and no entropy bonus."""
    sizes = {"num_critics": len(critics), "num_quantiles": len(critics[0]), "dropped_quantiles": dropped}
    loss = make_tqc_loss(ONE_BY_ONE, LINEAR, alpha=0, learn_alpha=False, **sizes)
    for module, quantiles in ((loss.critic, critics), (loss.target_critic, targets)):
        (layer,) = module.networks.layers
        layer.load_state_dict({"weight": torch.zeros_like(layer.weight), "bias": tensor(quantiles)[:, None]})
    return loss


def test_the_quantile_huber_loss_and_its_gradient():
    quantiles, batch = tensor([[[0], [2]]]).requires_grad_(), Batch(weight=tensor([0.5]))
    value = quantile_td_loss(batch, quantiles, tensor([[0.5], [4]]))
    value.backward()

    # At level 1/4, 0 is too low by 0.5 and by 4. At level 3/4, 2 is too high by 1.5 and too low by 2.
    pairs = [0.25 * 0.125, 0.25 * 3.5, 0.25 * 1.0, 0.75 * 1.5]
    assert value.item() == pytest.approx(0.5 * np.mean(pairs))
    assert quantiles.grad.flatten().tolist() == pytest.approx(np.array([-0.25 * 0.5 - 0.25, 0.25 - 0.75]) * 0.5 / 4)
    assert batch.priority.tolist() == [1.25]


def test_the_quantile_huber_loss_keeps_its_precision_for_large_values():
    quantiles, targets = (1e5 + 2 * torch.randn(shape) for shape in [(2, 4, 3), (7, 3)])
    inputs = quantiles.requires_grad_(), targets.requires_grad_()
    value = quantile_td_loss(Batch(weight=torch.ones(3)), *inputs)

    excess, levels = quantiles.double()[:, :, None] - targets.double(), (torch.arange(4)[:, None, None] + 0.5) / 4
    huber = torch.where(excess.abs() < 1, excess**2 / 2, excess.abs() - 0.5)
    expected = (torch.where(excess > 0, 1 - levels, levels) * huber).mean()
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(torch.autograd.grad(value, inputs), torch.autograd.grad(expected, inputs))


@pytest.mark.parametrize(("dropped", "kept"), [(0, [1, 2, 3, 5, 8, 9]), (1, [1, 2, 3, 5]), (2, [1, 2])])
def test_the_highest_of_the_pooled_quantiles_are_dropped_whichever_critic_gave_them(dropped, kept):
    loss, batch = with_quantiles([[0] * 3] * 2, [[3, 1, 2], [9, 5, 8]], dropped), replayed()

    assert loss.target_value(batch, batch.action).sort(0).values.T.tolist() == [kept] * 3


def test_every_critic_regresses_on_each_kept_quantile_after_reward_and_discount():
    loss, batch = with_quantiles([[0, 0], [10, 10]], [[4, 50], [2, 60]], dropped=1), replayed()
    # The targets are 2.8 and 4.6, -2 twice, and 2.12 and 3.74. Each is over 1 away, and the two levels average 1/2.
    distances = np.array([(3.7 + 6.3) / 2, (2 + 12) / 2, (2.93 + 7.07) / 2])

    assert loss.critic_loss(batch).item() == pytest.approx(np.mean([1, 0.5, 0.25] * (distances - 0.5) / 2))
    assert batch.priority.tolist() == pytest.approx(distances)


def test_the_actor_climbs_the_mean_of_all_quantiles_with_none_dropped():
    assert with_quantiles([[1, 2], [3, 10]], [[0, 0]] * 2, dropped=1).actor_loss(replayed()).item() == -4


def test_one_quantile_of_one_critic_keeps_its_axes():
    assert with_quantiles([[1]], [[0]], dropped=0).critic(replayed().obs, replayed().action).shape == (1, 1, 3)


def test_dropping_every_quantile_is_refused():
    with pytest.raises(InputError, match=r"dropped_quantiles=2 must be below loss\.num_quantiles=2"):
        make_tqc_loss(ONE_BY_ONE, LINEAR, num_quantiles=2)
