"""Keeps a simulator of which a process can hold only one open for all who ask, since it may not start a second time."""

import atexit
import os
import weakref
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv, VectorWrapper

from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError, brief_fault
from rltrain.core.seeding import separate_randomness
from rltrain.envs.conventions import can_stay_dense, gives_tensors, is_one_instance
from rltrain.envs.sources import InUseError

_residents: list["_Resident"] = []
_known_to_repeat: set[str] = set()  # the settings of vector envs that need no second trial


def make_or_share(settings: Any, num_envs: int, make: Callable[[], Any]) -> Any:
    """What ``make`` returns, or a lease on the one instance that it has returned before with equal ``settings``.

    As in ``env.num_envs``, 1 stands for any size.
    """
    own = [resident for resident in _residents if resident.process == os.getpid()]
    for resident in own:
        if resident.settings == settings and num_envs in (1, resident.env.num_envs):
            return _Lease(resident)
    try:
        env = make()
    except Exception as error:
        if not own or (isinstance(error, InputError) and not isinstance(error, InUseError)):
            raise
        if any(resident.leases for resident in own):
            raise InputError(
                f"No other env can be made while {own[-1].name} is open, of which a process holds only one "
                f"({brief_fault(error)}). Use it in a process of its own, as rltrain eval does."
            ) from error
        for resident in own:
            resident.close()
        env = make()
    if not isinstance(env, VectorEnv) or not _stands_alone(env, settings, make):
        return env
    return _Lease(_Resident(env, settings))


def _stands_alone(env: VectorEnv, settings: Any, make: Callable[[], Any]) -> bool:
    """A simulator in torch that does not say is tried, before it is closed for what may be the last time."""
    if (declared := is_one_instance(env)) is not None or repr(settings) in _known_to_repeat:
        return bool(declared)
    with separate_randomness(0):
        if gives_tensors(env):
            try:
                make().close()
            except Exception as error:
                log.info(f"{type(env.unwrapped).__name__} cannot be made twice, so one is shared: {brief_fault(error)}")
                return True
    _known_to_repeat.add(repr(settings))
    return False


class _Resident:
    def __init__(self, env: VectorEnv, settings: Any) -> None:
        self.env, self.settings, self.process, self.name = env, settings, os.getpid(), type(env.unwrapped).__name__
        self.leases = weakref.WeakSet[_Lease]()
        self.turn = 0  # counts the leases that have taken over the episodes
        if not can_stay_dense(env):
            env.close()
            raise InputError(
                f"{self.name} spends a step on each reset, and a process can hold only one. "
                "Give it the autoreset mode SAME_STEP or DISABLED."
            )
        _residents.append(self)
        atexit.register(self.close)

    def close(self) -> None:
        _residents.remove(self)
        atexit.unregister(self.close)
        if self.process == os.getpid():
            self.env.close()


class _Lease(VectorWrapper):
    """The episodes belong to whoever has reset them last. Closing a lease leaves the simulator open."""

    metadata: dict[str, Any] = {}  # noqa: RUF012 - in place of the wrapper's property, which is the simulator's own

    def __init__(self, resident: _Resident) -> None:
        super().__init__(resident.env)
        self._resident, self._turn = resident, -1
        self.metadata = {**resident.env.metadata, "one_instance": True}
        resident.leases.add(self)

    def reset(self, **options: Any) -> Any:
        self._turn = self._resident.turn = self._resident.turn + 1
        return self.env.reset(**options)

    def step(self, actions: Any) -> Any:
        if self._turn != self._resident.turn:
            raise RunError(
                f"The process's one {self._resident.name} was used for something else in the middle of these "
                "episodes. Evaluate it through the Recorder, or when training is over."
            )
        return self.env.step(actions)

    def close(self, **options: Any) -> None:
        self._resident.leases.discard(self)
