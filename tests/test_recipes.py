import pytest

import rltrain

# The same rule for a fraction of the work: REDQ's own 20 updates a frame of ten critics take a minute.
LIGHTER = {"redq_pendulum": ["loss.num_critics=3", "trainer.updates_per_frame=4", "trainer.total_frames=10_000"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "score"),
    [
        ("ppo_pendulum", -200),
        ("ddpg_pendulum", -200),
        ("sac_pendulum", -200),
        ("redq_pendulum", -200),
        ("td3_pendulum", -200),
        ("tqc_pendulum", -200),
        ("droq_pendulum", -200),
        ("ppo_cartpole", 475),
        ("dqn_cartpole", 475),
    ],
)
def test_the_recipe_learns(recipe, score):
    """The run ends with the first of its evaluations that reaches the score."""
    until = ["recorder.episodes=100", f"trainer.target_return={score}"]
    summary = rltrain.train(
        [f"+experiment={recipe}", *LIGHTER.get(recipe, []), *until, "logger=none", "threads=1"]
    ).summary
    assert summary["eval_return_mean"] >= score
    assert summary["runtime"] == "native"
