from pathlib import Path

import pytest
import torch

import rltrain
from tests.distributed.test_ranks import QUIET, assert_all_end_with, bare_ranks
from tests.support import read_summary, tiny


class Reset(rltrain.Hook):
    """Notes the weights after each iteration's updates, and again after its reset."""

    def on_iteration_end(self, trainer):
        with Path(f"weights-{trainer.rank}").open("a") as file:
            print(torch.nn.utils.parameters_to_vector(trainer.loss.parameters()).tolist(), file=file)
            trainer.reset_networks(trainer.loss.critic)
            print(torch.nn.utils.parameters_to_vector(trainer.loss.parameters()).tolist(), file=file)


@pytest.mark.slow
def test_ranks_stay_equal_through_resets_schedules_and_another_optimiser(namespace):
    settings = ["optimizer=rmsprop", "loss.schedules.tau=linear", f"+trainer.hooks.own._target_={__file__}:Reset"]
    settings += ["collector.init_random_frames=0", "recorder.episodes=0", "hydra.run.dir=run"]
    assert_all_end_with(0, bare_ranks(namespace, *tiny("sac", 96), *QUIET, *settings))
    first, second = (Path(f"weights-{rank}").read_text().splitlines() for rank in (0, 1))
    assert first == second
    assert len(set(first)) == 6
    assert read_summary("run")["runtime"] == "native"
