"""Collectors: a policy acting in envs, one rollout at a time."""

from rltrain.collectors.collector import Collector, split_trajectories
from rltrain.collectors.make import make_collector

__all__ = ["Collector", "make_collector", "split_trajectories"]
