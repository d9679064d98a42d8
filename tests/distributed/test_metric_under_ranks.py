from pathlib import Path

import pytest

from tests.distributed.test_ranks import QUIET, assert_all_end_with, bare_ranks
from tests.support import read_summary, series, tiny


@pytest.mark.slow
def test_ranks_score_by_the_mean_of_all_and_stop_together(namespace):
    held_out = ["recorder.env.max_episode_steps=3", "recorder.interval=128", "recorder.metric=value/mean"]
    stops = ["trainer.patience=1", "trainer.min_improvement=1e9", "runtime=eager", "hydra.run.dir=run"]
    assert_all_end_with(0, bare_ranks(namespace, *QUIET, *tiny("ppo", 1024), *held_out, *stops))
    summary, values = read_summary("run"), series("run", "value/mean")
    assert (summary["stopped_by"], summary["score"], summary["best_score"]) == ("patience", values[-1], max(values))
    assert series("run", "eval/length_mean") == [3, 3]
    assert Path(f"run/checkpoints/best-{summary['best_frames']}").exists()
