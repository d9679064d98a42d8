"""The path by which the configs of released sweeps name a callback."""

from typing import Any

from hydra.experimental.callback import Callback


class UnusedFolders(Callback):
    """Has its released methods, and does nothing: a refused run or sweep removes its own folders."""

    def on_run_start(self, config: Any, **kwargs: Any) -> None: ...

    def on_multirun_start(self, config: Any, **kwargs: Any) -> None: ...

    @classmethod
    def remove(cls) -> None: ...
