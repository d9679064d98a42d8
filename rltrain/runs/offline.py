"""What sweeps, studies and reports must know of a run on a dataset. It reads configs, checked or not, without torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from rltrain.core.scoring import VALIDATION_LOSS, is_measured_on_data

# The keys of a loss that say how it is minimised, and by which networks. The others are part of its formula.
_HOW_IT_IS_MINIMISED = ("lr", "lr_schedule", "lr_scales", "adam_eps", "max_grad_norm", "critic_model", "encoders")


def unit_of(configs: Iterable[Mapping[str, Any]]) -> str:
    """What the ``frames`` of these runs count: frames, updates, or "frames or updates"."""
    return " or ".join(sorted({"updates" if is_offline(config) else "frames" for config in configs})) or "frames"


def is_offline(config: Mapping[str, Any]) -> bool:
    dataset = config.get("dataset")
    return isinstance(dataset, dict) and dataset.get("_target_") is not None and dataset.get("share") is None


def rescales(key: str, tag: str) -> bool:
    """Whether a setting may change what the values of ``tag`` mean, as a lower gamma makes any Bellman error small."""
    section, name, *_ = [*key.split("."), ""]
    if section == "dataset":
        return is_measured_on_data(tag) and name != "share"
    in_formula = name not in _HOW_IT_IS_MINIMISED if section == "loss" else key == "replay_buffer.n_step"
    return tag.startswith(VALIDATION_LOSS) and (in_formula or section == "transforms")
