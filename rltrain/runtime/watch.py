"""Snapshots of Python state, to notice when it changes and to put it back."""

import gc
import logging
import pickle
import random
import re
import struct
import sys
import weakref
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import _lru_cache_wrapper, partial
from itertools import chain, zip_longest
from operator import attrgetter, methodcaller
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.runtime import _native
from rltrain.runtime.fields import words_of
from rltrain.runtime.uses import Uses, global_names, is_users

_VALUES = (
    *(type(None), int, float, complex, str, bytes, range, slice, PurePath),
    *(np.number, np.bool_, np.datetime64, torch.dtype, torch.device),
)
_CONTAINERS = (list, set, deque)
_REGISTRIES = (dict, OrderedDict, set)
_WATCHED_BY_CONTENTS = (*_VALUES, *_CONTAINERS, tuple, dict, np.ndarray)
_STATELESS = (
    *(type(...), type(int.__add__), type(str.join), type(FunctionType.__code__), MemberDescriptorType),
    type(vars(namedtuple("Any", "field"))["field"]),  # what reads a field of a named tuple
    *(frozenset, re.Pattern, logging.Logger, np.dtype, np.ufunc),
    *(torch.finfo, torch.iinfo, torch.layout, torch.memory_format, torch.jit.ScriptFunction),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
# Kinds that only hold other objects, with the attributes that lead to those.
_HOLDERS: dict[Any, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    MethodType: ("__self__", "__func__"),
    BuiltinFunctionType | MethodWrapperType: ("__self__",),
    staticmethod | classmethod: ("__func__",),
    property: ("fget",),
}
_STREAMS: dict[type, tuple[str, str]] = {
    random.Random: ("getstate", "setstate"),
    np.random.RandomState: ("get_state", "set_state"),
    np.random.BitGenerator: ("__getstate__", "__setstate__"),
}
# Comparing more before each call would take longer than a small step.
_MOST_UNWATCHED_ITEMS, _MOST_ARRAY_BYTES = 10_000, 1 << 16

_NONE = (type(None), "None")

Parts = Iterable[tuple[str, Any]]


class Snapshot:
    """The Python state that a step depends on, except tensors' values.

    That is all that can be reached from ``roots``, and whatever else the user's code in ``uses`` names: globals,
    closures and attributes of classes. ``unvouched`` describes the first thing that the step can reach and whose state
    cannot be seen. Settings that are ``live`` may take any number. ``streams`` adds random generators, which is slow.
    """

    def __init__(
        self,
        roots: Iterable[object],
        function: object,
        uses: Uses,
        live: Collection[tuple[int, str]] = (),
        streams: bool = False,
    ) -> None:
        self.generators: list[torch.Generator] = []
        self.unvouched: tuple[str, str] | None = None  # its path and its kind
        self._uses, self._live, self._streams = uses, live, streams
        self._facts: list[Any] = []  # in the form that csrc/unchanged.h checks
        self._words: list[int] = []  # more of them, about the memory of tensors
        self._values: dict[str, Any] = {}  # by path, for the slow and exact comparison
        self._restorers: list[Callable[[], object]] = []
        self._seen: dict[int, tuple[object, str]] = {}  # with its first path; holding it keeps its id from being reused
        self._settings: list[tuple[int, int]] = []  # of the live ones: their dict's fact, and their place in it
        self._unnamed: list[tuple[str, Any]] = []
        self._reachable = True
        for root in roots:
            self.include(type(root).__name__, root)
        for path, value in self._outside(function):
            self._visit(path, value, whole=False)
        # Last, so that an object with two paths counts as reachable if one of them is.
        self._reachable = False
        for path, value in self._unnamed:
            self._visit(path, value, whole=True)
        if streams:
            self._stream("Python's random module", random, *_STREAMS[random.Random])
            self._stream("numpy.random", np.random, *_STREAMS[np.random.RandomState])

    def include(self, path: str, root: object) -> None:
        if id(root) not in self._seen:
            self._visit(path, root, whole=True)

    def checker(self) -> Callable[[], bool]:
        """A very cheap test that nothing has changed. When it fails, `first_difference` has the last word."""
        words = struct.pack(f"{len(self._words)}Q", *self._words)
        facts = (*self._facts, _native.same_words, (words, self._seen), True)
        return partial(_native.unchanged, facts, bytearray(len(facts) // 3 * 8))

    def accept_live_settings(self) -> None:
        """A checker that is made after this takes their present values for the right ones."""
        for fact, place in self._settings:
            attributes, entries = self._facts[fact + 1 : fact + 3]
            if (now := attributes.get(entries[place])) is not entries[place + 1] and _is_number(now):
                self._facts[fact + 2] = (*entries[: place + 1], now, *entries[place + 2 :])

    def first_difference(self, later: "Snapshot") -> str | None:
        """The path of something that has changed, appeared, gone or moved."""
        for then, now in zip_longest(self._values.items(), later._values.items(), fillvalue=("", None)):
            if then != now:
                return now[0] if now[0] and now[0] not in self._values else then[0]
        return None

    def only_adds_to(self, earlier: "Snapshot") -> bool:
        """Whether all that differs is new entries, and values where there was None."""
        return all(then in (_NONE, self._values.get(path)) for path, then in earlier._values.items())

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def probe(self, path: str, getter: Callable[[Any], Any], subject: object, checked: bool = True) -> None:
        """Also watch what `getter(subject)` returns. Unless ``checked``, the checker has another way to see it."""
        answer = getter(subject)
        if checked:
            self._facts += [getter, subject, answer]
        self._note(path, answer)

    def _note(self, path: str, value: object) -> None:
        while path in self._values:  # two roots of one type, say
            path += "'"
        self._values[path] = value

    def _outside(self, function: object) -> Parts:
        yield "the step", function
        for code, scope in self._uses.own_code.items():
            for name in dict.fromkeys(global_names(code)):
                yield name, self._entry(scope, name)
                if is_users(name):  # it may be imported inside the function
                    yield name, sys.modules.get(name)
            if "globals" in code.co_names:
                yield from ((name[1:], item) for name, item in self._named_entries(scope, self._uses.own_names))
        yield from ((type(one).__name__, one) for each in self._uses.selves.values() if (one := each()) is not None)

    def _visit(self, path: str, value: Any, whole: bool) -> None:
        """Unless ``whole``, only those of an object's attributes are followed that the user's code names."""
        if type(value) in _REGISTRIES and not value and id(value) not in self._seen:  # most of what a module holds
            self._note(path, (set, 0) if type(value) is set else type(value))
            self._seen[id(value)] = (value, path)
            self._facts += [None, value, ()]
            self._restorers.append(value.clear)
            return
        if isinstance(value, _VALUES):
            self._note(path, (type(value), repr(value)))  # by repr, NaN equals itself
            if not is_users(type(value).__module__):
                return
        # A container stands for its items, so an equal one may replace it. Anything else must be the same object.
        elif isinstance(value, (tuple, *_CONTAINERS)):
            self._note(path, (type(value), len(value)))
        else:
            self._note(path, type(value) if isinstance(value, dict) or is_dataclass(type(value)) else id(value))
        if id(value) in self._seen and not isinstance(value, tuple):
            self._note(f"{path} ", self._seen[id(value)][1])
            return
        self._seen[id(value)] = (value, path)
        if isinstance(value, (tuple, dict, *_CONTAINERS)) and not whole and len(value) > _MOST_UNWATCHED_ITEMS:
            self._doubt(path, value)
        elif (parts := self._parts_of_code(value)) is not None:
            for step, item in parts if self._reachable else ():
                self._visit(path + step, item, whole=False)
        else:
            whole = whole or isinstance(value, torch.nn.Module)  # torch's own code reads the rest of a module
            parts = self._parts(path, value, whole)
            if is_users(type(value).__module__):
                self.probe(f"{path}.__class__", type, value)
                if isinstance(value, _WATCHED_BY_CONTENTS):  # a subclass has attributes too
                    parts = chain(parts, self._attributes(path, value, whole=False))
            for step, item in parts:
                self._visit(path + step, item, whole)
            if is_users(type(value).__module__) or len(type(value).__mro__) > 2:
                self._visit_classes(type(value))

    def _visit_classes(self, kind: type) -> None:
        for base in kind.__mro__:
            if is_users(base.__module__) and id(base) not in self._seen and self._reachable:
                self._visit(base.__name__, base, whole=False)

    def _parts_of_code(self, value: Any) -> Parts | None:
        """What a function, a class or a module holds. None for any other value."""
        for kind, names in _HOLDERS.items():
            if isinstance(value, kind):
                return [(f".{name}", getattr(value, name)) for name in names]
        if isinstance(value, FunctionType):
            return self._variables(value)
        if isinstance(value, type):
            return self._class_attributes(value)
        if isinstance(value, ModuleType):
            return self._named_entries(vars(value), self._uses.own_names) if is_users(value.__name__) else ()
        if isinstance(value, _lru_cache_wrapper):
            return self._cached(value) if is_users(value.__module__) else ()
        if isinstance(value, weakref.ref):
            return [("()", value())]
        return () if isinstance(value, _STATELESS) else None

    def _variables(self, function: FunctionType) -> Parts:
        if function.__code__ in self._uses.own_code:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # not assigned yet
                    yield f".{name}", self._follow(attrgetter("cell_contents"), _setter("cell_contents"), cell)
            yield from [(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]
        if is_users(function.__module__):  # a decorator of torch's gives its function the user's module
            yield from self._named_entries(vars(function), {"__wrapped__", *self._uses.own_names})

    def _class_attributes(self, kind: type) -> Parts:
        self._visit_classes(kind)
        if is_users(kind.__module__):
            for name in self._reached(vars(kind), self._uses.names):
                yield f".{name}", self._follow(lambda kind, name=name: vars(kind)[name], _setter(name), kind)  # type: ignore[misc]

    def _cached(self, function: Any) -> Parts:
        """What a cache of functools holds, which it shows only to the garbage collector. It may gain entries."""
        held = [each for each in gc.get_referents(function) if each is not vars(function)]
        end, table = [(place, each) for place, each in enumerate(held) if type(each) is dict][-1]
        for key, entry in table.items():
            self._facts += [table.get, key, entry]
        # The table of a cache with a limit holds links, whose keys and results are listed before it.
        results = table.values() if function.cache_info().maxsize is None else held[:end]
        return [(f"(<{id(result)}>)", result) for result in sorted(results, key=id)]

    def _parts(self, path: str, value: Any, whole: bool) -> Parts:
        """Watch one object's own state, and list what it holds."""
        if isinstance(value, Tensor):
            return self._tensor(path, value)
        if isinstance(value, _VALUES):
            return ()
        if isinstance(value, tuple):
            return ((f"[{index}]", item) for index, item in enumerate(value))
        if isinstance(value, _CONTAINERS):
            items = tuple(value)
            self._facts += [None, value, items]
            self._restorers.append(partial(_refill, value, items))
            return ((f"[{index}]", item) for index, item in enumerate(items))
        if isinstance(value, dict):
            return ((f"[{_label(key)}]", item) for key, item in self._entries(value))
        if isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, np.ndarray) and value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
            if self._reachable:
                self.probe(path, _contents, value)
                self._restorers += [partial(np.copyto, value, value.copy())] * value.flags.writeable
        elif isinstance(value, np.random.Generator):
            return [("", value.bit_generator)]
        elif isinstance(value, tuple(_STREAMS)) and not isinstance(value, random.SystemRandom):
            self._stream(path, value, *next(names for kind, names in _STREAMS.items() if isinstance(value, kind)))
        else:
            if _hides_state(type(value)):
                self._doubt(path, value)
            return self._attributes(path, value, whole)
        return ()

    def _tensor(self, path: str, tensor: Tensor) -> Parts:
        if torch.nn.parameter.is_lazy(tensor):
            self.probe(path, type, tensor)
            return
        learns = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        words: list[int] = []
        with suppress(RuntimeError):  # a sparse tensor has no address
            tensor.data_ptr()  # first, since it gives a copy-on-write tensor memory of its own
            words = words_of(tensor, learns)
            self.probe(f"{path}.data", Tensor.data_ptr, tensor, checked=not words)
        self._words += words
        if learns:
            self.probe(f"{path}.requires_grad", attrgetter("requires_grad"), tensor, checked=not words)
            if tensor.is_leaf and not {"backward", "grad"}.isdisjoint(self._uses.own_names):
                yield ".grad", self._follow(attrgetter("grad"), _setter("grad"), tensor)
        if self._uses.own_code:  # no library reads the attributes that a user gives a tensor
            yield from ((f".{name}", item) for name, item in self._entries(vars(tensor)))

    def _attributes(self, path: str, owner: object, whole: bool) -> Parts:
        attributes, reaches = getattr(owner, "__dict__", None), partial(self._uses.may_reach, owner, own_only=not whole)
        found: list[tuple[str, Any]] = []
        if isinstance(attributes, dict) and "_tensordict" in attributes:  # the rest of a TensorDict is caches
            yield "", attributes["_tensordict"]
        elif isinstance(attributes, dict) and whole:
            fact = len(self._facts)
            for place, (name, item) in enumerate(self._entries(attributes)):
                if (id(owner), name) in self._live and _is_number(item):
                    self._settings.append((fact, 2 * place))
                else:
                    found.append((name, item))
        elif isinstance(attributes, dict):  # one by one, since others may change with every call
            later = self._uses.own_names if is_users(type(owner).__module__) else {}  # it may gain any of them
            found = [(name, self._entry(attributes, name)) for name in filter(reaches, {**later, **attributes})]
        for slot in _slots(type(owner)):
            with suppress(AttributeError):
                if whole or reaches(slot.__name__):
                    found.append((slot.__name__, self._follow(slot.__get__, slot.__set__, owner)))
        for name, item in found:
            if self._reachable and not reaches(name) and not isinstance(item, _VALUES):
                self._unnamed.append((f"{path}.{name}", item))
            else:
                yield f".{name}", item

    def _named_entries(self, scope: dict[str, Any], names: Collection[str]) -> Parts:
        return [(f".{name}", self._entry(scope, name)) for name in self._reached(scope, names)]

    def _reached(self, scope: Mapping[str, Any], names: Collection[str]) -> Iterator[str]:
        """Those names of a class, a function or a module that the step may use."""
        self._facts += [len, scope, len(scope)]  # a new one may hide another, or take the place of a default
        for name, item in list(scope.items()):
            if name.startswith("__") and name not in ("__call__", "__wrapped__"):  # an operator calls it unnamed
                if isinstance(item, FunctionType) and item.__code__ in self._uses.own_code:
                    yield name
            elif name in names or (isinstance(item, _VALUES) and self._uses.computes_names):
                yield name

    def _entry(self, scope: dict[str, Any], name: str) -> Any:
        put = partial(_put, name) if name in scope else lambda scope, _: scope.pop(name, None)
        return self._follow(methodcaller("get", name), put, scope)

    def _entries(self, mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
        entries = list(dict.items(mapping))
        self._facts += [None, mapping, tuple(chain.from_iterable(entries))]
        if isinstance(mapping, OrderedDict) and len(entries) > 1:  # it keeps its order apart from its entries
            entries = list(OrderedDict.items(mapping))
            self._facts += [None, OrderedDict.keys(mapping), tuple(key for key, _ in entries)]
        self._restorers.append(partial(_refill, mapping, dict(entries)))
        return entries

    def _follow(self, getter: Callable[[Any], Any], setter: Callable[[Any, Any], Any], owner: object) -> Any:
        value = getter(owner)
        self._facts += [getter, owner, value]
        self._restorers.append(partial(setter, owner, value))
        return value

    def _stream(self, path: str, stream: object, get_state: str, set_state: str) -> None:
        if self._streams:
            self.probe(f"the state of {path}", lambda one: pickle.dumps(getattr(one, get_state)()).hex(), stream)
            self._restorers.append(partial(getattr(stream, set_state), getattr(stream, get_state)()))

    def _doubt(self, path: str, value: object) -> None:
        if self._reachable and self.unvouched is None:
            size = "large " * isinstance(value, (np.ndarray, tuple, dict, *_CONTAINERS))
            self.unvouched = path, f"{size}{type(value).__name__}"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _contents(array: np.ndarray) -> str:
    return array.tobytes().decode("latin-1")  # C compares text by value


def _label(key: object) -> str:
    return repr(key) if isinstance(key, _VALUES) else f"<{hash(key)}>"  # the repr of a tensor would show its values


def _setter(name: str) -> Callable[[object, object], None]:
    return lambda owner, value: setattr(owner, name, value)


def _put(name: str, scope: dict[str, Any], value: object) -> None:
    scope[name] = value


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _slots(kind: type) -> list[MemberDescriptorType]:
    owners = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [member for base in owners for member in vars(base).values() if isinstance(member, MemberDescriptorType)]


def _hides_state(kind: type) -> bool:
    """Whether its instances have room for more than their attributes, as those of a class that is written in C do."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    size = object.__basicsize__ + struct.calcsize("P") * pointers
    return kind.__basicsize__ > size or issubclass(kind, random.SystemRandom)
