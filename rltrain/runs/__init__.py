"""A run and its folder: built from a plain config, saved, resumed and loaded. Nothing here knows Hydra."""
