"""Which Python code a step runs, and so which Python state it can have read or changed."""

import dis
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

from rltrain.runtime.garbage import collection_paused

_LIBRARIES = sys.stdlib_module_names | {"gymnasium", "numpy", "rltrain", "tensordict", "torch"}
_ANY_NAME = {"getattr", "vars", "globals", "__dict__", "attrgetter"}  # with these, code reaches names it does not spell


def is_users(module: object) -> bool:
    """Whether a module of this name is outside the libraries, which keep no state that bears on a step's results."""
    return _is_users_module(str(module))


@cache
def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in _LIBRARIES and not package.startswith("namedtuple_")  # where collections puts its own code


@dataclass
class Uses:
    """Code can reach only the attributes and variables that it names, whichever of its branches it takes."""

    names: set[str] = field(default_factory=set)  # in any code
    own_names: dict[str, str] = field(default_factory=dict)  # in the user's code, each with its file and line
    own_code: dict[CodeType, dict[str, Any]] = field(default_factory=dict)  # with its globals
    selves: dict[int, weakref.ref[Any]] = field(default_factory=dict)  # the objects whose methods that code is

    def __or__(self, other: "Uses") -> "Uses":
        selves = {key: one for key, one in (self.selves | other.selves).items() if one() is not None}
        return Uses(self.names | other.names, other.own_names | self.own_names, self.own_code | other.own_code, selves)

    @property
    def computes_names(self) -> bool:
        return not _ANY_NAME.isdisjoint(self.own_names)

    def may_reach(self, owner: object, name: str, own_only: bool = False) -> bool:
        if name in (self.own_names if own_only else self.names):
            return True
        return is_users(type(owner).__module__) and self.computes_names

    def where(self, path: str = "") -> str | None:
        """The user's line that names the last part of ``path``, or else the first of the user's code."""
        for name in reversed(re.findall(r"\w+", path)):
            if name in self.own_names:
                return self.own_names[name]
        return next((f"{code.co_filename}:{code.co_firstlineno}" for code in self.own_code), None)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note each Python function that is called in the block."""
        outer, own, alive = sys.gettrace(), dict[int, bool](), []  # by identity, since hashing code is slow

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            if (key := id(code := frame.f_code)) not in own:
                own[key] = self._note(code, frame.f_globals)
                alive.append(code)
            if own[key] and code.co_argcount:
                first = frame.f_locals.get(code.co_varnames[0])
                if code.co_varnames[0] == "self" or is_users(type(first).__module__):
                    with suppress(TypeError):  # not every object takes a weak reference
                        self.selves[id(first)] = weakref.ref(first)
            if outer is None:
                return None
            local = outer(frame, event, argument)  # a debugger, or a coverage tool, which puts itself back
            sys.settrace(on_call)
            return local

        with collection_paused():  # or its callbacks and the finalisers that it runs would pass for the step's own code
            sys.settrace(on_call)
            try:
                yield
            finally:
                sys.settrace(outer)

    def _note(self, code: CodeType, scope: dict[str, Any]) -> bool:
        """Returns whether it is the user's."""
        if not str(module := scope.get("__name__")).startswith(f"{__package__}."):
            self.names.update(code.co_names, (value for value in code.co_consts if isinstance(value, str)))
        if is_users(module):
            self.own_code[code], self.own_names = scope, _lines_of_names(code) | self.own_names
        return is_users(module)


@cache
def global_names(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME"))]


@cache
def _lines_of_names(code: CodeType) -> dict[str, str]:
    steps = [step for step in dis.get_instructions(code) if isinstance(step.argval, str) and "FAST" not in step.opname]
    lines = ((step.argval, step.positions and step.positions.lineno) for step in reversed(steps))
    return {name: f"{code.co_filename}:{line or code.co_firstlineno}" for name, line in lines}
