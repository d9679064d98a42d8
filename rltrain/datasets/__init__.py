"""Learning from data: the episodes that a reader yields, and their way into a replay buffer."""

from rltrain.datasets.episode import Episode, split_episodes

__all__ = ["Episode", "split_episodes"]
