"""Hydra's private parts, apart from those that the loader extends."""

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser

__all__ = ["Callbacks", "Hydra", "get_args_parser"]
