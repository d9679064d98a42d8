from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch

import rltrain
from rltrain import make_env
from rltrain.core.errors import InputError, RunError
from rltrain.envs import resident
from rltrain.envs.vector import VectorSimulator, warn_of_no_finals
from rltrain.transforms import FrameStack, SelectKeys
from tests import pages
from tests.devices import simulated
from tests.envs.samples import Camera, OwnCounters, play
from tests.envs.simulators import SIMS, InTorch, LabLike, Once, OnceInTorch, SkillLike
from tests.support import final_weights, read_summary, series, tiny, train

COUNTS = np.array([[0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 4, 0, 1]]).T
LAB = [f"env.id={SIMS}:LabLike", "env.num_envs=2", "env.action_limit=1", "runtime=eager"]


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    yield
    for each in list(resident._residents):
        each.close()
    Once.made.clear()


def opened(env, log_info=None, transforms=(), action_mask=False, **kwargs):
    settings = {"log_info": log_info, "transforms": transforms, "action_mask": action_mask, "action_limit": 1}
    return make_env(f"{SIMS}:{env}", num_envs=2, kwargs=kwargs, **settings).open()


def counts(obs):
    return (obs["policy"] if isinstance(obs, dict) else obs).reshape(7, 2, -1)[..., -1]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("InTorch", {}),
        ("InTorch", {"final": "final_observation"}),
        ("InTorch", {"mode": "Disabled"}),
        ("InTorch", {"mode": "NextStep"}),
        ("LabLike", {"compute_final_obs": True}),
        ("SkillLike", {}),
        ("SkillVector", {}),
        ("SkillVector", {"auto_reset": False}),
    ],
)
def test_every_frame_is_a_real_transition_under_each_convention(env, kwargs, stacked):
    frames = play(opened(env, transforms=[FrameStack(2)] * stacked, **kwargs), 7)
    np.testing.assert_array_equal(counts(frames["obs"]), COUNTS)
    np.testing.assert_array_equal(counts(frames["next_obs"]), COUNTS + 1)
    np.testing.assert_array_equal(frames["reward"], COUNTS + 1)
    assert np.argwhere(frames["terminated"]).tolist() == [[2, 0], [5, 0]]
    assert np.argwhere(frames["truncated"]).tolist() == [[4, 1]]
    assert frames["episode_return"][frames["episode_length"] > 0].tolist() == [6, 15, 6]


@pytest.mark.parametrize(
    ("env", "kwargs", "warnings"),
    [("LabLike", {}, 1), ("InTorch", {"final": None}, 1), ("InTorch", {"final": None, "final_obs": False}, 0)],
)
def test_the_last_observation_stands_in_for_a_missing_final_one(env, kwargs, warnings, caplog):
    warn_of_no_finals.cache_clear()
    play(opened(env, **kwargs), 3)
    frames = play(opened(env, **kwargs), 7)
    np.testing.assert_array_equal(counts(frames["obs"]), COUNTS)
    np.testing.assert_array_equal(counts(frames["next_obs"]).T, [[1, 2, 2, 1, 2, 2, 1], [1, 2, 3, 4, 4, 1, 2]])
    assert caplog.text.count("gives no info['final_obs']") == warnings


def test_a_numpy_env_may_say_that_it_gives_no_final_observations():
    env = OwnCounters("SameStep", gives_final=False)
    env.metadata["final_obs"] = False
    assert play(make_env(env).open(), 5)["next_obs"][:, 1, 0].tolist() == [1, 2, 3, 4, 4]


@pytest.mark.slow
def test_a_truncation_without_a_final_observation_does_not_bootstrap_from_the_next_episode():
    """Bootstrapping from the next start would make the values 3.1 and 3.8."""
    env = [f"env.id={SIMS}:Countdown", "env.num_envs=8", "transforms=none"]
    run = train(*tiny("ppo", 2048), *env, "loss.gamma=0.9", "loss.gae_lambda=0", "loss.lr=0.01", "trainer.epochs=4")
    policy = rltrain.load_policy(run.folder)
    assert [policy.value(np.float32([obs])) for obs in (0, 1)] == pytest.approx([0, 1], abs=0.15)


