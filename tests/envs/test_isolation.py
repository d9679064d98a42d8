import numpy as np
import pytest
import torch

import rltrain
from rltrain.core import isolation
from rltrain.core.seeding import global_random_state, set_global_random_state
from rltrain.transforms import FrameSkip, FrameStack
from tests.envs.meddling import DEEDS, HERE
from tests.runs.test_resume import assert_resumes_exactly
from tests.support import assert_same_run, collected_by, series, tiny, train, undisturbed

SMALL = [*tiny("ppo", 32), "collector.frames_per_batch=16", "trainer.epochs=1", "runtime=eager", "recorder.episodes=1"]
HOOK = f"+trainer.hooks.own._target_={HERE}:MeddlingHook"


@pytest.fixture(autouse=True)
def _fresh_switches(monkeypatch):
    for each in (isolation.ENVS, isolation.HOOKS):
        monkeypatch.setattr(each, "switches", isolation._STANDARD)
    yield
    isolation._write_switches(isolation._STANDARD)


def collector_of(env, seed=0, **options):
    envs = rltrain.make_env(f"{HERE}:{env}", **options)
    actor = rltrain.make_ppo_loss(envs.specs).actor
    return rltrain.make_collector(envs, actor, frames_per_batch=8, seed=seed, runtime=rltrain.runtime.Runtime("eager"))


@pytest.mark.parametrize("deed", list(DEEDS)[1:])
def test_nothing_that_an_env_or_a_hook_does_to_torch_changes_the_run(deed):
    base = [*SMALL, f"env.id={HERE}:Meddler"]
    run = train(*base, f"+env.kwargs.deed={deed}", HOOK, f"+trainer.hooks.own.deed={deed}").folder
    assert_same_run(run, undisturbed(*base))
    assert (torch.ones(1).dtype, torch.ones(1).is_cpu, torch.is_grad_enabled()) == (torch.float32, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("deed", ["seed", "no_grad"])
@pytest.mark.parametrize(("env", "kind"), [("Meddler", "parallel"), ("Meddler", "async"), ("vector", "sync")])
def test_nor_does_it_in_any_collector(env, kind, deed):
    base = [*SMALL, f"env.id={HERE}:{env}", *collected_by(kind), "transforms=fixed_norm"]
    base += ["transforms.fixed_norm.frames=10", "runtime=native"]
    assert_same_run(train(*base, f"+env.kwargs.deed={deed}").folder, undisturbed(*base))


def test_an_env_finds_its_own_seed_and_dtype_again():
    expected = torch.rand(8, dtype=torch.float64, generator=torch.Generator().manual_seed(7))
    assert collector_of("Drawing", kwargs={"seed": 7}).collect()["reward"][:, 0].tolist() == expected.float().tolist()


def test_an_envs_draws_follow_the_collectors_seed():
    first, again, other = (collector_of("Drawing", seed).collect()["reward"] for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique()) == 16


def test_a_state_of_the_first_release_goes_on_with_one_stream_for_all():
    collector, state = collector_of("Drawing"), global_random_state()
    del state["isolated"]
    set_global_random_state(state)
    set_global_random_state(global_random_state())  # a second checkpoint
    torch.manual_seed(7)
    collector.batch.step()
    generator = torch.Generator().manual_seed(7)
    assert collector.batch.frames["reward"] == torch.rand((), dtype=torch.float64, generator=generator).float()
    assert torch.rand(()) == torch.rand((), generator=generator)


def test_a_hook_that_takes_the_state_gets_the_trainers():
    expected = torch.get_rng_state()
    with isolation.HOOKS:
        torch.manual_seed(1)
        assert torch.equal(global_random_state()["torch"], expected)
        assert torch.initial_seed() == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "parallel"])
def test_the_draws_of_envs_and_hooks_resume_exactly(kind):
    hook = f"+trainer.hooks.own._target_={HERE}:DrawingHook", "trainer.log_interval=1", "trainer.total_frames=64"
    assert_resumes_exactly(*SMALL, f"env.id={HERE}:Drawing", *collected_by(kind), *hook, at=32)
    assert len(set(series("run", "drawn"))) == 4


@pytest.mark.parametrize("deed", ["float64", "no_grad", "meta"])
def test_what_an_import_has_set_holds_for_the_env_alone(deed):
    def weights():
        torch.manual_seed(0)
        envs = rltrain.make_env(f"{HERE}:Meddler", transforms=[rltrain.VecNorm()] * (deed != "meta"))
        loss = rltrain.make_ddpg_loss(envs.specs, torch.nn.Linear)
        collector = rltrain.make_collector(envs, loss.actor, runtime=rltrain.runtime.Runtime("eager"))
        replay = rltrain.make_replay_buffer(envs, size=10)
        rltrain.make_trainer(collector, loss, total_frames=3, replay_buffer=replay, progress=False).train()
        return [parameter.tolist() for parameter in loss.parameters()]

    expected = weights()
    DEEDS[deed]()
    switches = isolation._read_switches()
    assert weights() == expected
    assert isolation._read_switches() == switches


@pytest.mark.parametrize(
    ("env", "options", "reward"),
    [
        ("Differentiable", {}, 0.75),
        ("Differentiable", {"transforms": [FrameSkip(2, max_pool=True), FrameStack(1)]}, 1.5),
        ("DifferentiableVector", {}, 0.75),
    ],
)
def test_an_env_may_return_tensors_that_need_grad(env, options, reward):
    rollout = collector_of(env, **options).collect()
    np.testing.assert_array_equal(rollout["obs"][0], 0.25)
    np.testing.assert_array_equal(rollout["next_obs"], 0.5)
    np.testing.assert_array_equal(rollout["reward"], reward)
