"""Where a run's metrics go."""

from rltrain.loggers.logger import JsonLinesLogger, Logger
from rltrain.loggers.tensorboard import TensorBoardLogger
from rltrain.loggers.wandb import WandbLogger

__all__ = ["JsonLinesLogger", "Logger", "TensorBoardLogger", "WandbLogger"]
