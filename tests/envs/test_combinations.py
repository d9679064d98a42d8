"""Features of envs, transforms, collectors and replay, used together."""

from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces

import rltrain
from rltrain.transforms import FrameStack, LifeLoss
from tests.collectors.worlds import KINDS, WITH_WORKERS, collecting
from tests.envs.samples import HERE, Counter
from tests.support import collected_by, series, tiny, train


def two_workers(kind):
    return [*collected_by(kind), "collector.num_workers=2"]


class Arcade(Counter):
    """Draws its step count, and loses a life at every second step."""

    action_space = spaces.Box(-1, 1, (1,))

    def info(self):
        return {"lives": 9 - int(self.count[0]) // 2}

    def render(self):
        return np.full((10, 12, 3), 40 * self.count[0], np.uint8)


class PaysTheAction(Arcade):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action[0]), *rest


class ArcadeInParts(Arcade):
    def __init__(self):
        super().__init__(length=5, truncates=True)
        self.observation_space = spaces.Dict(count=spaces.Discrete(6), screen=spaces.Box(0, 255, (10, 12, 3), np.uint8))

    def reset(self, **options):
        _, info = super().reset(**options)
        return self.observe(), info

    def step(self, action):
        _, *rest = super().step(action)
        return self.observe(), *rest

    def observe(self):
        return {"count": int(self.count[0]), "screen": self.render()}


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ppo", "ddpg", "sac"])
def test_every_continuous_actor_trains_on_rendered_frames_and_its_saved_policy_repeats_the_score(loss):
    env = [f"env.id={__name__}:PaysTheAction", "+env.kwargs.length=4", "env.from_pixels=true", "env.num_envs=2"]
    small = ["trainer.batch_size=4", "recorder.episodes=1", *["replay_buffer.size=50"] * (loss != "ppo")]
    summary, run = train(*tiny(loss, 80), *env, *small, *two_workers("async"))
    assert summary["updates"] > 0
    policy, game, total = rltrain.load_policy(run), PaysTheAction(), 0.0
    game.reset()
    for _ in range(4):
        total += game.step(policy(game.render()))[1]
    assert total == pytest.approx(summary["eval_return_mean"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_workers_keep_to_the_masks_of_several_tasks(kind):
    tasks = "env.tasks={short:{kwargs:{length:2}},long:{kwargs:{length:4}}}"
    env = [f"env.id={HERE}:MaskByMethod", "env.action_mask=true", tasks, "env.num_envs=4"]  # it asserts legality
    _, run = train(*tiny("ppo", 128), *env, *two_workers(kind), "collector.init_random_frames=8", "recorder.episodes=2")
    for tag in ("train/return", "eval/return_mean"):
        assert (series(run, f"{tag}/short"), series(run, f"{tag}/long")) == ([3], [10])


@pytest.mark.parametrize("kind", KINDS)
def test_three_step_samples_of_stacked_dicts_stop_at_a_lost_life_and_at_a_truncation(kind):
    envs = rltrain.make_env(f"{__name__}:ArcadeInParts", num_envs=2, transforms=[LifeLoss(), FrameStack(2)])
    with collecting(kind, envs, steps=5) as collector:
        rollouts = [collector.collect() for _ in range(3)]
    with closing(rltrain.make_replay_buffer(envs, size=23, n_step=3)) as buffer:
        for rollout in rollouts:
            buffer.add(rollout)
        sample = buffer.sample(200)
    for key in ("obs", "next_obs"):
        assert (sample[key]["screen"] == 40 * sample[key]["count"][:, :, None, None, None]).all()
    columns = [sample["obs"]["count"], sample["reward"], sample["next_obs"]["count"], sample["terminated"][:, None]]
    assert np.unique(np.hstack(columns), axis=0).tolist() == [
        [0, 0, 1, 2, 0, 1, 2, True],
        [0, 1, 2, 0, 0, 1, 2, True],
        [1, 2, 3, 4, 0, 3, 4, True],
        [2, 3, 4, 0, 0, 3, 4, True],
        [3, 4, 5, 0, 0, 4, 5, False],
    ]