def test_isaac_lab_takes_a_discrete_action_as_a_column():
    env, taken = LabLike(), []
    env.single_action_space, advance = gym.spaces.Discrete(3), env.advance
    env.advance = lambda actions: taken.append(actions) or advance(actions.float())
    play(make_env(env).open(), 1, action=2)
    assert taken[0].tolist() == [[2], [2]]


def test_a_numpy_env_that_names_a_device_keeps_its_frames_on_the_host():
    env = OwnCounters("SameStep")
    env.device = "meta"
    assert play(make_env(env).open(), 2)["reward"].tolist() == [[1, 1], [2, 2]]


def test_the_time_limit_of_a_task_with_a_finite_horizon_terminates():
    assert np.argwhere(play(opened("LabLike", is_finite_horizon=True), 5)["terminated"]).tolist() == [[2, 0], [4, 1]]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("env", "kwargs", "wanted", "expected"),
    [
        ("InTorch", {}, {"count": "sum"}, [[6], [15], [6]]),
        ("InTorch", {"mode": "Disabled"}, {"count": "sum"}, [[6], [15], [6]]),
        ("LabLike", {}, {"log.Episode_Reward/alive": "last", "log.Metrics/resets": "last"}, [[3, 1], [5, 1], [3, 1]]),
        ("SkillLike", {}, {"elapsed_steps": "sum", "success": "rate"}, [[6, 1], [15, 0], [6, 1]]),
        ("SkillVector", {}, {"elapsed_steps": "sum", "success": "rate"}, [[6, 1], [15, 0], [6, 1]]),
    ],
)
def test_the_info_of_each_step_is_logged_and_not_that_of_a_reset(env, kwargs, wanted, expected, stacked):
    frames = play(opened(env, wanted, [FrameStack(2)] * stacked, **kwargs), 7)
    assert frames["episode_info"][frames["episode_length"] > 0].tolist() == expected


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_a_mask_in_the_info_belongs_to_its_own_observation(mode):
    frames = play(opened("Masked", action_mask=True, mode=mode), 7)
    np.testing.assert_array_equal(frames["obs"]["action_mask"], np.eye(2)[COUNTS % 2])
    np.testing.assert_array_equal(frames["next_obs"]["action_mask"], np.eye(2)[(COUNTS + 1) % 2])


class Summarising(OwnCounters):
    def step(self, actions):
        *result, info = super().step(actions)
        return *result, info | {"episode": {"r": result[1] * self.over}, "_episode": self.over.copy()}


def test_the_mask_of_a_dict_in_the_info_covers_its_values():
    frames = play(make_env(lambda: Summarising("Disabled"), log_info={"episode.r": "mean"}).open(), 5)
    assert frames["episode_info"][frames["episode_length"] > 0].tolist() == [[3], [5]]


def test_text_in_an_observation_can_be_dropped():
    def cameras():
        return gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Camera(), 2)] * 2)

    envs = make_env(cameras, transforms=[SelectKeys(["speed"])])
    single = make_env(Camera, num_envs=2, max_episode_steps=2, transforms=[SelectKeys(["speed"])])
    np.testing.assert_equal(play(envs.open(), 5), play(single.open(), 5))


@pytest.mark.slow
def test_the_manuals_env_trains_natively():
    pages.write_files("docs/simulators.md")
    (command,) = pages.commands("docs/simulators.md")
    pages.run(command)
    assert [(read_summary(run)["status"], read_summary(run)["runtime"]) for run in pages.runs()] == [
        ("finished", "native")
    ]


