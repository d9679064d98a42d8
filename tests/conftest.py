import os

import pytest
from hypothesis import settings

from rltrain.core.startup import import_libraries

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import_libraries()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test starts in an empty folder, with one torch thread and the same global generators."""
    import torch

    from rltrain.core.seeding import seed_globals

    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    seed_globals(0)
