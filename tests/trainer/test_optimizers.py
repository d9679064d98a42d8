"""Each optimiser against its namesake in torch.optim, and the ways to choose one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import rltrain
from rltrain.core.errors import InputError
from rltrain.losses import Objective
from rltrain.runs.storage import read_checkpoint, write_checkpoint
from rltrain.runtime import Runtime
from rltrain.trainer.optimizers import check_optimizer
from tests.trainer.test_learner import Regression, flat, learner_of

optim = torch.optim
NATIVE = [
    partial(optim.Adam, betas=(0.5, 0.9), weight_decay=0.3),
    partial(optim.Adam, betas=(0.0, 0.6), amsgrad=True),
    partial(optim.Adam, weight_decay=0.3, maximize=True, decoupled_weight_decay=True),
    partial(optim.AdamW),
    partial(optim.AdamW, betas=(0.8, 0.7), weight_decay=0.5, amsgrad=True),
    partial(optim.RMSprop),
    partial(optim.RMSprop, alpha=0.9, eps=0.1, weight_decay=0.3, momentum=0.5, centered=True),
    partial(optim.SGD),
    partial(optim.SGD, momentum=0.8, dampening=0.4, weight_decay=0.3),
    partial(optim.SGD, momentum=0.5, nesterov=True),
]
OTHERS = [partial(optim.NAdam, eps=0.1), partial(optim.Adagrad, initial_accumulator_value=2.0)]


def label(make):
    return "-".join([make.func.__name__, *make.keywords])


def in_torch(make, parameters, loss):
    return make(parameters, lr=loss.lr, **{"eps": loss.adam_eps} if make.func in (optim.Adam, optim.AdamW) else {})


def step_in_torch(loss, batch, *optimisers):
    loss.zero_grad()
    loss.error(batch).backward()
    for optimiser in optimisers:
        optimiser.step()


@pytest.mark.parametrize("runtime", ["eager", "native"])
@pytest.mark.parametrize("make", NATIVE, ids=label)
def test_steps_match_torchs_under_a_changing_learning_rate(make, runtime):
    loss = Regression(lr=0.03, lr_schedule="linear", adam_eps=1e-3)
    reference, learner = copy.deepcopy(loss), learner_of(loss, runtime, make)
    optimiser = in_torch(make, reference.net.parameters(), loss)
    for step in range(30):
        learner.set_learning_rates(step / 40)
        learner.update()
        optimiser.param_groups[0]["lr"] = 0.03 * (1 - step / 40)
        step_in_torch(reference, learner.sampler, optimiser)
    torch.testing.assert_close(flat(loss.net), flat(reference.net), rtol=1e-5, atol=2e-6)
    assert learner.runtime.left_to_torch() == ({"the update": []} if runtime == "native" else {})


@pytest.mark.parametrize("make", [NATIVE[4], NATIVE[6], NATIVE[8]], ids=label)
def test_a_frozen_layer_does_not_decay_and_starts_as_in_torch_once_it_thaws(make):
    loss = Regression(lr=0.03, adam_eps=1e-3)
    reference, learner = copy.deepcopy(loss), learner_of(loss, "eager", make)
    optimiser = in_torch(make, reference.net.parameters(), loss)
    for step in range(8):
        for each in (loss, reference):
            each.net[0].requires_grad_(step >= 4)
        learner.update()
        step_in_torch(reference, learner.sampler, optimiser)
    torch.testing.assert_close(flat(loss.net), flat(reference.net))


@pytest.mark.parametrize(
    "make",
    [*NATIVE[:2], NATIVE[6], NATIVE[8], *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)],
    ids=label,
)
def test_after_a_reset_and_a_checkpoint_one_layer_has_a_new_optimiser_and_the_other_its_old_one(make, tmp_path):
    loss = Regression(lr=0.03, adam_eps=1e-3)
    reference, learner = copy.deepcopy(loss), learner_of(loss, "auto", make)
    kept, replaced = (in_torch(make, reference.net[place].parameters(), loss) for place in (0, 2))
    for _ in range(6):
        learner.update()
        step_in_torch(reference, learner.sampler, kept, replaced)
    learner.reset_networks([loss.net[2]])
    reference.net[2].load_state_dict(loss.net[2].state_dict())
    replaced = in_torch(make, reference.net[2].parameters(), loss)

    write_checkpoint(tmp_path / "saved", {"learner": learner.state_dict()})
    resumed = learner_of(Regression(lr=0.03, adam_eps=1e-3), "auto", make)
    resumed.sampler.obs = learner.sampler.obs
    resumed.load_state_dict(read_checkpoint(tmp_path / "saved", "learner"))
    for _ in range(6):
        learner.update()
        resumed.update()
        step_in_torch(reference, learner.sampler, kept, replaced)
    torch.testing.assert_close(flat(loss.net), flat(reference.net))
    assert torch.equal(flat(resumed.loss), flat(loss))


def test_adam_saves_what_it_saved_in_the_first_release():
    learner = learner_of(Regression())
    learner.update()
    expected = {"steps", *(f"{name}_{index}" for name in ("mean", "square") for index in range(4))}
    assert learner.state_dict()["optimisers"]["fit"].keys() == expected


class TwoWays(Regression):
    def __init__(self, **choices):
        super().__init__(lr=0.1)
        self.weight, self.choices = nn.Parameter(torch.ones(())), choices

    def objectives(self):
        return [*super().objectives(), Objective("own", lambda _: 3 * self.weight, self.weight, **self.choices)]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [({}, 1 - 0.1 - 0.1 * 0.5), ({"weight_decay": False}, 1 - 0.1), ({"optimizer": "sgd"}, 1 - 0.1 * 3)],
)
def test_an_objective_may_choose_its_optimiser_or_leave_out_weight_decay(choices, expected):
    loss = TwoWays(**choices)
    learner_of(loss, "eager", partial(optim.AdamW, weight_decay=0.5)).update()
    assert loss.weight.item() == pytest.approx(expected)


def test_weight_decay_spares_the_temperature_of_sac():
    envs = rltrain.make_env("Pendulum-v1")
    loss = rltrain.make_sac_loss(envs.specs, partial(rltrain.models.MLP, hidden_sizes=[4]), lr=0.01)
    with torch.no_grad():
        loss.log_alpha_factor.fill_(-5)
    collector = rltrain.make_collector(envs, loss.actor, runtime=Runtime("eager"), init_random_frames=0)
    replay, optimizer = rltrain.make_replay_buffer(envs, size=8), partial(optim.AdamW, weight_decay=10)
    rltrain.make_trainer(collector, loss, total_frames=1, replay_buffer=replay, optimizer=optimizer).train()
    assert abs(loss.log_alpha_factor.item() + 5) == pytest.approx(0.01, abs=1e-5)


@pytest.mark.parametrize(
    ("choice", "section"),
    [
        (None, {"_target_": "torch.optim.Adam"}),
        ("rmsprop", {"_target_": "torch.optim.RMSprop"}),
        (optim.AdamW, {"_target_": "torch.optim.AdamW"}),
        ({"weight_decay": "1e-2"}, {"_target_": "torch.optim.Adam", "weight_decay": 0.01}),
        (partial(optim.Adam, betas=(0, 0.5), fused=True), {"_target_": "torch.optim.Adam", "betas": [0, 0.5]}),
        ({"_target_": "sgd", "momentum": 0.9}, {"_target_": "torch.optim.SGD", "momentum": 0.9}),
        pytest.param(OTHERS[0], {"_target_": "torch.optim.NAdam", "eps": 0.1}, marks=pytest.mark.slow),
    ],
)
def test_every_way_to_choose_gives_a_section_that_stays_as_it_is(choice, section):
    assert check_optimizer(choice) == section == check_optimizer(section)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"lr": 0.1}, "Use loss.lr"),
        (partial(optim.NAdam, lr=0.1), "Use loss.lr"),
        (partial(optim.AdamW, eps=0.1), "Use loss.adam_eps"),
        ({"momentum": 0.9}, "It comes with optimizer=rmsprop or optimizer=sgd"),
        ({"weight_deacy": 0.1}, "Did you mean 'optimizer.weight_decay'"),
        ({"betas": [0.9, 1]}, "optimizer.betas must be a list in which each value is at least 0 and below 1"),
        (partial(optim.SGD, nesterov=True), "needs optimizer.momentum"),
        ("adamww", "Did you mean 'adamw'"),
        ("torch.optim.Nadam", "Did you mean 'NAdam'"),
        ("torch.nn.Linear", "must name a torch.optim.Optimizer"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (optim.LBFGS, "cannot take a plain step.*closure"),
                (optim.SparseAdam, "cannot take a plain step.*dense"),
                (partial(optim.Adadelta, rho=2), "refuses to start: Invalid rho"),
                (partial(optim.Adadelta, roh=0.5), "Did you mean 'optimizer.rho'"),
            ]
        ),
    ],
)
def test_a_wrong_choice_is_refused_with_its_fix(choice, message):
    with pytest.raises(InputError, match=message):
        check_optimizer(choice)


@pytest.mark.slow
def test_another_optimiser_makes_the_update_eager_with_one_line_or_is_refused(caplog):
    learner = learner_of(Regression(target_interval=2), "auto", optim.NAdam)
    learner.update()
    learner.update()
    assert learner.runtime.name == "eager"
    assert [line for line in caplog.messages if "NAdam" in line] == caplog.messages[:1] == caplog.messages
    with pytest.raises(InputError, match="runtime=native cannot replay the update: the optimiser NAdam"):
        learner_of(Regression(), "native", optim.NAdam).update()


def test_an_epsilon_that_no_optimiser_reads_is_pointed_out(caplog):
    learner_of(Regression(), "eager", "rmsprop")
    assert not caplog.messages
    learner_of(Regression(adam_eps=0.1), "eager", "rmsprop")
    assert "set optimizer.eps" in caplog.text
