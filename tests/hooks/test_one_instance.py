"""Evaluation of a simulator that a process can make only once."""

import pytest
import torch

import rltrain
from rltrain.core.errors import InputError
from tests.envs.simulators import SIMS
from tests.envs.test_simulators import as_in_a_new_process  # noqa: F401
from tests.support import series, tiny, train

LAB = [f"env.id={SIMS}:LabLike", "env.num_envs=2", "env.action_limit=1", "runtime=eager", "recorder.episodes=4"]


class Frames(rltrain.Hook):
    def on_end(self, trainer):
        torch.save(trainer.learning.buffer.storage[: trainer.frames].to_dict(), "frames.pt")


@pytest.mark.slow
def test_the_one_instance_is_evaluated_between_whole_episodes_and_nothing_crosses_the_break(capsys):
    every_step = ["collector.frames_per_batch=2", "recorder.interval=2"]
    hook = f"+trainer.hooks.frames._target_={__name__}:Frames"
    run = train(*tiny("sac", 24), *LAB, *every_step, "trainer.log_interval=1000", hook).folder
    # The longer episodes take five steps, so each break comes two steps into the other env's second episode.
    assert (series(run, "frames"), series(run, "eval/return_mean")) == ([10, 20, 24], [10.5] * 3)
    frames = torch.load("frames.pt")
    assert frames["reward"].reshape(-1, 2).T.tolist() == [[1, 2, 3, 1, 2] * 2 + [1, 2], [1, 2, 3, 4, 5] * 2 + [1, 2]]
    assert frames["truncated"].reshape(-1, 2)[:10, 0].nonzero().flatten().tolist() == [4, 9]
    assert series(run, "train/return") == [10.5] * 2
    assert capsys.readouterr().out.count("evaluations use the training instance") == 1
    assert rltrain.evaluate(run)["returns"] == [6, 15, 6, 15]


@pytest.mark.parametrize("setting", ["recorder.video=true", "recorder.env.kwargs.compute_final_obs=true"])
def test_what_needs_a_second_instance_is_refused(setting):
    with pytest.raises(InputError, match=r"only one .*LabLike.* rltrain eval RUN"):
        train(*tiny("ppo"), *LAB, setting)


@pytest.mark.slow
def test_the_metric_may_be_in_the_info_of_the_one_instance():
    env = [f"env.id={SIMS}:OnceInTorch", "+env.kwargs.one_instance=true", "recorder.metric=eval/info/count_max"]
    run = train(*tiny("ppo", 128), *LAB, *env, "recorder.interval=64")
    assert series(run.folder, "eval/info/count_max") == [4, 4]
