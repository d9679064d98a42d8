"""The function that Hydra calls for a single run."""

from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.config.interpolation import to_plain
from rltrain.core.console import exit_is_a_fault
from rltrain.core.startup import import_libraries


def job(config: DictConfig) -> float | None:
    """Train, and return the score for Hydra's callbacks."""
    settings, plain = HydraConfig.get().runtime, to_plain(config)
    import_libraries()  # only now, since a misspelled key need not wait for torch
    from rltrain.runs.run import Run

    with exit_is_a_fault():
        summary, _ = Run(Path(settings.output_dir)).start(plain, Path(settings.cwd))
    score: float | None = summary["eval_return_mean"]
    return score
