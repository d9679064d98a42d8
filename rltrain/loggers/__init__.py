"""Where a run's metrics go."""

from rltrain.loggers.jsonl import JsonLinesLogger
from rltrain.loggers.logger import Logger
from rltrain.loggers.tensorboard import TensorBoardLogger
from rltrain.loggers.wandb import WandbLogger

__all__ = ["JsonLinesLogger", "Logger", "TensorBoardLogger", "WandbLogger"]
