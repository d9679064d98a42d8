import gc
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from rltrain import make_env
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.envs.rendering import choose_gl
from rltrain.hooks.evaluation import episode_seed, evaluate, film
from rltrain.models import Policy
from rltrain.transforms import SelectKeys
from tests.envs.as_written import WRITTEN, Lottery, Optionless
from tests.envs.samples import HERE, play
from tests.support import collected_by, command, final_weights, shipped_loss, tiny, train
from tests.video.stage import videos, watch

slow = pytest.mark.slow


def untrained(env, **settings):
    envs = make_env(f"{WRITTEN}:{env}", **settings)
    return Policy(envs.transforms, shipped_loss("ppo", envs.specs).actor), envs


def returns(env, episodes, max_steps=100, **settings):
    return evaluate(*untrained(env, **settings), episodes, max_steps, seed=0, eager=True)["returns"]


def filmed(env, **settings):
    film(*untrained(env, **settings), Path("film.gif"), max_steps=9, seed=0, eager=True)
    return watch("film.gif")[0]


@pytest.mark.parametrize("settings", [{}, {"frame_skip": 2}, {"from_pixels": True}])
def test_evaluation_plays_each_scenario_in_turn(settings):
    assert returns("Days", 6, **settings) == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Days", {"tasks": {"short": None, "long": {"kwargs": {"length": 5}}}}),
        ("days", {"kwargs": {"kind": "sync"}}),
        ("OwnDays", {"kwargs": {"mode": "Disabled"}}),
        ("OwnDays", {"kwargs": {"mode": "SameStep"}}),
        pytest.param("days", {"kwargs": {"kind": "async"}}, marks=slow),
        pytest.param("days", {"kwargs": {"kind": "async", "mode": "SameStep"}}, marks=slow),
        pytest.param("days", {"kwargs": {"kind": "async", "shared_memory": False}}, marks=slow),
    ],
)
def test_an_env_that_waits_for_a_slower_one_skips_no_scenario(env, settings):
    assert returns(env, 8, **settings) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("max_steps", [100, 4])
@pytest.mark.parametrize(
    ("env", "settings"), [("Lottery", {"tasks": dict.fromkeys("ab"), "action_mask": True}), ("lotteries", {})]
)
def test_each_episode_is_that_of_its_own_seed_also_when_some_are_cut(env, settings, max_steps):
    expected, alone = [], Lottery()
    for number in range(12):
        alone.reset(seed=episode_seed(0, number))
        expected.append(alone.pay * sum(range(1 + min(alone.length, max_steps))))
    assert returns(env, 12, max_steps, **settings) == pytest.approx(expected)


@pytest.mark.parametrize("from_pixels", [False, True])
def test_the_video_shows_the_first_scenario(from_pixels):
    assert {frame[-1, -1, 0] for frame in filmed("Days", from_pixels=from_pixels)} == {0}


@slow
def test_an_async_vector_env_without_shared_memory_gives_real_transitions():
    frames = play(make_env(f"{WRITTEN}:days", kwargs={"kind": "async", "shared_memory": False}).open(), 15)
    assert frames["next_obs"][:, 1, 0].tolist() == [1, 2, 3, 4, 5] * 3
    assert frames["episode_length"][:, 0].tolist() == [1] * 15
    assert frames["reward"][:6, 0].tolist() == [0, 1, 2, 3, 0, 1]


def test_a_vector_normaliser_lets_its_envs_end_at_different_times():
    assert play(make_env(f"{WRITTEN}:normalised").open(), 5)["episode_length"][-1].tolist() == [1, 5]


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [(f"{WRITTEN}:Optionless", []), ("Optionless-v0", []), (f"{HERE}:Counter", [f"{WRITTEN}:OptionlessWrapper"])],
)
def test_a_reset_need_not_take_options(env, wrappers, monkeypatch):
    monkeypatch.setitem(gym.registry, "Optionless-v0", gym.envs.registration.EnvSpec("Optionless-v0", Optionless))
    envs = make_env(env, max_episode_steps=2, wrappers=[*wrappers, "RecordEpisodeStatistics"])
    assert play(envs.open(), 4)["episode_length"][:, 0].tolist() == [0, 2, 0, 2]


def test_a_vector_env_that_cannot_be_told_which_env_to_reset_is_refused_at_the_start():
    with pytest.raises(InputError, match="takes no options"):
        make_env(f"{WRITTEN}:OptionlessVector", kwargs={"mode": "Disabled"})


def test_legacy_gym_steps_on_numpy_2():
    old, new = (play(make_env("Acrobot-v1", backend=name).open(), 5) for name in ("gym", "gymnasium"))
    np.testing.assert_allclose(old["next_obs"], new["next_obs"], atol=1e-6)


def test_the_refusal_of_text_gives_the_keys_that_work():
    with pytest.raises(InputError, match=r"observation\.orders.*transforms=select_keys .*keys=\[eyes\.left,speed\]"):
        make_env(f"{HERE}:Camera")
    make_env(f"{HERE}:Camera", transforms=[SelectKeys(["eyes.left", "speed"])])


