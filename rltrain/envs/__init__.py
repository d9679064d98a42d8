"""Gymnasium envs, made from their names and stepped in batches."""

from rltrain.envs.batch import EnvBatch
from rltrain.envs.factory import EnvFactory, make_env
from rltrain.envs.spaces import Spaces
from rltrain.envs.tensor_env import TensorEnv

__all__ = ["EnvBatch", "EnvFactory", "Spaces", "TensorEnv", "make_env"]
