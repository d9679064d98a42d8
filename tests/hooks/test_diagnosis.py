"""Each sign of failed learning, provoked by a real run. test_recipes.py checks that good runs show none."""

import numpy as np
import pytest
import torch

import rltrain
from rltrain.core.scoring import Metric
from rltrain.hooks.diagnosis import fell_from_best
from tests.agents.games import Game
from tests.losses.tasks import Pick
from tests.support import tiny, train
from tests.toy_envs import Constant, Toy

TASKS, OFTEN = "tests.losses.tasks", "trainer.log_interval=64"
slow = pytest.mark.slow


def signs(*overrides):
    return train(OFTEN, *overrides).summary.get("signs", [])


class Lottery(Pick):
    def score(self, action):
        return self.np_random.normal() + (action == 0)


class Push(Toy):
    def reward(self, action):
        return action.item()


class Spoil(rltrain.Hook):
    """From frame ``at`` on, the actor's output is ``output`` whatever it sees."""

    def __init__(self, at: int, output: list[float]):
        self.at, self.output = at, output

    @torch.no_grad()
    def on_iteration_end(self, trainer):
        if trainer.frames >= self.at:
            trainer.loss.lr, last = 0.0, trainer.loss.actor.network[-1]
            last.weight.zero_()
            last.bias.copy_(torch.tensor(self.output))


def spoiled(at, output):
    return [f"+trainer.hooks.spoil={{_target_:'{__name__}:Spoil',at:{at},output:{output}}}".replace(" ", "")]


@pytest.mark.parametrize(("loss", "setting"), [("dqn", "epsilon_anneal_frames"), ("sac", "target_entropy")])
def test_returns_that_never_varied(loss, setting, capsys):
    (sign,) = signs(*tiny(loss), "env.id=MountainCar-v0", "env.max_episode_steps=30")
    assert "never varied from -30" in sign
    assert f"loss.{setting}" in sign
    assert f"Warning: {sign}\n" in capsys.readouterr().err


class Duel(Game):
    possible_agents = ("player_0", "player_1")

    def observe(self, agent):
        return np.ones(2, np.float32)

    def step(self, actions):
        lead = float(actions["player_0"] - actions["player_1"])
        return self.outcome({"player_0": lead, "player_1": -lead}, terminated=self.agents)


@slow
def test_the_constant_mean_return_of_opposed_agents_is_no_sign():
    assert signs(*tiny("ppo", 1024), f"env.id={__name__}:Duel", "loss.lr=0.03") == []


def test_a_trainer_without_a_folder_names_them_too():
    envs = rltrain.make_env(Constant)
    loss = rltrain.make_ppo_loss(envs.specs)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=20)
    summary = rltrain.make_trainer(collector, loss, total_frames=60, log_interval=20, epochs=1).train()
    assert "never varied from 5" in summary["signs"][0]


@slow
def test_values_far_beyond_any_return():
    # Without a target network, each update raises the value of the best of many untried actions.
    unstable = [
        "loss.tau=1",
        "loss.lr=0.03",
        "loss.double_q=false",
        "model.layer_norm=false",
        "loss.max_grad_norm=null",
    ]
    found = signs(*tiny("dqn", 1000), "env.id=CartPole-v1", *unstable, "loss.lr_schedule=constant", "loss.gamma=0.999")
    assert any("no return beyond ±1e+03" in sign and "layer_norm" in sign for sign in found)


@slow
def test_returns_outside_rainbows_support():
    narrow = ["transforms=none", "loss.v_min=0", "loss.v_max=2", "loss.lr=0.01"]
    (sign,) = signs(*tiny("rainbow", 512), "env.id=CartPole-v1", *narrow)
    assert "outside loss.v_min and loss.v_max" in sign


@slow
@pytest.mark.parametrize(("loss", "advice"), [("ppo", "try"), ("sac", "try trainer.average_last=0.05 or")])
def test_a_last_policy_far_below_the_best_also_after_a_resume(loss, advice):
    settings = [*tiny(loss, 1024), f"env.id={TASKS}:Pick", "loss.lr=0.01", "loss.gamma=0", *spoiled(1088, [9, 0, 0])]
    first = train(*settings, OFTEN, "recorder.episodes=20", "recorder.interval=256")
    assert "signs" not in first.summary
    (sign,) = rltrain.resume(first, ["trainer.total_frames=1152"]).summary["signs"]
    assert f"far from the 5 of frame 1,024. Use --checkpoint best, or {advice} loss.lr_schedule=linear" in sign


@slow
@pytest.mark.parametrize(
    ("env", "output", "expected"),
    [
        ("Lottery", [20, 0, 0], "entropy collapsed"),
        ("Lottery", [0, 20, 0], None),
        ("Push", [-9], "100% of the actions are stuck at their bounds"),
        ("Push", [9], None),
    ],
)
def test_a_policy_that_no_longer_explores_is_a_sign_only_if_the_return_did_not_improve(env, output, expected):
    found = signs(*tiny("ppo", 1024), f"env.id={__name__}:{env}", *spoiled(64, output))
    assert [expected in sign for sign in found] == [True] if expected else found == []


@slow
def test_a_learning_rate_that_saturates_the_actor():
    (sign,) = signs(*tiny("ddpg", 1600), "env.id=Pendulum-v1", "loss.lr=0.3", "recorder.episodes=3")
    assert "stuck at their bounds. Try transforms=vecnorm" in sign


@pytest.mark.parametrize(
    ("metric", "scores", "spread", "fell"),
    [
        (Metric(), [500, 340], 20, True),
        (Metric(), [500, 400], 20, False),
        (Metric(), [500, 340], 200, False),
        (Metric(), [20.6, 20], 0, False),
        (Metric("eval/info/cost_sum", "min"), [90, 10, 60], 0, True),
        (Metric("eval/info/cost_sum", "min"), [90, 60, 10], 0, False),
        (Metric("eval/info/cost_sum", "min"), [100, 101], 0, False),
        (Metric("eval/validation_loss", "min"), [1, 9], 0, False),
    ],
)
def test_a_fall_is_measured_against_what_was_gained_and_against_chance(metric, scores, spread, fell):
    lines = [{"frames": n, metric.tag: score, "eval/return_std": spread} for n, score in enumerate(scores)]
    best = max(scores, key=metric.merit)
    last = {"frames": len(scores) - 1, "score": scores[-1], "best_score": best, "best_frames": scores.index(best)}
    assert fell_from_best([{"frames": -1, "train/return": 20}, *lines], metric, 10, last) == fell
