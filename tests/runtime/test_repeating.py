"""Whole rollouts of small envs and a policy, as one call of a repeated step."""

import math
import os
import signal
import sys

import pytest
import torch
import torch.nn.functional as F

from rltrain.core.errors import InputError
from rltrain.runtime import Runtime, draws

ENVS, STEPS = 5, 12


def pendulum(state, output):
    angle, speed = state.unbind(1)
    torque = (output[:, 0] + 0.3 * torch.randn(len(state))).clamp(-2, 2)
    cost = ((angle + math.pi) % math.tau - math.pi) ** 2 + 0.1 * speed**2
    speed = (speed + (15 * angle.sin() + 3 * torque) * 0.05).clamp(-8, 8)
    return torch.stack([angle + speed * 0.05, speed], 1), -cost, cost > 9


def cart_pole(state, output):
    push = torch.where(torch.distributions.Categorical(logits=output).sample() == 1, 10.0, -10.0)
    angle, speed = state[:, 0], state[:, 1]
    turn = (9.8 * angle.sin() - angle.cos() * push / 1.1) / (0.5 * (4 / 3 - angle.cos() ** 2 / 11))
    state = state + 0.02 * torch.stack([speed, turn], -1)
    return state, torch.ones(len(state)), (state[:, 0].abs() > 0.2) | ~state.isfinite().all(1)


def double_precision_rk4(state, output):
    def slope(x):
        return torch.cat([x[:, 1:], (output.argmax(1, keepdim=True) - 1) - torch.cos(x[:, :1] - math.pi / 2)], 1)

    k1 = slope(x := state.double())
    k2 = slope(x + 0.1 * k1)
    k3 = slope(x + 0.1 * k2)
    x = x + 0.2 / 6 * (k1 + 2 * k2 + 2 * k3 + slope(x + 0.2 * k3))
    x[:, 0] = torch.atan2(x[:, 0].sin(), x[:, 0].cos())
    return x.float(), -(x[:, 0] < 1).float(), x[:, 0] >= 1


def grid_world(state, output):
    moves, walls = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]]), torch.eye(5, dtype=torch.bool).roll(2, 1)
    reached = ((state.abs() * 4).round().long()[:, None] + moves) % 5
    logits = output.masked_fill(walls[reached[..., 0], reached[..., 1]], -1e9)
    place = reached[torch.arange(len(state)), (logits - torch.empty_like(logits).exponential_().log()).argmax(1)]
    at_goal = (place == 4).any(1)
    return place / 4, at_goal.float(), at_goal


def bandit(state, output):
    table, row = torch.linspace(0, 1, 40).view(10, 4), torch.randint(10, (len(state),))
    chance = (table[row] * F.one_hot(output.argmax(1), 4)).sum(1)
    return table[row, :2], torch.bernoulli(chance), torch.ones_like(row, dtype=torch.bool)


class Rollout:
    def __init__(self, env, runtime):
        torch.manual_seed(0)
        self.env, self.runtime = env, Runtime(runtime)
        self.policy = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
        self.state, self.row = torch.rand(ENVS, 2), torch.zeros(1, dtype=torch.int64)
        self.ages, self.returns = torch.zeros(ENVS, dtype=torch.int32), torch.zeros(ENVS, dtype=torch.float64)
        self.states, self.ends = torch.zeros(STEPS, ENVS, 2), torch.zeros(STEPS, ENVS, dtype=torch.bool)
        self.run = self.runtime.repeated(self.step, name="it", watch=[self.policy])

    @torch.no_grad()
    def step(self):
        state, reward, ended = self.env(self.state, self.policy(self.state))
        ended = ended | (self.ages.add_(1) >= 5)
        self.states[self.row] = state
        self.ends.index_copy_(0, self.row, ended[None])
        self.state.copy_(torch.where(ended[:, None], torch.empty_like(state).uniform_(-0.1, 0.1), state))
        self.ages[ended] = 0
        self.returns.add_(reward)
        self.row.add_(1)

    def results(self, *counts):
        for count in counts:
            self.run(count)
        return self.states, self.ends, self.returns, self.ages, torch.get_rng_state()


