"""Envs that are given as objects: a class or a factory that makes them, or an instance that is only borrowed."""

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Annotated, Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.seeding import separate_randomness
from rltrain.core.settings import Rule
from rltrain.envs.conventions import is_one_instance
from rltrain.envs.copies import EnvSnapshot
from rltrain.envs.repairs import layers

_GIVE_A_FACTORY = "Give a class or a function that makes a new env at each call, such as lambda: MyEnv()."
_loans: "weakref.WeakValueDictionary[int, _Loan]" = weakref.WeakValueDictionary()  # by the id of each inner env


class InUseError(InputError):
    """An instance is being stepped, and cannot be copied. It is free again once its batch is closed."""


def _is_instance(value: Any) -> bool:
    """Also of legacy gym and of DeepMind's interface, or a scenario of VMAS's."""
    is_env = (hasattr(value, "step") and hasattr(value, "reset")) or hasattr(value, "env_make_world")
    return is_env and not isinstance(value, type)


def _is_env_object(value: Any) -> bool:
    return _is_instance(value) or (callable(value) and not isinstance(value, Mapping))


EnvObject = Annotated[Any, Rule(_is_env_object, "an env's class, factory or instance")]


def name_of_env(given: Any) -> str:
    """A readable name for a class, a factory or an instance. No factory is called for it."""
    if _is_instance(given):
        inner = getattr(given, "unwrapped", given)
        inner = getattr(inner, "envs", [inner])[0] if isinstance(inner, gym.vector.SyncVectorEnv) else inner
        inner = getattr(inner, "unwrapped", inner)
        return getattr(getattr(inner, "spec", None), "id", None) or type(inner).__name__
    if isinstance(given, partial):
        return given.args[0] if given.args and isinstance(given.args[0], str) else name_of_env(given.func)
    return str(getattr(given, "__name__", type(given).__name__)).strip("<>")


class EnvSource:
    """Has either a ``maker`` or an ``instance``. A factory that keeps returning one env counts as that instance."""

    def __init__(self, given: Any) -> None:
        self.name, self._is_tried = name_of_env(given), isinstance(given, type)
        self.maker: Callable[..., Any] | None = given
        self.instance: Any = None
        if _is_instance(given):
            self._hold(given)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"instance": None}  # another process works on copies

    def make(self, arguments: Mapping[str, Any], training: bool) -> Any:
        """A new env where there can be one. Only training prefers the instance itself to a copy of it."""
        if self.maker is not None:
            made = self.maker(**arguments)
            if self._is_tried or not _is_instance(made):
                return made
            self.name, self._is_tried = name_of_env(made), True
            if is_one_instance(made) or not _returns_it_again(partial(self.maker, **arguments), made):
                return made
            self._hold(made)
        is_here = self.instance is not None and self._process == os.getpid()
        is_free = is_here and not self._loan(self.instance)
        if not (is_free and training) and (copied := self._copy()) is not None:
            return copied
        if is_free:
            return self.instance
        refusal, need = (InUseError, "it is in use") if is_here else (InputError, "a worker needs its own")
        raise refusal(f"The {self.name} instance cannot be copied ({self._snapshot}), and {need}. {_GIVE_A_FACTORY}")

    def lend(self, env: Any) -> Any:
        """``env`` is the instance, adapted to Gymnasium. Closing the result leaves it open."""
        loan = _VectorLoan(env) if isinstance(env, VectorEnv) else _SingleLoan(env)
        loan.begin(self)
        return loan

    def _hold(self, instance: Any) -> None:
        self.maker, self.instance, self._process = None, instance, os.getpid()
        self._snapshot: EnvSnapshot | str  # or else what keeps it from being copied
        self._has_warned = False
        if (loan := self._loan(instance)) and loan.source.instance is instance:  # as it was before training began
            self._snapshot = loan.source._snapshot
            return
        try:
            self._snapshot = EnvSnapshot(instance)
        except Exception as error:
            self._snapshot = str(error)

    def _copy(self) -> Any:
        if isinstance(self._snapshot, str):
            return None
        try:
            copied = self._snapshot.copy()
        except Exception as error:
            self._snapshot = repr(error)
            return None
        if self._snapshot.rebuilt and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Evaluation and workers copy the {self.name} instance by calling its constructor again, so they lack "
                "any change that you made to its simulator afterwards. If you made one, give a factory that makes it."
            )
        return copied

    @staticmethod
    def _loan(instance: Any) -> "_Loan | None":
        return next((_loans[inner] for inner in _inner_ids(instance) if inner in _loans), None)


class _Loan:
    def begin(self, source: EnvSource) -> None:
        self.source, self._inner = source, _inner_ids(source.instance)
        _loans.update(dict.fromkeys(self._inner, self))

    def close(self, **options: Any) -> None:
        for inner in vars(self).pop("_inner", ()):
            _loans.pop(inner, None)


class _SingleLoan(_Loan, gym.Wrapper):
    is_loan = True  # and so no part of a checkpoint, which a factory's envs may continue from


class _VectorLoan(_Loan, VectorWrapper):
    pass


def require_distinct(name: str, envs: Iterable[Any]) -> None:
    inner = [one for env in envs for one in _inner_ids(env)]
    if len(set(inner)) < len(inner):
        raise InputError(
            f"One {name} instance stands for several envs of the batch, whose episodes would mix. {_GIVE_A_FACTORY}"
        )


def _inner_ids(env: Any) -> Collection[int]:
    """Of the envs inside all wrappers. Those of a SyncVectorEnv count too."""
    return [id(layer) for layer in layers(env) if getattr(layer, "unwrapped", layer) is layer]


def _returns_it_again(make: Callable[[], Any], first: Any) -> bool:
    with separate_randomness(0):
        try:
            second = make()
        except Exception:  # only one can be open at a time
            return False
        if set(_inner_ids(first)) & set(_inner_ids(second)):
            return True
        if hasattr(second, "close"):  # an env of pure functions holds nothing open
            second.close()
    return False
