import pytest
import torch

import rltrain
from rltrain.replay.passes import Passes
from rltrain.runtime import Runtime
from tests.support import assert_same_run, series, tiny, train


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 4, 8, 11])
def test_a_recorded_pass_covers_every_row_and_follows_the_weights(count):
    network, runtime = torch.nn.Linear(2, 3), Runtime("native")
    passes = Passes(runtime, network, rows=4)
    with torch.no_grad():
        for _ in range(3):
            rows = torch.randn(count, 2)
            expected = rows @ network.weight.normal_().T + network.bias
            torch.testing.assert_close(passes(network, {"obs": rows}), expected)
    assert runtime.left_to_torch() == ({"a pass over a rollout": []} if count > 4 else {})


@pytest.mark.slow
def test_ppo_on_a_tensor_env_starts_each_rollout_at_a_ratio_of_one_and_resumes_exactly():
    one_update = ["trainer.epochs=1", "trainer.batch_size=64", "trainer.log_interval=64", "loss.lr=0.01"]
    settings = ["env.id=Pendulum-v1", "env.backend=tensor", "env.num_envs=4", "transforms=vecnorm", "runtime=native"]
    whole, halves = (
        train(*tiny("ppo", frames), *settings, *one_update, "loss.lr_schedule=constant") for frames in (256, 128)
    )
    rltrain.resume(halves.folder, {"trainer.total_frames": 256})
    assert series(whole.folder, "policy/kl") == pytest.approx([0] * 4, abs=1e-7)
    assert_same_run(whole.folder, halves.folder)


@pytest.mark.slow
def test_vecnorms_returns_of_very_many_envs_do_not_keep_the_steps_from_being_recorded():
    sizes = ["env.num_envs=10000", "collector.frames_per_batch=10000", "trainer.batch_size=5000", "trainer.epochs=1"]
    run = train(*tiny("ppo", 30_000), "env.id=Pendulum-v1", "env.backend=tensor", "transforms=vecnorm", *sizes)
    assert run.summary["runtime"] == "native"
