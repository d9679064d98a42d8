"""Sweeps: many runs from one command, through Hydra's sweepers and launchers."""
