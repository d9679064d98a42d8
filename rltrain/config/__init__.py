"""From YAML files and overrides to a plain dict, through Hydra."""
