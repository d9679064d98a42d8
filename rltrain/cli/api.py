"""The released path of these two."""

from rltrain import load_policy, train

__all__ = ["load_policy", "train"]
