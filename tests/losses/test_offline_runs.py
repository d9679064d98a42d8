"""Whole runs of the offline losses and of RLPD, on random play of small tasks."""

import numpy as np
import pytest
import torch

import rltrain
from rltrain.cli.main import run_command
from rltrain.datasets import Episode
from tests.losses import tasks
from tests.support import OFFLINE_LOSSES, assert_runtimes_agree, tiny, train

pytestmark = pytest.mark.slow


def random_play(task: str, episodes: int = 20, keep: float = -1e9) -> list[Episode]:
    """An action is drawn again until it is legal, and pays at least ``keep``."""
    env, found = getattr(tasks, task)(), []
    env.action_space.seed(0)
    for seed in range(episodes):
        seen, actions, rewards = [env.reset(seed=seed)[0]], [], []
        while len(actions) < 5:
            mask = {"mask": env.mask} if task == "HighestLegal" else {}
            if env.score(action := env.action_space.sample(**mask)) >= keep:
                obs, reward, *_ = env.step(action)
                seen, actions, rewards = [*seen, obs], [*actions, action], [*rewards, reward]
        found.append(Episode(stacked(seen), stacked(actions), rewards, terminated=True))
    return found


def stacked(rows):
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(stacked, zip(*rows, strict=True))) if isinstance(rows[0], tuple) else np.array(rows)


def on_play_of(task, loss, updates):
    data = [f"dataset._target_={__name__}:random_play", f"dataset.task={task}", f"env.id={tasks.__name__}:{task}"]
    small = ["model.hidden_sizes=[32]", "trainer.batch_size=32"]
    return [f"loss={loss}", *data, *small, *[f"trainer.total_updates={updates}"] * bool(updates)]


class WhollyNative(rltrain.Hook):
    def on_end(self, trainer):
        assert trainer.runtime.left_to_torch()["the update"] == []


NATIVE = ["runtime=native", f"trainer.hooks.native._target_={__name__}:WhollyNative"]


@pytest.mark.parametrize(
    ("loss", "task", "more"),
    [
        ("bc", "AimWithEveryPart", ["dataset.keep=0.9", "dataset.episodes=20"]),
        ("td3_bc", "Aim", ["loss.alpha=10"]),
        ("rebrac", "Aim", []),
        ("iql", "Aim", ["loss.beta=10"]),
        ("iql", "PickAPair", []),
        ("cql", "HighestLegal", ["loss.alpha=0.1"]),
    ],
)
def test_it_learns_to_play_well_which_only_bc_is_shown(loss, task, more):
    """Cloning random play would score about half of the 5 that are possible."""
    settings = [*on_play_of(task, loss, 1000), "dataset.episodes=100", "loss.lr=3e-3", "recorder.episodes=10"]
    discount = ["loss.gamma=0.1"] * (loss != "bc")
    assert train(*settings, *discount, *more, *NATIVE).summary["score"] > 4.3


@pytest.mark.parametrize("loss", OFFLINE_LOSSES)
def test_the_native_runtime_learns_what_eager_does(loss):
    task = {"bc": "AimWithEveryPart", "iql": "AimWithEveryPart", "cql": "HighestLegal"}.get(loss, "Aim")
    assert_runtimes_agree(*on_play_of(task, loss, 40), "replay_buffer.n_step=2", unlike=["loss.lr=0"])


@pytest.mark.parametrize("loss", OFFLINE_LOSSES)
def test_it_takes_images_entries_a_memory_and_priorities_natively(loss):
    task = "PickByImage" if loss == "cql" else "AimByThreeClues"
    memory = ["memory=gru", "memory.size=8", "memory.sequence_length=2", "memory.burn_in=1"]
    run = train(*on_play_of(task, loss, 4), *memory, *["replay_buffer=prioritized"] * (loss != "bc"), *NATIVE)
    env = getattr(tasks, task)()

    assert env.action_space.contains(rltrain.load_policy(run.folder)(env.reset(seed=0)[0]))


def test_a_mean_through_tanh_is_exported():
    run, obs = train(*on_play_of("Aim", "bc", 20)).folder, np.float32([[-9], [1], [9]])
    assert run_command(["export", str(run), "--output", "policy.pt2"]) == 0
    exported = torch.export.load("policy.pt2").module()(torch.tensor(obs)).detach()

    np.testing.assert_allclose(exported, rltrain.load_policy(run).batch(obs), atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "share"), [("rlpd", []), *((loss, ["dataset.share=0.5"]) for loss in ("iql", "td3_bc"))]
)
def test_it_learns_from_an_env_beside_the_dataset(loss, share):
    run = train(*on_play_of("Aim", loss, None), *tiny(loss, 96), *share, *NATIVE)
    assert (run.summary["frames"], run.summary["updates"]) == (96, 64 if loss == "rlpd" else 16)
