"""The path by which the configs of released sweeps name this callback."""

from rltrain.config.unused_folders import UnusedFolders

__all__ = ["UnusedFolders"]
