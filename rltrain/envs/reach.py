"""``trainer.envs.call``, ``get`` and ``set``."""

import copy
import reprlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from rltrain.core.errors import InputError
from rltrain.envs.journal import Answer, Request, is_savable

Reach = Callable[[list[Request]], list[Answer]]  # a request and an answer for each env

CLOSED = "The training envs are not open. Use envs.call, get and set in a hook, or before training."

_OWNED = ("reset", "step", "close")
_NO_VALUE: Any = type("NoValue", (), {"__repr__": lambda _: "..."})()


class ReachableEnvs:
    """Passes requests on to the training envs, wherever their collector runs them."""

    num_envs: int
    _reach: "weakref.WeakMethod[Reach] | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reach": None}

    def connect(self, reach: Reach) -> None:
        """For a collector: ``reach`` is its method that hands one request to each env."""
        self._reach, self._found = weakref.WeakMethod(reach), set[str]()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, and return each env's result in a list.

        A resumed run and a replaced worker repeat every call, so the arguments must be plain data, arrays or tensors.
        To only read a value, use ``get``. Evaluation envs are not called.
        """
        if name in _OWNED:
            raise InputError(f"envs.call('{name}') would upset the episodes that the collector is playing.")
        return self._change([Request("call", name, *_savable((args, kwargs), f"envs.call('{name}')"))] * self.num_envs)

    def get(self, name: str) -> list[Any]:
        """An attribute of every training env, in a list. It is found inside wrappers, and may be dotted."""
        return self._ask([Request("get", name)] * self.num_envs)

    def set(self, name: str, value: Any = _NO_VALUE, *, per_env: Iterable[Any] | None = None) -> list[None]:
        """Set an attribute that the training envs have: to ``value`` in all, or to the values of ``per_env`` in order.

        Checkpoints keep the change, so a value must be plain data, an array or a tensor. Evaluation envs keep theirs.
        """
        if (value is _NO_VALUE) == (per_env is None):
            raise InputError(
                f"Give envs.set('{name}') either a value for all envs, or per_env=[...] with one for each."
            )
        values = _savable([value] if per_env is None else list(per_env), f"envs.set('{name}')")
        if per_env is not None and len(values) != self.num_envs:
            raise InputError(f"envs.set('{name}') has {len(values)} values in per_env, for {self.num_envs} envs.")
        return self._change([Request("set", name, (each,)) for each in values] * (self.num_envs // len(values)))

    def _change(self, requests: list[Request]) -> list[Any]:
        name = requests[0].name
        if self._reach is None or name not in self._found:  # so all envs change, or none
            self._ask([Request("find", name)] * self.num_envs)
            self._found.add(name)
        return self._ask(requests)

    def _ask(self, requests: list[Request]) -> list[Any]:
        if not isinstance(requests[0].name, str):
            raise InputError(f"envs.call, get and set take an attribute's name, not {requests[0].name!r}.")
        if (reach := self._reach() if self._reach else None) is None:
            raise InputError(CLOSED)
        answers = reach(requests)
        for answer in answers:
            if answer.fault is not None:
                raise answer.fault
        return [answer.value for answer in answers]


def _savable(values: Any, use: str) -> Any:
    """A copy, which the caller's later changes leave alone."""
    culprit = values
    while type(culprit) in (list, tuple, dict) and not is_savable(culprit):
        culprit = next(item for item in (culprit.items() if type(culprit) is dict else culprit) if not is_savable(item))
    if culprit is not values:
        raise InputError(
            f"{use}: a checkpoint cannot hold the {type(culprit).__name__} {reprlib.repr(culprit)}. Give numbers, "
            "text, arrays or tensors, in lists, tuples and dicts, and let the env build anything else from those."
        )
    return copy.deepcopy(values)
