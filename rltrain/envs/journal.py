"""What ``envs.set`` and ``envs.call`` have done to an env, so that it can be done again to a new one."""

import copy
import math
import pickle
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, Literal, NamedTuple

from torch import Tensor

from rltrain.core.changes import is_plain
from rltrain.core.console import log
from rltrain.core.errors import InputError, brief_fault
from rltrain.envs.access import Access, Place

_MANY_CHANGES = 10_000


class Request(NamedTuple):
    """To one env. A ``set`` has its value as the only argument."""

    kind: Literal["find", "get", "set", "call"]
    name: str
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}  # noqa: RUF012


class Answer(NamedTuple):
    value: Any = None
    is_change: bool = False  # so a new env must be given the request too
    fault: Exception | None = None


class Journal:
    """The changes that came before an env's current episode, and those within it, each with its step."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._earlier: list[Request] = []
        self.recent: list[tuple[int, Request]] = []
        self._originals: dict[Place, Any] = {}  # what the changes have replaced, in the order of their first change
        self._owed: deque[tuple[int, Request]] = deque()

    def answer(self, request: Request, step: int | None = None) -> Answer:
        """Without the ``step`` of the episode, a change is kept as if it had come before that episode."""
        try:
            value, is_change = self._perform(request)
        except Exception as error:
            return Answer(fault=error)
        if is_change:
            self.recent.append((step or 0, request))
            if step is None:
                self.begin_episode()
        return Answer(copy.deepcopy(value) if is_savable(value) else value, is_change)

    def begin_episode(self) -> None:
        for _, change in self.recent:
            add_change(self._earlier, change)
        self.recent.clear()

    def state_dict(self) -> dict[str, Any] | None:
        if not self._earlier and not self.recent:
            return None
        originals = [(place, value) for place, value in self._originals.items() if is_savable(value)]
        return {"earlier": list(self._earlier), "recent": list(self.recent), "originals": originals}

    def rewind(self, saved: Mapping[str, Any] | None) -> list[Request]:
        """Bring the env to where the saved episode began. Returns those of its own changes that nothing saved names.

        It may have been changed already: by a hook's ``on_start``, or by the run itself if it is the user's instance.
        """
        saved = saved or {}
        earlier = [Request(*change) for change in saved.get("earlier", ())]
        self._owed = deque((step, Request(*change)) for step, change in saved.get("recent", ()))
        self.begin_episode()
        unsaved = unnamed_in(self._earlier, [*earlier, *(change for _, change in self._owed)])
        for place, value in [*reversed(self._originals.items()), *reversed(saved.get("originals", ()))]:
            with suppress(Exception):  # the env's code may have been edited
                self._access.set(place, copy.deepcopy(value) if is_savable(value) else value)
        self._earlier, self._originals = [], {}
        self.repeat(earlier)
        return unsaved

    def catch_up(self, step: float = math.inf) -> None:
        """After ``rewind``: make the saved episode's changes up to this step of it."""
        while self._owed and self._owed[0][0] <= step:
            at, change = self._owed.popleft()
            self.repeat([change], at)

    def repeat(self, changes: Iterable[Request], step: int | None = None) -> None:
        for change in changes:
            if fault := self.answer(change, step).fault:
                log.warning(f"An env goes on without envs.{change.kind}('{change.name}'): {brief_fault(fault)}.")

    def _perform(self, request: Request) -> tuple[Any, bool]:
        access = self._access
        place = access.find(request.name)
        arguments, keywords = copy.deepcopy((request.arguments, request.keywords))  # the env may go on to change them
        if request.kind == "find":
            return None, False
        if request.kind == "get":
            return _unless_method(access.get(place), request.name), False
        if request.kind == "set":
            old = _unless_method(access.get(place), request.name)
            self._originals.setdefault(place, copy.deepcopy(old) if is_savable(old) else old)
            access.set(place, *arguments)
            return None, True
        before, value, after = access.scan(), access.call(place, arguments, keywords), access.scan()
        for place, old in (before or {}).items():
            if after and after.get(place) != old and access.holds(place):
                self._originals.setdefault(place, pickle.loads(old))
        return value, True  # no scan sees all that a method may change


class Journals:
    """Those of a simulator's ``count`` envs, which has an access for each of them, one for all, or none."""

    def __init__(self, accesses: Sequence[Access], count: int) -> None:
        self._journals, self._count = list(map(Journal, accesses)), count

    def reach(self, requests: Sequence[Request]) -> list[Answer]:
        if len(self._journals) == len(requests):
            return list(map(Journal.answer, self._journals, requests))
        if not self._journals:
            refusal = "envs.call, get and set cannot reach compiled envs, such as envpool's. Set env.kwargs instead."
        elif any(request is not requests[0] for request in requests):
            refusal = "This vector env has one set of attributes for all its envs. Set one value, such as an array."
        else:
            return [self._journals[0].answer(requests[0])] * len(requests)
        return [Answer(fault=InputError(refusal))] * len(requests)

    def restore_changes(self, changes: Sequence[Sequence[Request]]) -> None:
        for journal, own in zip(self._journals, changes, strict=False):
            journal.rewind({"earlier": own})

    def state_dict(self) -> list[Any]:
        """An entry for each env."""
        changes = [journal.state_dict() for journal in self._journals]
        return changes + [None] * (self._count - len(changes))

    def load_state_dict(self, states: Sequence[Any], is_new: bool) -> None:
        """Envs that are new, and so have not been stepped, keep what a hook has set up in them."""
        for journal, state in zip(self._journals, states, strict=False):
            unsaved = journal.rewind(state)
            journal.repeat(unsaved if is_new else ())


def add_change(changes: list[Request], change: Request) -> None:
    """A ``set`` takes the place of the last one of its name, unless a call has come between them."""
    for place in reversed(range(len(changes))) if change.kind == "set" else ():
        if changes[place].kind != "set":
            break
        if changes[place].name == change.name:
            del changes[place]
            break
    changes.append(change)
    if len(changes) == _MANY_CHANGES and change.kind == "call":
        log.warning(
            f"Every checkpoint holds all {_MANY_CHANGES:,} uses of envs.call so far, and a resume repeats them. "
            "Call less often, or use envs.set and envs.get."
        )


def unnamed_in(own: Sequence[Request], saved: Sequence[Request]) -> list[Request]:
    """What a hook sets up at the start replaces nothing that was saved. But a new hook's changes are not lost."""
    names = {change.name for change in saved}
    return [change for change in own if change.name not in names]


def is_savable(value: Any) -> bool:
    """Whether a checkpoint gives it back as it was."""
    if type(value) in (list, tuple, deque):
        return all(map(is_savable, value))
    if type(value) is dict:
        return all(map(is_savable, value.items()))
    return isinstance(value, Tensor) or (is_plain(value) and not isinstance(value, Enum))


def _unless_method(value: Any, name: str) -> Any:
    if getattr(value, "__self__", None) is not None and callable(value):
        raise InputError(f"The env's {name} is a method. Use envs.call('{name}').")
    return value
