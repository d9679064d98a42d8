import pytest
import torch

import rltrain
from tests.collectors import tensor_worlds
from tests.distributed.test_ranks import QUIET, assert_all_end_with, bare_ranks
from tests.support import tiny


class KeepObservations(rltrain.Hook):
    def on_batch(self, trainer, batch):
        torch.save(batch["obs"], f"rank{trainer.ranks.rank}.pt")


@pytest.mark.slow
def test_each_rank_has_draws_of_its_own(namespace):
    env = [f"env.id={tensor_worlds.__file__}:Drift", "env.num_envs=4", "runtime=eager"]
    hook = f"+trainer.hooks.keep._target_={__file__}:KeepObservations"
    assert_all_end_with(0, bare_ranks(namespace, *QUIET, *tiny("ppo", 128), *env, hook))
    first, second = (torch.load(f"rank{rank}.pt")[..., 1] for rank in (0, 1))  # what the env draws as it observes
    assert (first != second).all()
