"""Puts an env back in mid-episode in a new process. Envs are never pickled: simulators silently lose state that way."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.core.changes import is_plain
from rltrain.core.seeding import generator_state, is_generator, set_generator_state
from rltrain.envs.access import Access
from rltrain.envs.journal import Answer, Journal, Request

LONGEST_LOG = 100_000  # steps; an episode that outlasts this cannot be replayed


class EpisodeLog:
    """What rebuilds one env's current episode: the generators at its reset, and its actions and changes since."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.seed: int | None = None
        self.actions = bytearray()  # float32 rows, appended by the batch
        self.journal = Journal(Access(env))
        self._generators: list[Any] = []
        self._generators_at_reset: list[Any] = []
        # Atari's emulator draws its sticky actions from a generator of its own, which only its whole state holds.
        self._atari: Any = vars(env.unwrapped).get("ale")
        self._atari_at_reset = b""

    @property
    def saves_itself(self) -> bool:
        """An adapter answers for the env that it holds."""
        own = self.env.unwrapped
        return has_state_dict(own) and getattr(own, "saves_itself", True)

    def reset(self, seed: int | None) -> Any:
        self.seed, self._generators_at_reset = seed, list(map(generator_state, self._generators))
        self.actions.clear()
        if self.journal.recent:
            self.journal.begin_episode()
        if hasattr(self._atari, "cloneState"):
            self._atari_at_reset = self._atari.cloneState(include_rng=True).serialize()
        _renew_box2d_world(self.env.unwrapped)
        if seed is not None:  # for an env that forgets to pass the seed on to its base class
            gym.Env.reset(self.env.unwrapped, seed=seed)
        result = self.env.reset(seed=seed)
        if seed is not None:  # seeding replaces them
            self.find_generators()
        return result

    def answer(self, request: Request, step: int) -> Answer:
        answer = self.journal.answer(request, None if self.saves_itself or step > LONGEST_LOG else step)
        if answer.is_change:
            self.find_generators()
        return answer

    def find_generators(self) -> None:
        """After anything that may have replaced them."""
        self._generators = _find_generators(self.env)

    def generator_states(self) -> list[Any]:
        """Looked for anew, since an env may make a generator for each episode."""
        return list(map(generator_state, _find_generators(self.env)))

    def state_dict(self) -> dict[str, Any]:
        own: Any = self.env.unwrapped
        return {
            "seed": self.seed,
            "actions": np.frombuffer(bytes(self.actions), np.float32),
            "generators_at_reset": self._generators_at_reset,
            **({"atari_at_reset": np.frombuffer(self._atari_at_reset, np.uint8)} if self._atari_at_reset else {}),
            "generators": self.generator_states(),
            "wrappers": [_wrapper_state(wrapper) for wrapper in _wrappers(self.env)],
            **({"changes": changes} if (changes := self.journal.state_dict()) else {}),
            "own": own.state_dict() if self.saves_itself else None,
        }

    def rewind(self, state: dict[str, Any]) -> None:
        """Prepare the env so that ``reset(state["seed"])`` starts the saved episode again."""
        if state["seed"] is None:
            self._set_generators(state["generators_at_reset"])
            if "atari_at_reset" in state:
                self._atari.restoreState(type(self._atari.cloneState())(state["atari_at_reset"].tobytes()))

    def load_own_state(self, state: dict[str, Any]) -> None:
        own: Any = self.env.unwrapped
        own.load_state_dict(copy.deepcopy(state["own"]))
        self.find_generators()
        self._set_generators(state["generators"])  # last, since loading may draw from them

    def load_wrappers(self, state: dict[str, Any]) -> None:
        """Step counts, stacked frames, running statistics and the like."""
        for wrapper, saved in zip(_wrappers(self.env), copy.deepcopy(state["wrappers"]), strict=False):
            if has_state_dict(wrapper):
                wrapper.load_state_dict(saved)
                continue
            vars(wrapper).update(saved["attributes"])
            for name, attributes in saved["objects"].items():
                vars(getattr(wrapper, name)).update(attributes)

    def _set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            set_generator_state(generator, state)


def _renew_box2d_world(env: Any) -> None:
    """These two reuse one world, whose history decides the order of contacts. LunarLander makes a new one itself."""
    if type(env).__module__ in ("gymnasium.envs.box2d.bipedal_walker", "gymnasium.envs.box2d.car_racing"):
        env._destroy()
        env.world = type(env.world)(gravity=tuple(env.world.gravity))


def has_state_dict(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper):
        if not hasattr(type(env), "is_loan"):
            yield env
        env = env.env


def _wrapper_state(wrapper: Any) -> Any:
    if has_state_dict(wrapper):
        return wrapper.state_dict()
    # Gymnasium's own bookkeeping describes the wrapper, and is the same in every process.
    held = {name: value for name, value in vars(wrapper).items() if name not in _FIXED}
    helpers = {name: vars(value) for name, value in held.items() if hasattr(value, "__dict__") and not callable(value)}
    return {
        "attributes": {name: value for name, value in held.items() if is_plain(value)},
        "objects": {name: attributes for name, attributes in helpers.items() if attributes and is_plain(attributes)},
    }


_FIXED = {"env", "_saved_kwargs", "_cached_spec", "_metadata", "_observation_space", "_action_space"}


def _find_generators(env: gym.Env) -> list[Any]:
    """The env's ``np_random``, and any generator that it or a wrapper holds as an attribute."""
    held = [value for layer in (env.unwrapped, *_wrappers(env)) for _, value in sorted(vars(layer).items())]
    found = {id(value): value for value in (env.unwrapped.np_random, *held) if is_generator(value)}
    return list(found.values())