@pytest.mark.slow
@pytest.mark.parametrize("env", [pendulum, cart_pole, double_precision_rk4, grid_world, bandit])
def test_a_rollout_runs_wholly_in_c_and_is_eagers(env):
    expected, rollout = Rollout(env, "eager").results(STEPS), Rollout(env, "native")
    torch.testing.assert_close(rollout.results(STEPS), expected, rtol=1e-4, atol=1e-5)
    assert rollout.runtime.left_to_torch() == {"it": []}


@pytest.mark.slow
def test_results_do_not_depend_on_the_calls_or_on_when_it_was_recorded():
    expected, rollout = Rollout(pendulum, "native").results(STEPS), Rollout(pendulum, "native")
    rollout.results(1, 0, 4)
    rollout.run = Runtime("native").repeated(rollout.step, name="it")
    torch.testing.assert_close(rollout.results(3, 4), expected, rtol=0, atol=0)


def test_no_python_runs_between_passes():
    total, calls = torch.zeros(3), []
    run = Runtime("native").repeated(lambda: total.add_(torch.rand(3)), name="it")
    run(600)  # the next check is on pass 4,682
    sys.setprofile(lambda *event: calls.append(event))
    try:
        run(4000)
    finally:
        sys.setprofile(None)
    assert len(calls) < 100
    assert (total / 4600 - 0.5).abs().max() < 0.03


def test_draws_in_c_and_in_torch_take_turns_on_their_generators():
    def play(name):
        torch.manual_seed(0)
        own, total, runtime = torch.Generator().manual_seed(1), torch.zeros(3), Runtime(name)

        def step():
            total.add_(torch.rand(3) + torch.poisson(torch.ones(3)) * torch.rand(3, generator=own)).add_(torch.rand(3))

        runtime.repeated(step, name="it", watch=[own])(20)
        return total, own.get_state(), torch.get_rng_state()

    torch.testing.assert_close(play("native"), play("eager"), rtol=0, atol=0)


def test_a_draw_that_torch_makes_otherwise_is_left_to_it(monkeypatch):
    monkeypatch.setattr(draws._native, "SEED_AT", 0)
    monkeypatch.setattr(draws, "_agrees", draws._agrees.__wrapped__)
    total, runtime = torch.zeros(3), Runtime("native")
    runtime.repeated(lambda: total.add_(torch.rand(3)), name="it")(3)
    assert runtime.left_to_torch() == {"it": ["rand"]}


def test_the_guards_hold(monkeypatch):
    total, settings, runtime = torch.zeros(()), {"gain": 1}, Runtime("native")
    monkeypatch.setenv("FACTOR", "1")
    run = runtime.repeated(lambda: total.add_(settings["gain"] * int(os.getenv("FACTOR"))), name="it")
    run(20)
    settings["gain"] = 2
    run(20)
    assert total == 60
    assert runtime.replays(run)
    monkeypatch.setenv("FACTOR", "3")
    with pytest.raises(InputError, match="a check on call"):
        run(1000)


def test_a_step_that_cannot_be_replayed_still_makes_every_pass():
    total, runtime = torch.ones(()), Runtime("auto")
    run = runtime.repeated(lambda: total.add_(total.item()), name="it")
    run(5)
    assert total == 32
    assert not runtime.replays(run)


def test_an_error_leaves_the_earlier_passes_done():
    rows, row = torch.zeros(30), torch.zeros(1, dtype=torch.int64)

    def step():
        rows.index_copy_(0, row, torch.ones(1))
        row.add_(1)

    with pytest.raises(IndexError, match="index 30 is out of bounds"):
        Runtime("native").repeated(step, name="it")(50)
    assert rows.sum() == row == 30


def test_a_signal_is_handled_during_a_long_call():
    count = torch.zeros((), dtype=torch.int64)
    runtime = Runtime("native")
    runtime.repeated(lambda: count.add_(1), name="it")(1)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt):
            runtime._steps[0].program.repeat(10**9)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert 1 < count < 10**9
