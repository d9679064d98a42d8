"""Runs a step fast. Knows nothing of reinforcement learning."""

from rltrain.runtime.cpu import get_threads, instruction_set, set_threads
from rltrain.runtime.runtime import Runtime, Step

__all__ = ["Runtime", "Step", "get_threads", "instruction_set", "set_threads"]