LICENSED = [*tiny("ppo", 128), f"env.id={WRITTEN}:Licensed", "recorder.episodes=2", "runtime=eager"]


@pytest.mark.parametrize(
    "settings",
    [
        ["recorder.interval=128"],
        ["+env.kwargs.late=true"],
        pytest.param(collected_by("parallel"), marks=slow),
        pytest.param(collected_by("async"), marks=slow),
    ],
)
def test_an_env_of_which_only_one_can_be_open_is_evaluated_at_the_end_alone(settings):
    with pytest.raises(InputError, match=r"BlockingIOError.*recorder\.interval=0"):
        train(*LICENSED, *settings, "recorder.interval=64", "hydra.run.dir=run")
    assert not Path("run").exists()
    assert train(*LICENSED, *settings).summary["eval_return_mean"] == 15


@slow
def test_such_an_env_is_filmed_and_its_episode_is_resumed():
    settings = [*LICENSED, "loss.lr_schedule=constant", "recorder.video=true"]
    run = train(*settings, "trainer.total_frames=64").folder
    assert videos(run) == ["eval-000000064.mp4"]
    assert (
        run_command(["resume", str(run), "trainer.total_frames=128", "recorder.episodes=0", "recorder.video=false"])
        == 0
    )
    whole = train(*settings, "recorder.episodes=0", "recorder.video=false").folder
    np.testing.assert_equal(final_weights(run), final_weights(whole))


@pytest.fixture
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setenv("SDL_VIDEODRIVER", "")  # so that it is put back
    del os.environ["SDL_VIDEODRIVER"]


@pytest.mark.usefixtures("no_display")
def test_filming_with_no_display_gives_real_frames_and_changes_no_observation(caplog):
    assert all(frame.any() for frame in filmed("Road"))
    assert play(make_env(f"{WRITTEN}:Road").open(), 1)["next_obs"].item() == 1
    assert play(make_env(f"{WRITTEN}:Road", from_pixels=True).open(), 1)["next_obs"].any()
    assert not caplog.text


@pytest.mark.usefixtures("no_display")
@pytest.mark.parametrize(("appears_at", "warnings"), [(4, 0), (5, 1)])
def test_frames_of_one_colour_throughout_get_a_warning(appears_at, warnings, caplog):
    filmed("Road", kwargs={"appears_at": appears_at}, from_pixels=True)
    assert caplog.text.count("the policy is blind") == caplog.text.count("the video shows nothing") == warnings


@pytest.mark.parametrize("from_pixels", [False, True])
@pytest.mark.parametrize(("fault", "cause"), [("mode", "AssertionError"), ("window", "no window"), ("", "NoneType")])
def test_an_env_that_gives_no_frame_is_refused_in_one_line(fault, cause, from_pixels):
    with pytest.raises(InputError, match=cause) as refusal:
        filmed("Chart", kwargs={"fault": fault}, from_pixels=from_pixels)
    assert "\n" not in str(refusal.value)
    assert not list(Path().iterdir())


@slow
def test_whatever_a_simulator_prints_stays_out_of_the_result():
    run = str(train(*tiny("ppo", 64), f"env.id={WRITTEN}:Talkative").folder)
    Path("talk").touch()
    evaluated, exported = command("eval", run, "--json"), command("export", run, "--format", "pt2")
    assert json.loads(evaluated.stdout)["return_mean"] == 3
    assert exported.stdout.startswith("Wrote")
    for words in "from Python\n", "from a child", "from C at exit", "from Python at exit":
        assert words in evaluated.stderr
        assert words not in exported.stdout


@slow
def test_an_atari_game_goes_on_with_the_same_sticky_actions():
    envs = make_env("ALE/Breakout-v5", kwargs={"obs_type": "ram"}, max_episode_steps=40)
    actions = np.random.default_rng(0).integers(4, size=150)

    def seen(batch, actions):
        for action in actions:
            batch.frames["action"][:] = float(action)
            batch.step()
            yield batch.frames["obs"].tolist()

    first, resumed = envs.open(), envs.open()
    first.reset([1])
    list(seen(first, actions[:70]))
    resumed.reset([1])
    assert resumed.load_state_dict(first.state_dict(), [2]) == {}
    assert list(seen(resumed, actions[70:])) == list(seen(first, actions[70:]))


@slow
def test_a_mujoco_env_that_renders_its_own_observations_is_not_blinded_by_another():
    choose_gl()
    kwargs = {"render_mode": "rgb_array", "width": 32, "height": 32}
    envs = make_env("InvertedPendulum-v5", kwargs=kwargs, wrappers=["AddRenderObservation"])
    batch = envs.open()
    batch.reset([0])
    alone = batch.frames["obs"].numpy().copy()
    play(envs.open_for_evaluation(), 1)
    gc.collect()
    assert alone.any()
    np.testing.assert_array_equal(play(batch, 1)["obs"][0], alone)
