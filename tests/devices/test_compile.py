"""``runtime=compile`` for real, on the CPU. Each compilation takes seconds, so the models are tiny."""

import copy
from itertools import product

import numpy as np
import pytest
import torch

import rltrain
from rltrain.core.errors import InputError
from rltrain.runtime import Runtime
from tests.support import final_weights, tiny, train
from tests.trainer.test_learner import Regression, flat, learner_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")]


@pytest.fixture(autouse=True)
def inductor():
    from torch._inductor import config  # not at the top, where it would slow down the collection of every test

    with config.patch({"cpp.vec_isa_ok": True}):  # its trial of each instruction set starts another Python
        yield config


class ChangeClip(rltrain.Hook):
    def __init__(self, clip: float):
        self.clip = clip

    def on_iteration_end(self, trainer):
        if trainer.frames >= 128:
            trainer.loss.clip = self.clip


HOOK = [f"+trainer.hooks.own._target_={__file__}:ChangeClip", "+trainer.hooks.own.clip=0.001"]
OFF_POLICY = ["env.id=Pendulum-v1", "collector.init_random_frames=0", "trainer.updates_per_frame=0.5"]
CONSTANT_RATE = "loss.lr_schedule=constant"


@pytest.mark.parametrize(
    ("loss", "settings", "unlike"),
    [
        ("ppo", ["env.id=CartPole-v1", "trainer.total_frames=512", *HOOK], "trainer.hooks.own.clip=0.2"),
        ("ddpg", [*OFF_POLICY, "replay_buffer=prioritized", "replay_buffer.n_step=2"], CONSTANT_RATE),
        ("redq", [*OFF_POLICY, "transforms=vecnorm", "loss.actor_interval=1", "loss.num_critics=3"], CONSTANT_RATE),
    ],
    ids=["ppo", "ddpg", "redq"],  # REDQ stands for SAC too, which it extends
)
def test_a_compiled_run_follows_the_eager_one_through_changing_rates_and_hooks(loss, settings, unlike):
    common = [*tiny(loss, 96), "model.hidden_sizes=[8]", "loss.lr=3e-3", "loss.lr_schedule=cosine", *settings]
    runs = train(*common, "runtime=eager"), train(*common, "runtime=compile"), train(*common, "runtime=eager", unlike)
    assert runs[1].summary["runtime"] == "compile"
    eager, compiled, other = (final_weights(run.folder) for run in runs)

    def distance(weights):
        return np.sqrt(sum(np.square(weights[name] - eager[name]).sum() for name in eager if "/loss/" in name))

    assert distance(compiled) < 2e-3 * distance(other)


def test_schedules_and_another_optimiser_are_compiled_once(caplog):
    caplog.set_level("INFO", "rltrain")
    loss = Regression(lr=0.03, tau=0.5, schedules={"tau": "linear", "adam_eps": {"end": 0.1}})
    choice = {"_target_": "adamw", "weight_decay": 0.5, "amsgrad": True}
    compiled, eager = learner_of(loss, "compile", choice), learner_of(copy.deepcopy(loss), "eager", choice)
    eager.sampler.obs = compiled.sampler.obs
    for learner, frames in product((compiled, eager), range(15)):
        learner.schedules.advance(frames, 15)
        learner.update()
    torch.testing.assert_close(flat(compiled.loss), flat(eager.loss))
    assert caplog.messages == ["Compiling the update."]


def test_each_call_has_its_effect_once_and_most_run_no_python(capsys):
    total = torch.zeros(2)

    def add():
        print("ran")
        total.add_(torch.distributions.Normal(torch.zeros(2), torch.ones(2)).rsample())

    torch.manual_seed(1)
    expected = sum(torch.randn(2) for _ in range(50)), torch.get_rng_state()
    torch.manual_seed(1)
    step = Runtime("compile").step(add, name="it")
    for _ in range(50):
        step()
    torch.testing.assert_close((total, torch.get_rng_state()), expected)
    assert capsys.readouterr().out.count("ran") < 10


def test_a_step_that_reads_a_value_is_refused_without_a_trace():
    x = torch.zeros(())
    with pytest.raises(InputError, match=r"runtime=compile cannot replay it: it reads .*test_compile\.py"):
        Runtime("compile").step(lambda: x.add_(1).item(), name="it")()
    assert x == 0


def test_a_generator_of_its_own_is_refused_without_a_trace():
    x, generator = torch.zeros(2), torch.Generator()
    state = generator.get_state()
    with pytest.raises(InputError, match=r"runtime=compile cannot replay it: .*Generator"):
        Runtime("compile").step(lambda: x.normal_(generator=generator), name="it")()
    assert not x.any()
    assert torch.equal(generator.get_state(), state)


def test_a_missing_compiler_is_an_error_and_no_silent_fall_back(inductor):
    x = torch.zeros(7)
    with (
        inductor.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}),
        pytest.raises(InputError, match=r"runtime=compile cannot replay it: .*C\+\+ compiler"),
    ):
        Runtime("compile").step(lambda: x.copy_(x.cos() + 3), name="it")()
    assert not x.any()
