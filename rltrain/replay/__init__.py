"""From frames to batches: the samplers, and the replay buffer that stores frames for them."""

from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.make import make_replay_buffer
from rltrain.replay.prioritized import PrioritizedBuffer
from rltrain.replay.sampler import Sampler

__all__ = ["PrioritizedBuffer", "ReplayBuffer", "Sampler", "make_replay_buffer"]
