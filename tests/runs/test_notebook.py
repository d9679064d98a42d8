"""rltrain in a real Jupyter kernel, where the user's code exists in ``__main__`` alone."""

import json
from collections import defaultdict

import pytest
from jupyter_client import KernelManager

from tests.support import assert_same_run, read_summary

pytestmark = pytest.mark.slow

DEFINITIONS = """
import time
import gymnasium as gym, numpy as np, rltrain
from torch import nn

class Line(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-1, 1, 1), 0
        return self.place, {}

    def step(self, action):
        self.place, self.steps = self.place + 0.1 * action, self.steps + 1
        return self.place, -abs(self.place[0]), False, self.steps == 25, {}

def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))

def wait_for_the_button(trainer):
    if trainer.frames == 128:
        print("press now", flush=True)
        while not trainer.signals.received:
            time.sleep(0.01)

objects = {"env": lambda: Line(), "network": network}
settings = {"logger": "none", "env.num_envs": 2, "collector.frames_per_batch": 64, "trainer.total_frames": 256}
"""


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json"))
        self.manager.start_kernel()
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, code):
        """The cell's outputs by their kind. It presses the stop button when the cell says so."""
        outputs = defaultdict(list)

        def take(message):
            outputs[message["msg_type"]].append(message["content"])
            if "press now" in message["content"].get("text", ""):
                self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=take, timeout=300)
        return outputs

    def value(self, expression):
        outputs = self.run(f"import json; json.dumps({expression})")
        assert not outputs["error"], outputs["error"]
        return json.loads(outputs["execute_result"][0]["data"]["text/plain"][1:-1])


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    opened = Notebook(tmp_path_factory.mktemp("k"))
    assert not opened.run(DEFINITIONS)["error"]
    yield opened
    opened.client.stop_channels()
    opened.manager.shutdown_kernel(now=True)


@pytest.fixture(autouse=True)
def _in_this_tests_folder(notebook, tmp_path):
    notebook.run(f"import os; os.chdir({str(tmp_path)!r})")


def test_a_run_with_workers_shows_a_bar_and_goes_on_after_the_stop_button(notebook):
    workers = "{'collector': 'parallel', 'collector.num_workers': 2}"
    outputs = notebook.run(f"rltrain.train(settings | {workers}, **objects, hooks=[wait_for_the_button], folder='run')")
    advice = "rltrain.resume('run', env=..., network=..., hooks=[...])"
    assert outputs["error"][0]["traceback"] == [f"Stopped by SIGINT at frame 128. Continue with: {advice}"]
    assert read_summary("run")["status"] == "interrupted"

    outputs = notebook.run("summary, _ = rltrain.resume('run', **objects, hooks=[wait_for_the_button])")
    assert not outputs["error"]
    assert '<progress value="128" max="256">' in outputs["display_data"][0]["data"]["text/html"]
    assert '<progress value="256" max="256">' in outputs["update_display_data"][-1]["data"]["text/html"]
    assert notebook.value("rltrain.evaluate('run', **objects)['return_mean'] == summary['eval_return_mean']")
    assert notebook.value("rltrain.train(settings, **objects, folder='whole').summary['runtime']") == "native"
    assert_same_run("run", "whole")


def test_a_trainer_goes_on_after_the_stop_button(notebook):
    outputs = notebook.run("""
envs = rltrain.make_env(Line)
loss = rltrain.make_ppo_loss(envs.specs, network)
collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=64)
trainer = rltrain.make_trainer(collector, loss, total_frames=256, hooks=[wait_for_the_button])
trainer.train()
""")
    assert outputs["error"][0]["traceback"] == ["Stopped by SIGINT at frame 128."]
    assert notebook.value("[trainer.frames, trainer.train()['frames']]") == [128, 256]