@pytest.mark.parametrize("final", ["final_obs", None])
def test_a_step_on_a_device_neither_reads_from_it_nor_sends_to_it(final):
    with simulated.Accelerator():
        simulator = VectorSimulator(InTorch(device="meta", final=final), whole_info=True, device=simulated.DEVICE)
        simulator.reset([0, 1])
        action = torch.zeros(2, 1, device="meta")
        for _ in range(3):  # up to the first end, which is checked
            simulator.step(action)
        before = simulated.traffic.copy()
        result = [simulator.step(action) for _ in range(2)][-1]
        assert simulated.traffic == before
        assert result.next_obs.tolist() == [[2], [5 if final else 4]]
        assert (result.obs.tolist(), result.info["count"].tolist()) == ([[2], [0]], [2, 5])


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ppo", "sac"])
def test_training_on_a_device_crosses_to_the_host_no_more_for_longer_rollouts(loss):
    def traffic(steps):
        env = [f"env.id={SIMS}:InTorch", "env.num_envs=2", "+env.kwargs.device=meta", "env.log_info.count=last"]
        size = [
            f"collector.frames_per_batch={2 * steps}",
            f"trainer.total_frames={4 * steps}",
            f"trainer.batch_size={2 * steps}",
        ]
        rarely = ["collector.init_random_frames=0", f"trainer.updates_per_frame={0.5 / steps}"]
        updates = ["trainer.epochs=1"] if loss == "ppo" else rarely
        simulated.traffic.clear()
        with simulated.gpus(1):
            run = train(*tiny(loss), *env, *size, *updates, "device=cuda", "runtime=eager")
        assert series(run.folder, "train/info/count_last")[-1] == pytest.approx(3.75, abs=0.15)
        return simulated.traffic["read"]

    assert traffic(32) - traffic(16) < 16  # of the 32 more steps


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [LabLike, lambda: LabLike(), "instance", OnceInTorch, lambda: OnceInTorch(one_instance=True)]
)
def test_one_instance_is_probed_trained_on_evaluated_and_resumed(env):
    env = LabLike() if env == "instance" else env
    settings = [*tiny("ppo", 128), *LAB[1:], "logger=none", "recorder.episodes=2", "recorder.interval=64"]
    run = rltrain.train([*settings, "transforms=fixed_norm", "transforms.fixed_norm.frames=10"], env=env)
    assert series(run.folder, "eval/return_mean") == [10.5, 10.5]
    assert rltrain.resume(run.folder, {"trainer.total_frames": 192}, env=env).summary["eval_return_mean"] == 10.5
    assert rltrain.evaluate(run.folder, env=env, episodes=2)["return_mean"] == 10.5
    assert not Once.made[0].is_closed


def test_an_env_that_says_it_is_the_only_one_is_never_made_twice():
    made = []
    envs = make_env(lambda: made.append(InTorch(one_instance=True)) or made[-1])
    play(envs.open(), 1), play(envs.open_for_evaluation(), 1)
    assert len(made) == 1


def test_episodes_that_another_user_of_the_instance_has_reset_are_not_continued():
    with closing(opened("LabLike")) as training:
        training.reset([0, 1])
        play(opened("LabLike"), 1)
        with pytest.raises(RunError, match="used for something else"):
            training.step()


def test_other_settings_replace_the_instance_only_once_it_is_free(monkeypatch):
    monkeypatch.setattr(LabLike, "close", lambda self: Once.made.clear())
    with closing(opened("LabLike")), pytest.raises(InputError, match="while LabLike is open"):
        opened("LabLike", compute_final_obs=True)
    assert play(opened("LabLike", compute_final_obs=True), 3)["next_obs"]["policy"][2, 0] == 3


def test_one_instance_cannot_stand_for_the_copies_that_next_step_mode_needs():
    with pytest.raises(InputError, match="SAME_STEP or DISABLED"):
        opened("InTorch", mode="NextStep", one_instance=True)


