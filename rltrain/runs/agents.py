"""What a run with several agents cannot be combined with."""

from rltrain.core.errors import InputError
from rltrain.datasets import Dataset
from rltrain.distributed.ranks import Ranks
from rltrain.replay import PrioritizedBuffer, ReplayBuffer


def require_supported(replay: ReplayBuffer | None, dataset: Dataset | None, ranks: Ranks) -> None:
    uses = {
        "replay_buffer=prioritized": isinstance(replay, PrioritizedBuffer),
        "replay_buffer.n_step above 1": replay is not None and replay.n_step > 1,
        "A dataset": dataset is not None,
        "torchrun with several ranks": ranks.count > 1,
    }
    for name in (name for name, is_used in uses.items() if is_used):
        raise InputError(f"{name} is not supported with several agents. Leave it out.")
