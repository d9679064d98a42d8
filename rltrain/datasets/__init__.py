"""Learning from data: the episodes that a reader yields, and their way into a replay buffer."""

from rltrain.datasets.episode import Episode, split_episodes
from rltrain.datasets.formats.minari import read_minari

__all__ = ["Episode", "read_minari", "split_episodes"]
