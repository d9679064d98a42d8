"""Rules for sums, extremes and statistics. lowering.py says what a rule is."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from rltrain.runtime.instructions import Builder, Rule, need
from rltrain.runtime.views import View

Dims = int | Sequence[int] | None  # as in ATen, none or an empty list means all


def _dims(x: View, dims: Dims) -> list[int]:
    if dims is None or dims == [] or not x.shape:
        return list(range(len(x.shape)))
    return sorted(dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims))


def _count(x: View, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in _dims(x, dims))


def _with_dims_kept(out: View, x: View, dims: Dims) -> View:
    if len(out.shape) < len(x.shape):
        for dim in _dims(x, dims):
            out = out.unsqueeze(dim)
    return out


def reduce(reduction: str, b: Builder, out: View | None, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    return b.reduce(reduction, x, _dims(x, dims), out)


def mean(b: Builder, out: View | None, x: View, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    total = reduce("sum", b, out, x, dims)
    return total if _count(x, dims) == 1 else b.map("div", total, _count(x, dims), out=total)


def _sum(b: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    if x.dtype == torch.bool:
        need(_count(x, dims) <= 2**24)  # float32 counts exactly this far
        b.map("copy", reduce("sum", b, None, b.map("copy", x), dims), out=_with_dims_kept(out, x, dims))
    else:
        reduce("sum", b, out, x, dims)


def _extreme(name: str, b: Builder, out: Any, x: View, dim: int | None = None, keepdim: bool = False) -> None:
    need(not isinstance(dim, View))
    values, indices = (out, None) if dim is None else out
    reduce(f"a{name}", b, values, x, dim)
    if indices:
        reduce(f"arg{name}", b, indices, x, dim)


def _var(b: Builder, out: View, x: View, dims: Dims = None, *, correction: Any = None, keepdim: bool = False) -> None:
    deviations = b.map("sub", x, mean(b, None, x, dims))
    # Centred again, since the mean's rounding error would count as spread.
    reduce("sum_squares", b, out, b.map("sub", deviations, mean(b, None, deviations, dims)), dims)
    b.map("div", out, max(0, _count(x, dims) - (1 if correction is None else correction)), out=out)


def _std(b: Builder, out: View, x: View, dims: Dims = None, *, correction: Any = None, keepdim: bool = False) -> None:
    _var(b, out, x, dims, correction=correction)
    b.map("sqrt", out, out=out)


def _norm(
    b: Builder, out: View, x: View, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> None:
    need(order == 2 and not isinstance(dims, torch.dtype))  # _foreach_norm has its dtype in that place
    b.map("sqrt", reduce("sum_squares", b, out, x, dims), out=out)


def _all(b: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False) -> None:
    need(x.dtype == out.dtype == torch.bool and dims != [])
    b.map("copy", reduce("amin", b, None, b.map("copy", x), dims), out=_with_dims_kept(out, x, dims))


def _logsumexp(b: Builder, out: View, x: View, dims: Dims, keepdim: bool = False) -> None:
    top = reduce("amax", b, None, x, dims)
    top = b.map("where", b.map("eq", b.map("abs", top), math.inf), 0, top)
    total = reduce("sum", b, None, b.map("exp", b.map("sub", x, top)), dims)
    b.map("add", b.map("log", total), top, out=_with_dims_kept(out, x, dims))


RULES: dict[str, Rule] = {
    **{name: partial(reduce, name) for name in ("amax", "amin", "argmax", "argmin")},
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "sum": _sum,
    "mean": mean,
    "var": _var,
    "std": _std,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "all": _all,
    "_is_all_true": _all,
    "logsumexp": _logsumexp,
}
