"""Rules for sums, extremes and statistics. lowering.py says what a rule is."""

import math
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import torch

from rltrain.runtime.instructions import INTEGERS, Builder, Rule, need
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


def _in_its_type(rule: Rule) -> Rule:
    """Have a rule compute in the type of its input."""

    @wraps(rule)
    def typed(b: Builder, out: Any, x: View, *args: Any, **kwargs: Any) -> None:
        need(x.dtype.is_floating_point)
        rule(b.typed(x.dtype), out, x, *args, **kwargs)

    return typed


def _widened(b: Builder, x: View) -> View:
    """In a type that the kernels reduce."""
    return b.cast(x, torch.int64 if x.dtype in INTEGERS else torch.float32 if x.dtype == torch.bool else x.dtype)


def _any_type(reduction: str, b: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False) -> None:
    wide = _widened(b, x)
    if wide.dtype == out.dtype or "arg" in reduction:
        reduce(reduction, b.typed(wide.dtype), out, wide, dims)
    else:
        b.copy(reduce(reduction, b.typed(wide.dtype), None, wide, dims), _with_dims_kept(out, x, dims))


def reduce(reduction: str, b: Builder, out: View | None, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    return b.reduce(reduction, x, _dims(x, dims), out)


def mean(b: Builder, out: View | None, x: View, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> View:
    total = reduce("sum", b, out, x, dims)
    return total if _count(x, dims) == 1 else b.map("div", total, _count(x, dims), out=total)


def _sum(b: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    if x.dtype == torch.bool and out.dtype != torch.bool:
        need(_count(x, dims) <= 2**24)  # float32 counts exactly this far
        b.map("copy", reduce("sum", b, None, b.map("copy", x), dims), out=_with_dims_kept(out, x, dims))
    else:
        _any_type("sum", b, out, b.cast(x, out.dtype), dims)


def _accumulator(b: Builder, x: View, dtype: torch.dtype) -> tuple[Builder, View]:
    """For a result of this type, x in the widest type of its kind, and a builder that computes in that."""
    need(dtype in INTEGERS or dtype in (torch.float32, torch.float64))
    b = b.typed(torch.float64 if dtype.is_floating_point else torch.int64)
    return b, b.cast(b.cast(x, dtype), b.dtype)


def _cumsum(b: Builder, out: View, x: View, dim: int, dtype: Any = None) -> None:
    b, x = _accumulator(b, x, out.dtype)
    b.copy(b.cumsum(x, dim), out)


def _prod(b: Builder, out: View, x: View, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> None:
    b, x = _accumulator(b, x, out.dtype)
    b.copy(reduce("prod", b, None, x, dim), _with_dims_kept(out, x, dim))


def _extreme(name: str, b: Builder, out: Any, x: View, dim: int | None = None, keepdim: bool = False) -> None:
    need(not isinstance(dim, View))
    values, indices = (out, None) if dim is None else out
    _any_type(f"a{name}", b, values, x, dim)
    if indices:
        _any_type(f"arg{name}", b, indices, x, dim)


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
    need(not isinstance(dims, torch.dtype))  # _foreach_norm has its dtype in that place
    if order == 2:
        b.map("sqrt", reduce("sum_squares", b, out, x, dims), out=out)
    else:
        need(order in (1, math.inf) and x.size)
        reduce("sum" if order == 1 else "amax", b, out, b.map("abs", x), dims)


def _all(b: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False) -> None:
    need(out.dtype == torch.bool and dims != [])
    _any_type("amin", b, out, b.cast(x, torch.bool), dims)


def _any(b: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False) -> None:
    need(out.dtype == torch.bool and dims != [])
    _any_type("sum", b, out, b.cast(x, torch.bool), dims)


def _logsumexp(b: Builder, out: View, x: View, dims: Dims, keepdim: bool = False) -> None:
    top = reduce("amax", b, None, x, dims)
    top = b.map("where", b.map("eq", b.map("abs", top), math.inf), 0, top)
    total = reduce("sum", b, None, b.map("exp", b.map("sub", x, top)), dims)
    b.map("add", b.map("log", total), top, out=_with_dims_kept(out, x, dims))


RULES: dict[str, Rule] = {
    **{name: partial(_any_type, name) for name in ("amax", "amin", "argmax", "argmin")},
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "sum": _sum,
    "cumsum": _cumsum,
    "prod": _prod,
    "count_nonzero": lambda b, out, x, dims=None: _sum(b, out, b.cast(x, torch.bool), dims),
    "mean": _in_its_type(mean),
    "var": _in_its_type(_var),
    "std": _in_its_type(_std),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _in_its_type(_norm)),
    "any": _any,
    "all": _all,
    "_is_all_true": _all,
    "logsumexp": _in_its_type(_logsumexp),
}
