"""Using a run with several agents: acting, exporting, starting from it and reporting on it."""

import copy
import json
import pickle
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
import yaml

import rltrain
from rltrain.core.errors import InputError
from rltrain.reports.grouping import by_setting
from rltrain.reports.runs import read_runs
from rltrain.runs.collect import collect_run
from tests.agents.games import Cues, Meeting, Unlike
from tests.agents.test_evaluation import run_of
from tests.agents.test_training import MEMORY, overrides
from tests.support import tiny, train, undisturbed

pytestmark = pytest.mark.slow
UNLIKE = "Unlike", "mappo", "transforms=vecnorm", *MEMORY


class Noted(Unlike):
    steps: ClassVar = []

    def step(self, actions):
        self.steps.append((self.time, {agent: self.observe(agent) for agent in actions}, self.infos(), actions))
        return super().step(actions)


class Numbered(Cues):
    possible_agents: ClassVar = [0, 1]

    def first_agents(self):
        return [0, 1]

    def observe(self, agent):
        return np.float32([agent, 0])

    def step(self, actions):
        return self.outcome({agent: float(action == agent) for agent, action in actions.items()}, self.agents)


def evaluated_steps():
    Noted.steps.clear()
    rltrain.evaluate(run_of(*UNLIKE), env=Noted, episodes=3)
    assert len(Noted.steps) == 12
    return Noted.steps


def test_each_agent_acts_as_in_evaluation_alone_in_a_batch_and_after_pickling():
    policy = pickle.loads(pickle.dumps(rltrain.load_policy(run_of(*UNLIKE))))
    for time, seen, infos, actions in evaluated_steps():
        if time == 0:
            policy.reset()
        for agent, action in actions.items():
            mask = infos[agent].get("action_mask")
            assert policy(seen[agent], action_mask=mask, agent=agent) == pytest.approx(action, abs=1e-6)
            both = policy.batch([seen[agent]] * 2, None if mask is None else [mask] * 2, agent=agent)
            assert both[1] == pytest.approx(action, abs=1e-6)
    mask = [1, 0, 1]
    assert {int(policy(2, mask, agent="gunner_1", deterministic=False)) for _ in range(40)} == {0, 2}
    assert (policy.probabilities(2, mask, agent="gunner_1") > 0).tolist() == mask


def test_values_are_each_agents_own_also_from_a_hook():
    answers = []

    def ask(trainer):
        if trainer.done:
            answers.append(pickle.loads(pickle.dumps(trainer.agent)))
            answers.append(trainer.agent)

    settings = overrides("unused", "dqn", 400, "loss.lr=0.01", "logger=none", "recorder.episodes=0")
    _, folder = rltrain.train([each for each in settings if "env.id" not in each], env=Numbered, hooks=[ask])
    for policy in *answers, rltrain.load_policy(folder):
        values = [[policy.q_value([agent, 0], action, agent=agent) for action in (0, 1)] for agent in (0, 1)]
        assert np.array(values) == pytest.approx(np.eye(2), abs=0.1)
        assert (policy([1, 0], agent=1), policy.value([1, 0], agent=1)) == (1, pytest.approx(values[1][1]))


def test_a_wrong_call_names_the_fix():
    policy, single = map(rltrain.load_policy, (run_of(*UNLIKE), undisturbed(*tiny("ppo"), "env.id=CartPole-v1")))
    for call, words in [
        (lambda: policy([0.0]), "as agent='pilot'"),
        (lambda: policy([0.0], agent="pilo"), "Did you mean 'pilot'"),
        (lambda: policy(1, agent="gunner_0"), "action_mask="),
        (lambda: policy([0.0], [1], agent="pilot"), "takes no action_mask"),
        (lambda: policy.value([0.0], agent="pilot"), "central critic"),
        (lambda: single(np.zeros(4), agent="pilot"), "Leave out agent='pilot'"),
        (lambda: collect_run(run_of(*UNLIKE), Path("data")), "several agents"),
        (lambda: collect_run(run_of(*UNLIKE), Path("data"), replay=True), "several agents"),
    ]:
        with pytest.raises(InputError, match=words):
            call()


