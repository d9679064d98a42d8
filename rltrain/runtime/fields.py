"""The words of memory that hold a tensor's address and `requires_grad`.

C compares them far faster than torch reports them. Torch does not publish their places, so an example is searched.
"""

from collections.abc import Callable
from ctypes import c_uint64
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_WORD = 8


class _Places(NamedTuple):
    """In bytes, from the start of the object that holds each."""

    impl: int  # in the Python object
    storage: int  # in the TensorImpl
    offset: int  # in the TensorImpl
    autograd: int  # in the TensorImpl
    data: int  # in the StorageImpl
    requires_grad: int  # in the AutogradMeta
    grad_fn: int  # in the AutogradMeta


def words_of(tensor: Tensor, with_requires_grad: bool) -> list[int]:
    """Addresses and their contents in turn, or none for a tensor that has to be asked.

    While the earlier words are unchanged, the memory of the next is still in use.
    """
    at = _places()
    if not at or type(tensor) not in (Tensor, torch.nn.Parameter):
        return []
    impl, storage = tensor._cdata, tensor.untyped_storage()._cdata
    # The two words after the data's address say who owns it, which a copy-on-write clone changes.
    owner = [storage + at.data + _WORD * word for word in range(3)]
    addresses = [id(tensor) + at.impl, impl + at.storage, impl + at.offset, *owner]
    if with_requires_grad:
        if not tensor.is_leaf or tensor._is_view():  # it depends on other tensors
            return []
        addresses.append(impl + at.autograd)
        if autograd := _read(impl + at.autograd):
            addresses += [autograd + at.requires_grad, autograd + at.grad_fn]
    return [number for address in addresses for number in (address, _read(address))]


def _read(address: int) -> int:
    return c_uint64.from_address(address).value


def _words(address: int, count: int) -> list[int]:
    return [_read(address + _WORD * word) for word in range(count)]


def _word_changed_by(address: int, action: Callable[[], object]) -> int:
    before = _words(address, 20)
    action()
    (changed,) = (word for word, now in enumerate(_words(address, 20)) if now != before[word])
    return changed


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _places() -> _Places | None:
    offset = 1237  # like no other number in it
    x = torch.zeros(2000, dtype=torch.float32, device="cpu")[offset:].detach()
    storage = x.untyped_storage()
    try:
        in_impl = _words(x._cdata, 20)
        storage_at = in_impl.index(storage._cdata)
        autograd_at = storage_at + 1
        if in_impl[autograd_at] or not (autograd := _read(x.requires_grad_()._cdata + _WORD * autograd_at)):
            return None
        flag_at = _word_changed_by(autograd, lambda: x.requires_grad_(False))
        grad_fn_at = _word_changed_by(autograd, lambda: x.add_(x.new_zeros((), requires_grad=True)))
        impl_at = _words(id(x), torch._C.TensorBase.__basicsize__ // _WORD).index(x._cdata)
        data_at = _words(storage._cdata, 4).index(storage.data_ptr())
        found = impl_at, storage_at, in_impl.index(offset), autograd_at, data_at, flag_at, grad_fn_at
    except ValueError:
        return None
    return _Places(*(_WORD * word for word in found))
