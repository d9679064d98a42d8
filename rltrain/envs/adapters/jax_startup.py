"""Keeps JAX modest. This file does not import it, since a user's module may start it as soon as it is imported."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Left alone, JAX takes three quarters of every GPU's memory and a thread for each core.
_MODEST = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PJRT_NPROC": "1"}


@contextmanager
def modest_jax() -> Iterator[None]:
    """JAX reads these variables once, if it starts inside. Those that the user has set are kept."""
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.WARNING)  # or it says that it found no TPU
    added = {name: value for name, value in _MODEST.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