def test_each_groups_file_acts_as_in_evaluation():
    files = rltrain.export_policy(run_of(*UNLIKE), "team.pt2")
    assert files == {"pilot": Path("team.pilot.pt2"), "gunner": Path("team.gunner.pt2")}
    notes = {"rltrain": ""}
    pilot, gunner = (torch.export.load(file, extra_files=notes) for file in files.values())
    assert not [name for name in gunner.state_dict if "critic" in name or "opponent" in name]
    inputs = json.loads(notes["rltrain"])["inputs"]
    assert [each["name"] for each in inputs] == ["observation", "action_mask", "index", "state"]
    pilot, gunner = pilot.module(), gunner.module()
    for time, seen, infos, actions in evaluated_steps():
        if time == 0:
            own, theirs = torch.zeros(1, inputs[-1]["shape"][1]), torch.zeros(2, inputs[-1]["shape"][1])
        steer, own = pilot(torch.tensor(seen["pilot"])[None], own)
        mask = torch.tensor(infos["gunner_0"]["action_mask"], dtype=torch.int8).repeat(2, 1)
        obs = {"observation": torch.tensor([seen["gunner_0"]] * 2), "action_mask": mask, "index": torch.arange(2)}
        shots, theirs = gunner(obs, theirs)
        assert [steer.item(), *shots.tolist()] == pytest.approx(np.hstack(list(actions.values())), abs=1e-5)


def test_one_group_has_one_file():
    file, policy = rltrain.export_policy(run_of("Meeting"), "one.pt2"), rltrain.load_policy(run_of("Meeting"))
    obs = np.float32([[0.5, 0]] * 2)
    actions = torch.export.load(file).module()({"observation": torch.tensor(obs), "index": torch.arange(2)}).numpy()
    expected = [policy(obs[0], agent=agent) for agent in Meeting.possible_agents]
    assert actions == pytest.approx(np.array(expected), abs=1e-6)
    assert actions[0] != actions[1]


@pytest.mark.parametrize("settings", [UNLIKE, ("TwoStep", "qmix"), ("Gifts", "ppo")], ids=lambda each: each[0])
def test_a_run_starts_from_all_that_another_learned(settings):
    source, states = run_of(*settings), []

    class Look(rltrain.Hook):
        def on_start(self, trainer):
            states.append(copy.deepcopy(trainer.loss.state_dict() | trainer.policy.transforms.state_dict()))

    game, loss, *more = settings
    more += [f"trainer.init_from={source}", "seed=1", "logger=none", "recorder.episodes=0"]
    rltrain.train(overrides(game, loss, 8, *more), hooks=[Look()])
    saved = rltrain.load_policy(source)
    expected = saved._loss().state_dict() | saved._policy.transforms.state_dict()
    for name, value in states[0].items():
        if isinstance(value, torch.Tensor):
            assert torch.equal(value, expected[name.replace("opponents", "members")]), name


def test_a_run_with_other_groups_is_no_start():
    with pytest.raises(InputError, match=r"group agent \(agent_0, agent_1\) there, and the group agent_0 "):
        train(*overrides("Meeting", "ppo", 8, f"trainer.init_from={run_of('Meeting')}", "agents.share=false"))


def test_a_report_names_the_loss_and_joins_runs_from_before_the_newer_keys():
    for name in "old", "new":
        shutil.copytree(undisturbed(*tiny("ppo"), "env.id=CartPole-v1"), name)
    config = yaml.safe_load((file := Path("old/config.yaml")).read_text())
    del config["agents"], config["dataset"], config["trainer"]["total_updates"]
    file.write_text(yaml.safe_dump(config | {"seed": 1}))
    shutil.copytree(run_of(*UNLIKE), "team")
    groups = by_setting(read_runs([Path.cwd()]))
    assert sorted((settings["loss"], len(runs)) for settings, runs in groups) == [("mappo", 1), ("ppo", 2)]