@pytest.mark.parametrize("env", ["LabLike", "SkillVector"])
def test_a_hook_reaches_the_simulator_behind_its_adapter(env):
    envs = make_env(f"{SIMS}:{env}", num_envs=2, action_limit=1)
    envs.connect((batch := envs.open()).reach)
    envs.set("pay", 2.0)
    assert play(batch, 2)["reward"].tolist() == [[2, 2], [4, 4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "keys", "actor_reads", "critic_reads"),
    [
        ("ppo", [], ["policy"], ["critic"]),
        ("sac", [], ["policy"], ["critic"]),
        ("ppo", ["loss.actor_keys=[critic]", "loss.critic_keys=[policy,critic]"], ["critic"], ["policy", "critic"]),
    ],
)
def test_the_groups_are_what_actor_and_critic_read_unless_others_are_named(loss, keys, actor_reads, critic_reads):
    policy = rltrain.load_policy(train(*tiny(loss, 128), *LAB, *keys).folder)
    obs = {"policy": np.float32([1]), "critic": np.float32([-1, 1])}
    value = policy.value if loss == "ppo" else lambda obs: policy.q_value(obs, [0.0])
    for read, expected in ((policy, actor_reads), (value, critic_reads)):
        assert [key for key in obs if read(obs | {key: obs[key] + 1}) != read(obs)] == expected


def test_the_first_envs_image_comes_to_the_host():
    env = InTorch()
    env.render = lambda: torch.arange(1, 3, dtype=torch.uint8).reshape(2, 1, 1, 1).expand(2, 4, 4, 3)
    image = VectorSimulator(env).render()
    assert type(image) is np.ndarray
    np.testing.assert_array_equal(image, np.ones((4, 4, 3), np.uint8), strict=True)


@pytest.mark.slow
def test_a_restorable_simulator_resumes_exactly_with_a_wrapper_around_each_env():
    env = ["env.id=Pendulum-v1", "env.backend=tensor", "env.num_envs=2", "env.max_episode_steps=50"]
    whole, resumed = (train(*tiny("ppo", frames), *env, "transforms=frame_stack").folder for frames in (256, 128))
    rltrain.resume(resumed, {"trainer.total_frames": 256})
    np.testing.assert_equal(final_weights(resumed), final_weights(whole))


class NumpyGroups(OwnCounters):
    single_observation_space = gym.spaces.Dict(policy=gym.spaces.Box(0, 9, (1,)), critic=gym.spaces.Box(0, 9, (1,)))

    def reset(self, **options):
        return {"policy": self.count, "critic": self.count}, {}


class TorchGroups(NumpyGroups):
    def reset(self, **options):
        return {"policy": torch.zeros(2, 1), "critic": torch.zeros(2, 1)}, {}


@pytest.mark.parametrize(
    ("kind", "declared", "expected"),
    [
        (NumpyGroups, {}, (None, None)),
        (TorchGroups, {}, (("policy",), ("critic",))),
        (TorchGroups, {"actor_keys": None}, (None, None)),
        (NumpyGroups, {"actor_keys": ["policy"]}, (("policy",), ("critic", "policy"))),
    ],
)
def test_groups_follow_from_the_names_only_in_torch(kind, declared, expected):
    env = kind("SameStep")
    env.metadata |= declared
    specs = make_env(env).specs
    assert (specs.actor_keys, specs.critic_keys and tuple(sorted(specs.critic_keys))) == expected


def test_a_batch_of_one_that_waits_for_its_reset_stays_a_single_env():
    assert make_env(lambda: SkillLike(1)).spaces.observation.shape == (1, 1)
    assert make_env(lambda: LabLike(1), action_limit=1).spaces.observation["policy"].shape == (1,)


class Wide(InTorch):
    def reset(self, **options):
        return torch.zeros(2, 3), {}


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (LabLike, InputError, "set env.action_limit"),
        (lambda: gym.wrappers.TimeLimit(LabLike(), 5), InputError, "TimeLimit counts for one env"),
        (lambda: Wide(), RunError, r"observation has shape \(2, 3\) where \(2, 1\)"),
    ],
)
def test_what_cannot_work_is_refused(env, error, message):
    with pytest.raises(error, match=message):
        play(make_env(env).open(), 1)
