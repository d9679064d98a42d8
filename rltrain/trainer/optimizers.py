"""Chooses the optimiser of a run."""

from typing import Any, TypeAlias

OptimizerChoice: TypeAlias = Any


def check_optimizer(choice: OptimizerChoice) -> dict[str, Any] | None:
    """The ``optimizer`` section of a config, from that section or from what ``make_trainer`` was given."""
    return choice or None
