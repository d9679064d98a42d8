"""An offline run starts an online one, by the plain commands."""

import re
import shlex

import numpy as np
import pytest
import yaml

import rltrain
from rltrain.core.errors import InputError
from tests.losses import tasks
from tests.losses.test_offline_runs import on_play_of
from tests.support import train

pytestmark = pytest.mark.slow


def offline(loss, task, *more):
    return train(*on_play_of(task, loss, 10), "loss.lr=0.03", "runtime=eager", *more).folder


def online(loss, task, source, *more):
    """It collects frames, but its weights stay."""
    still = ["loss.lr=0", "collector.frames_per_batch=16", "trainer.total_frames=16", "runtime=eager"]
    return train(f"loss={loss}", f"env.id={tasks.__name__}:{task}", f"trainer.init_from={source}", *still, *more).folder


def assert_same_policy(task, *runs):
    env = getattr(tasks, task)()
    env.observation_space.seed(0)
    seen = [env.observation_space.sample() for _ in range(10)]
    first, second = ([policy(obs) for obs in seen] for policy in map(rltrain.load_policy, runs))
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize(
    ("source", "task", "losses", "more"),
    [
        ("bc", "Aim", ["ppo", "sac", "td3"], []),
        ("bc", "Pick", ["ppo"], []),
        ("bc", "Aim", ["ppo", "sac"], ["memory=gru", "memory.size=8"]),
        ("bc", "AimByImage", ["ppo"], []),
        ("iql", "Aim", ["iql", "ppo", "sac"], []),
        ("td3_bc", "Aim", ["td3"], []),
        ("rebrac", "Aim", ["td3"], []),
        ("cql", "Pick", ["dqn"], ["loss.dueling=false"]),
    ],
)
def test_the_new_run_acts_as_the_offline_one_even_after_it_has_seen_frames(source, task, losses, more, capsys):
    run = offline(source, task, *more)
    for loss in losses:
        assert_same_policy(task, run, online(loss, task, run))
    warnings = capsys.readouterr().err
    assert ("critic starts anew" in warnings) == (source in ("bc", "iql"))
    assert ("lr_scales.actor" in warnings) == (source == "bc" and "sac" in losses)


def test_ppo_keeps_normalising_rewards_and_a_narrow_policy_is_widened():
    run = offline("bc", "Aim", "dataset.keep=0.95", "trainer.total_updates=200")
    stds = {}
    for loss in ("iql", "sac", "ppo"):
        folder = online(loss, "Aim", run)
        policy = rltrain.load_policy(folder)
        stds[loss] = np.std(policy.batch(np.ones((2000, 1), np.float32), deterministic=False))

    assert stds["iql"] < 0.1 < 0.2 < min(stds["sac"], stds["ppo"])
    assert yaml.safe_load((folder / "config.yaml").read_text())["transforms"]["vecnorm"]["rewards"] is True


@pytest.mark.parametrize(
    ("task", "loss", "there", "here"),
    [
        ("Aim", "ppo", [], ["model.hidden_sizes=[8]", "model.activation=elu", "loss.tanh_mean=false"]),
        ("Aim", "sac", ["memory=gru", "memory.size=8"], ["transforms=none", "memory=lstm"]),
        ("AimByImage", "sac", [], []),
    ],
)
def test_what_is_typed_wins_and_the_refusal_gives_overrides_that_work(task, loss, there, here):
    run = offline("bc", task, *there)
    with pytest.raises(InputError, match="does not fit") as refusal:
        online(loss, task, run, *here)

    assert_same_policy(
        task, run, online(loss, task, run, *here, *shlex.split(str(refusal.value).partition("add: ")[2]))
    )


def test_bounds_that_came_from_the_data_get_a_warning_whose_fix_works(capsys):
    online("ppo", "Aim", offline("bc", "Aim", "env.id=null"))
    (fix,) = re.findall(r"env\.action_limit=\d", capsys.readouterr().err)
    run = offline("bc", "Aim", "env.id=null", fix)

    assert_same_policy("Aim", run, online("ppo", "Aim", run))
    assert "scaled to" not in capsys.readouterr().err
