"""One seed derives every random stream."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rltrain.core.isolation import ENVS, HOOKS, outside_isolation


def derive_seed(seed: int, stream: str, index: int = 0) -> int:
    """A seed for one named stream. Hashing, unlike ``seed + index``, keeps the streams of nearby seeds apart."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(stream.encode()), index))
    return int(sequence.generate_state(1)[0] >> 1)  # 31 bits, which every simulator takes


def make_generator(seed: int, stream: str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, stream))


def seed_globals(seed: int) -> None:
    """Seed the generators that networks draw from. Envs and hooks get copies of torch's, until ``seed_isolated``."""
    random.seed(derive_seed(seed, "python"))
    np.random.seed(derive_seed(seed, "numpy"))
    torch.manual_seed(torch_seed := derive_seed(seed, "torch"))
    ENVS.seed(torch_seed)
    HOOKS.seed(torch_seed)


def seed_isolated(seed: int) -> None:
    """Give envs and hooks streams that are unrelated to exploration's."""
    ENVS.seed(derive_seed(seed, "torch in envs"))
    HOOKS.seed(derive_seed(seed, "torch in hooks"))


@outside_isolation()
def global_random_state() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "mps": torch.mps.get_rng_state() if torch.mps.is_available() else None,
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "isolated": [ENVS.parked, HOOKS.parked],
    }


@outside_isolation()
def set_global_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if state.get("mps") is not None and torch.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
    torch.set_rng_state(state["torch"])
    ENVS.parked, HOOKS.parked = state.get("isolated", (None, None))
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


@contextmanager
def separate_randomness(seed: int) -> Iterator[None]:
    """Run a block on global generators of its own, so that it repeats and leaves no trace in the caller's."""
    state = global_random_state()
    seed_globals(seed)
    try:
        yield
    finally:
        set_global_random_state(state)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
