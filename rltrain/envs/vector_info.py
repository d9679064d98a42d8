"""Reads a vector env's info: a value for each env under ``key``, and under ``_key`` which of the envs gave one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.core.frames import TERMINATED_WITHOUT_RESET
from rltrain.core.transfers import as_array, upload
from rltrain.transforms.arrays import MASK_KEY

FINAL_KEYS = ("final_obs", "final_observation")

_NOT_TO_LOG = (*FINAL_KEYS, "final_info", MASK_KEY, TERMINATED_WITHOUT_RESET)


def as_tensor(value: Any, device: torch.device) -> Tensor | None:
    """Without a copy where that can be. None if it is not numbers."""
    if type(value) is np.ndarray and value.dtype.kind in "bif" and value.flags.carray:  # as at almost every step
        value = torch.from_numpy(value)
    elif isinstance(value, Tensor):
        value = value.detach() if value.requires_grad else value
    else:
        try:
            array = as_array(list(value) if is_by_row(value) else value)
        except ValueError:  # its rows differ in shape
            return None
        if array.dtype.kind not in "biuf":
            return None
        if array.dtype.kind == "u" and array.itemsize > 1:  # torch can do little with these
            array = array.astype(np.int64)
        value = torch.from_numpy(array if array.flags.carray else array.copy())
    tensor: Tensor = value if value.device == device else upload(value, device)
    return tensor


def is_by_row(value: Any) -> bool:
    """Whether it holds a Python object for each env."""
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


def by_key(info: Any) -> Mapping[str, Any]:
    """Also from a dict for each env."""
    if isinstance(info, Mapping):
        return info
    rows = [row or {} for row in info]
    return {key: [row.get(key) for row in rows] for key in {key: None for row in rows for key in row}}


def where(rows: Tensor, chosen: Any, other: Any) -> Any:
    if not isinstance(chosen, Tensor):  # such as text, which a transform is yet to drop
        return [one if over else two for over, one, two in zip(rows.tolist(), chosen, other, strict=True)]
    return torch.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def read_info(info: Mapping[str, Any], count: int, device: torch.device, among: Tensor | None = None) -> dict[str, Any]:
    """What there is to log or to store, with its numbers as tensors of ``count`` rows. The rest is left as it is.

    Each value gets a mask of its own, also where only the dict that holds it has one, which is then ``among``.
    """
    values: dict[str, Any] = {}
    for key, value in info.items():
        if key in _NOT_TO_LOG or _is_mask(key, info):
            continue
        masks = [among, as_tensor(info[f"_{key}"], device) if f"_{key}" in info else None]
        if (is_by_row(value) or isinstance(value, tuple)) and len(value) == count:
            value, present = _stack(value)
            masks.append(as_tensor(present, device))
        known = [mask.reshape(count).bool() for mask in masks if mask is not None and mask.numel() == count]
        given = reduce(torch.logical_and, known) if known else None
        if isinstance(value, Mapping):
            value = read_info(value, count, device, given)
        elif (numbers := as_tensor(value, device)) is not None:
            value = numbers if numbers.shape[:1] == (count,) else numbers.expand(count, *numbers.shape)
        values |= {key: value} if given is None else {key: value, f"_{key}": given}
    return values


def with_final(info: dict[str, Any], final: dict[str, Any], ended: Tensor) -> dict[str, Any]:
    """Of two results of ``read_info``: ``final`` for the envs that ended, whose rows of ``info`` are from a reset."""
    merged: dict[str, Any] = {}
    for key in [key for key in info | final if not _is_mask(key, info | final)]:
        now, last = info.get(key), final.get(key)
        if isinstance(now, dict) or isinstance(last, dict):
            now, last = (each if isinstance(each, dict) else {} for each in (now, last))
            merged[key] = with_final(now, last, ended)
        elif isinstance(now, Tensor) and isinstance(last, Tensor) and now.shape == last.shape:
            merged[key] = where(ended, last, now)
        else:
            merged[key] = now if last is None else last
        goes_on, ends = (each.get(f"_{key}", key in each) for each in (info, final))
        merged[f"_{key}"] = (~ended & goes_on) | (ended & ends)
    return merged


def row_of_info(info: Mapping[str, Any], row: int) -> dict[str, Any]:
    """What one env gave, from a result of ``read_info``."""
    values = {}
    for key, value in info.items():
        if _is_mask(key, info) or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(value, Mapping):
            values[key] = row_of_info(value, row)
        else:
            has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            values[key] = value[row] if has_rows and row < len(value) else value
    return values


def _is_mask(key: Any, info: Mapping[str, Any]) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in info


def _stack(rows: Sequence[Any]) -> tuple[Any, list[bool]]:
    """One value for all, and which envs gave one. Beside numbers, anything else becomes NaN."""
    present = [row is not None for row in rows]
    if all(row is None or isinstance(row, Mapping) for row in rows):
        return by_key(rows) if any(present) else None, present
    numbers = [as_tensor(row, torch.device("cpu")) for row in rows]
    for first in (each for each in numbers if each is not None):
        fillers = torch.zeros_like(first), torch.full(first.shape, torch.nan, device="cpu")
        with suppress(RuntimeError):  # their shapes differ
            return torch.stack([fillers[p] if n is None else n for n, p in zip(numbers, present, strict=True)]), present
        break
    return rows, present
