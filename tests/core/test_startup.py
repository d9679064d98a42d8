import subprocess
import sys

import pytest


@pytest.mark.slow
def test_a_run_does_not_import_the_compiler_and_leaves_it_usable():
    script = """
import sys
from rltrain.cli.main import run_command
assert run_command(["+experiment=ppo_pendulum", "trainer.total_frames=1", "recorder.episodes=1"]) == 0
slow_and_unused = {"torch._dynamo", "sympy", "rich", "tensorboard.compat.tensorflow_stub", "rltrain.studies.sweep"}
assert not slow_and_unused & set(sys.modules), slow_and_unused & set(sys.modules)

import tensordict, torch
assert torch.compiler.allow_in_graph.__name__ == "allow_in_graph"
double = torch.compile(lambda frames: frames["x"] * 2, backend="eager", fullgraph=True)
assert double(tensordict.TensorDict(x=torch.ones(()))) == 2
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
