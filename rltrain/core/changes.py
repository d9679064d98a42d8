"""Finds what hooks have changed in modules, such as ``loss.clip`` or a frozen layer, which no ``state_dict`` holds.

Checkpoints save these changes, ranks compare them, and workers apply them to their copies of the policy.
"""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

_SCALARS = (type(None), bool, int, float, str, np.number, np.bool_)
Values: TypeAlias = dict[tuple[str, str], Any]  # by the path of their owner and their name

_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def is_plain(value: Any, arrays: bool = True) -> bool:
    """Whether a checkpoint can hold it: scalars, arrays of numbers, and built-in containers of those."""
    if type(value) in (list, tuple, deque):
        return all(is_plain(item, arrays) for item in value)
    if type(value) is dict:
        return all(isinstance(key, str | int) and is_plain(item, arrays) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return arrays and value.dtype.kind in "biuf"
    return isinstance(value, _SCALARS)


class Changes:
    """Compares the plain attributes of ``roots`` and their submodules with those that they have at this moment."""

    def __init__(self, roots: Mapping[str, object], private: bool = False) -> None:
        self._roots, self._private = roots, private
        self._initial = copy.deepcopy(self.scan()[0])

    def scan(self) -> tuple[Values, Values]:
        """All plain attributes, and all tensors. Neither are copies."""
        plain: Values = {}
        tensors: Values = {}
        for path, owner in self._owners().items():
            held = {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}
            if isinstance(owner, nn.Module):
                held |= {**owner._parameters, **owner._buffers}
            for name, value in held.items():
                if isinstance(value, Tensor):
                    tensors[path, name] = value
                    if isinstance(value, nn.Parameter):
                        plain[f"{path}.{name}", "requires_grad"] = value.requires_grad
                elif (self._private or name[0] != "_") and is_plain(value, arrays=False):
                    plain[path, name] = value
        return plain, tensors

    def among(self, plain: Values) -> Values:
        """Those of a scan's attributes that are new or have changed."""
        return {key: value for key, value in plain.items() if self._initial.get(key, self) != value}

    def count_all(self) -> None:
        """From now on every attribute counts as changed, for parts whose config may not say all that was set."""
        self._initial = {}

    def apply(self, values: Values) -> list[str]:
        """Returns the names of those that have no owner here."""
        owners = self._owners() | {".".join(key): tensor for key, tensor in self.scan()[1].items()} if values else {}
        for (path, name), value in values.items():
            if path in owners:
                setattr(owners[path], name, value)
        return [".".join(key) for key in values if key[0] not in owners]

    def state_dict(self) -> Values:
        return self.among(self.scan()[0])

    def load_state_dict(self, state: Values) -> list[str]:
        # What is not saved had its initial value, even if a hook's on_start has just changed it again.
        undone = {key: copy.deepcopy(self._initial[key]) for key in self.state_dict() if key in self._initial}
        return self.apply(undone | state)

    def _owners(self) -> dict[str, object]:
        owners = dict(self._roots)
        for prefix, root in self._roots.items():
            if isinstance(root, nn.Module):
                owners |= dict(root.named_modules(prefix=prefix))
        return owners
