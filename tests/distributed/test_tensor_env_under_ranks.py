import pytest

from tests.distributed.test_ranks import QUIET, assert_all_end_with, assert_ranks_agree, bare_ranks, witness
from tests.support import read_summary, series, tiny


@pytest.mark.slow
def test_ranks_step_tensor_envs_of_their_own_and_keep_the_same_weights(namespace):
    env = ["env.backend=tensor", "env.num_envs=8", "env.max_episode_steps=4", "env.log_info.spin=last"]
    run = [*tiny("ppo", 640), "transforms=vecnorm", witness(at=0), "hydra.run.dir=run"]
    assert_all_end_with(0, bare_ranks(namespace, *QUIET, *env, *run))
    assert_ranks_agree()
    assert read_summary("run")["runtime"] == "native"
    assert series("run", "train/length") == [4] * len(series("run", "train/info/spin_last")) == [4] * 5
