"""PettingZoo's envs as users name, wrap, change and get them wrong."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4
from pettingzoo.utils import BaseParallelWrapper

import rltrain
from rltrain import InputError
from rltrain.core.errors import RunError
from tests.agents.games import Shifts, Unlike


def opened(*arguments, **settings):
    batch = rltrain.make_env(*arguments, **settings).open()
    batch.reset([0])
    return batch


def play(batch, steps):
    return torch.stack([batch.step() or batch.frames.clone() for _ in range(steps)])[:, 0]


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("backend", ["auto", "pettingzoo"])
@pytest.mark.parametrize(
    ("name", "agent"),
    [
        ("classic/tictactoe-v3", "player_1"),
        ("pettingzoo.classic.connect_four_v3", "player_0"),
        ("mpe/simple_spread_v4", "agent_0"),
        ("mpe2.simple_spread.simple_spread", "agent_0"),
        ("rota.py", "worker_0"),
        ("rota.py:Rota-v1", "worker_0"),
    ],
)
def test_names(name, agent, backend):
    Path("rota.py").write_text(
        "import pettingzoo\nfrom tests.agents.games import Shifts as parallel_env\n"
        "pettingzoo.parallel_registry['Rota-v1'] = pettingzoo.EnvSpec('Rota-v1', parallel_env)"
    )
    assert rltrain.make_env(name, backend=backend).specs.team.agents[0] == agent


def test_a_wrong_id_gets_a_suggestion():
    with pytest.raises(InputError, match=r"Did you mean.*classic/tictactoe-v3"):
        rltrain.make_env("classic/tictactoe-v2", backend="pettingzoo")


def test_a_wrong_keyword_is_named():
    with pytest.raises(InputError, match=r"env\.kwargs\.agents is not an argument"):
        rltrain.make_env("mpe2.simple_spread_v4", kwargs={"agents": 4})


def test_a_hook_reaches_the_env_inside_its_wrappers():
    lengths = []

    def shorten(trainer):
        lengths.append(trainer.envs.get("max_cycles"))
        trainer.envs.set("max_cycles", 3)

    settings = {"loss": "ppo", "trainer.total_frames": 32, "collector.frames_per_batch": 16, "trainer.batch_size": 16}
    settings |= {"trainer.epochs": 1, "recorder.episodes": 0, "runtime": "eager", "logger": "none"}
    made = BaseParallelWrapper(simple_spread_v4.parallel_env(max_cycles=9))
    rltrain.train(settings, env=made, hooks=[shorten, lambda _: lengths.append(made.unwrapped.max_cycles)])
    assert lengths == [[9], 3, [3], 3]


def test_a_time_limit_and_infos():
    class Reporting(Shifts):
        def outcome(self, *arguments):
            *rest, infos = super().outcome(*arguments)
            return *rest, {agent: {"number": int(agent[-1])} for agent in infos}

    frames = play(opened(Reporting, max_episode_steps=2, log_info={"number": "sum", "worker_1.number": "sum"}), 2)
    assert frames["truncated"].tolist() == [False, True]
    assert frames["episode_info"][1].tolist() == [1, 2]


class Unrepeatable(Shifts):
    def begin(self):
        self.secret = random.SystemRandom().random()

    def observe(self, agent):
        return super().observe(agent) + self.secret + self.random.random()

    def state_dict(self):
        return {"secret": self.secret, "time": self.time, "agents": list(self.agents)}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("wrapper", [lambda env: env, BaseParallelWrapper])
def test_an_env_with_a_state_dict_is_continued_by_it(wrapper):
    first, second = (opened(lambda: wrapper(Unrepeatable())) for _ in range(2))
    play(first, 3)
    assert not second.load_state_dict(first.state_dict(), [1])
    expected, continued = (play(batch, 2).exclude("obs") for batch in (first, second))
    assert (continued == expected).all()


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, np.zeros(3), r"agent worker_1, observation has shape \(3,\)"),
        (0, np.float32([0, np.nan]), "agent worker_1, observation holds nan"),
        (0, None, "no observation for the agent worker_1"),
        (1, None, "no reward for the agent worker_1"),
        (1, np.nan, "agent worker_1, the reward is nan"),
    ],
)
def test_a_fault_names_its_agent(place, value, message):
    class Sloppy(Shifts):
        def step(self, actions):
            result = super().step(actions)
            result[place]["worker_1"] = value
            return result

    with pytest.raises(RunError, match=message):
        opened(Sloppy).step()


def test_an_unknown_agent_and_an_empty_mask_are_named():
    class Crowded(Shifts):
        def first_agents(self):
            return ["worker_0", "visitor_9"]

    class Jammed(Unlike):
        def infos(self):
            return super().infos() | {"gunner_1": {"action_mask": np.zeros(3)}}

    for env, message in (Crowded, "'visitor_9', which is not among"), (Jammed, "agent gunner_1, .*no legal action"):
        with pytest.raises(RunError, match=message):
            opened(env)
