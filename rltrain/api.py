"""``rltrain.train``: the command's work, from Python."""

from collections.abc import Sequence
from pathlib import Path

from rltrain.config.compose import compose_run
from rltrain.core.console import console_logging
from rltrain.core.settings import checked
from rltrain.runs.run import Result, Run


@checked
def train(overrides: Sequence[str]) -> Result:
    """Train as ``rltrain`` does with these arguments, and return the summary and the run's folder."""
    config, folder = compose_run(overrides)
    with console_logging():
        return Run(folder.resolve()).start(config, Path.cwd())
