"""Rules for arithmetic, comparisons and logic. lowering.py says what a rule is."""

import math
from functools import partial, reduce, wraps
from typing import Any

import torch

from rltrain.runtime.instructions import INTEGERS, READABLE, Builder, Rule, Value, constant, need
from rltrain.runtime.trace import instances_in
from rltrain.runtime.views import View


def _dtypes(*values: Any) -> set[torch.dtype]:
    return {view.dtype for view in instances_in(values, View)}


def _common_type(*values: Any) -> torch.dtype:
    """What torch computes in. A tensor without dimensions, and then a number, counts only if it is of a higher kind."""
    views = instances_in(values, View)
    numbers = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype(), complex: torch.complex64}
    tiers = [x.dtype for x in views if x.shape], [x.dtype for x in views if not x.shape]
    common = torch.bool
    for tier in (*tiers, [dtype for kind, dtype in numbers.items() if kind in map(type, values)]):
        if not torch.can_cast(dtype := reduce(torch.promote_types, tier, torch.bool), common):
            common = dtype
    return common


def _as(b: Builder, dtype: torch.dtype, value: Any) -> Any:
    """An operand as torch converts it. The kernels themselves convert on reading, unless that has to lose bits."""
    need(not isinstance(value, View) or value.dtype in READABLE)
    narrows = isinstance(value, View) and dtype in INTEGERS and value.dtype.itemsize > dtype.itemsize
    return b.cast(value, dtype) if narrows else value


def _in_its_type(rule: Rule) -> Rule:
    """Have a rule compute in the type that torch computes in, or in float32 where that loses nothing."""

    @wraps(rule)
    def typed(b: Builder, out: View, *args: Any, **kwargs: Any) -> None:
        dtypes = _dtypes(out, args, kwargs)
        if dtypes == {torch.bool} or (out.dtype == torch.float32 and torch.float64 not in dtypes):
            rule(b, out, *args, **kwargs)
            return
        dtype = _common_type(*args)
        if out.dtype.is_floating_point and not dtype.is_floating_point:  # as for a quotient or a sine of integers
            need(out.dtype == torch.get_default_dtype())
            dtype = out.dtype
        need(torch.can_cast(dtype, out.dtype) and out.dtype.itemsize <= dtype.itemsize)
        result = out if out.dtype == dtype else b.temporary(out.shape, dtype)
        rule(b.typed(dtype), result, *(_as(b, dtype, arg) for arg in args), **kwargs)
        b.copy(result, out)

    return typed


def _in_doubles(function: str, b: Builder, out: View | None, *inputs: Value) -> View:
    """For a rare function, which the C library computes one element at a time."""
    need(b.dtype.is_floating_point)
    as_torch_has_them = [x if isinstance(x, View) else constant(x, b.dtype) for x in inputs]
    return b.typed(torch.float64).map(function, *as_torch_has_them, out=out)


def _direct(function: str) -> Rule:
    return lambda b, out, *inputs: b.map(function, *inputs, out=out)


def _add(b: Builder, out: View, x: Value, y: Value, alpha: float = 1) -> None:
    if alpha in (1, -1):
        b.map("add" if alpha == 1 else "sub", x, y, out=out)
    else:
        b.map("add_product", x, y, alpha, out=out)


def _div(b: Builder, out: View, x: Value, y: Value, rounding_mode: str | None = None) -> None:
    if rounding_mode is None:
        b.map("div", x, y, out=out)
    else:
        _divide(f"{rounding_mode}_divide", b, out, x, y)


def _divide(function: str, b: Builder, out: View, x: Value, y: Value) -> None:
    """A whole quotient or a remainder."""
    need(_common_type(x, y) == b.dtype)
    if b.dtype in INTEGERS:
        message = f"ZeroDivisionError ({b.where})"
        b.map(function, x, y, out=out, error=lambda _: RuntimeError(message))
    elif function == "trunc_divide":
        b.map("trunc", b.map("div", x, y), out=out)
    elif function == "floor_divide" and b.dtype == torch.float64:  # as floored_quotient does in csrc/maths.h
        left = b.map("fmod", x, y)
        signs_differ = b.map("lt", b.map("mul", b.map("sign", left), y), 0)
        whole = b.map("round", b.map("sub", b.map("div", b.map("sub", x, left), y), signs_differ))
        b.map("where", b.map("eq", y, 0), b.map("div", x, y), whole, out=out)
    else:
        b.map(function, x, y, out=out)


def _round(function: str, b: Builder, out: View, x: View) -> None:
    b.map("copy" if b.dtype in INTEGERS else function, x, out=out)


def _pow(b: Builder, out: View | None, x: Value, exponent: Value) -> View:
    if exponent in (-0.5, -1, -2) and not isinstance(exponent, View):
        return b.map("div", 1, _pow(b, None, x, -exponent), out=out)
    if exponent in (2, 3):
        return b.map("mul", x if exponent == 2 else b.map("mul", x, x), x, out=out)
    if exponent not in (0, 0.5, 1):
        return _in_doubles("pow", b, out, x, exponent)
    return b.map("sqrt" if exponent == 0.5 else "copy", x if exponent else 1, out=out)


def _clamp(b: Builder, out: View, x: View, low: Value | None = None, high: Value | None = None) -> None:
    least, most = (torch.iinfo(b.dtype).min, torch.iinfo(b.dtype).max) if b.dtype in INTEGERS else (-math.inf, math.inf)
    b.map("clamp", x, least if low is None else low, most if high is None else high, out=out)


def _nan_to_num(
    b: Builder, out: View, x: View, nan: float | None = None, high: float | None = None, low: float | None = None
) -> None:
    need(x.dtype == b.dtype and x.dtype.is_floating_point)
    most = torch.finfo(x.dtype).max
    finite = b.map("where", b.map("eq", x, math.inf), most if high is None else high, x)
    finite = b.map("where", b.map("eq", x, -math.inf), -most if low is None else low, finite)
    b.map("where", b.map("ne", x, x), 0 if nan is None else nan, finite, out=out)


def _threshold_backward(b: Builder, out: View, grad: View, x: View, threshold: float) -> None:
    need(threshold == 0)
    b.map("relu_backward", grad, x, out=out)


def _leaky_relu_backward(b: Builder, out: View, grad: View, x: View, slope: float, is_result: bool = False) -> None:
    b.map("leaky_relu_backward", grad, x, slope, out=out)


def _elu(b: Builder, out: View, x: View, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> None:
    need(scale == input_scale == 1)
    b.map("elu", x, alpha, out=out)


def _elu_backward(
    b: Builder, out: View, grad: View, alpha: float, scale: float, input_scale: float, is_result: bool, x: View
) -> None:
    need(scale == input_scale == 1 and not is_result)
    b.map("elu_backward", grad, x, alpha, out=out)


def _gelu(function: str, b: Builder, out: View, *inputs: View, approximate: str = "none") -> None:
    need(approximate == "none")
    b.map(function, *inputs, out=out)


def _softplus_backward(b: Builder, out: View, grad: View, x: View, beta: float, threshold: float) -> None:
    b.map("softplus_backward", grad, x if beta == 1 else b.map("mul", x, beta), threshold, out=out)


def _compare(function: str, b: Builder, out: View, x: Value, y: Value) -> None:
    dtype = _common_type(x, y)
    b.typed(dtype).map(function, _as(b, dtype, x), _as(b, dtype, y), out=out)


def _isinf(b: Builder, out: View, x: View) -> None:
    need(x.dtype.is_floating_point)
    b = b.typed(x.dtype)
    b.map("eq", b.map("abs", x), math.inf, out=out)


def _bucketize(b: Builder, out: View, x: View, edges: View, out_int32: bool = False, right: bool = False) -> None:
    """Counts the edges that x has not passed, so that a NaN comes last."""
    need(len(edges.shape) == 1 and edges.size <= 256 and x.dtype == edges.dtype)
    ahead = b.temporary((*x.shape, edges.size))
    _compare("lt" if right else "le", b, ahead, x.unsqueeze(len(x.shape)), edges)
    b.copy(b.map("sub", edges.size, b.reduce("sum", ahead, [len(x.shape)])).select(-1, 0), out)


def _cross(b: Builder, out: View, x: View, y: View, dim: int = -1) -> None:
    need(not out.overlaps(x) and not out.overlaps(y))
    for axis in range(3):
        (x1, x2), (y1, y2) = ([each.select(dim, (axis + step) % 3) for step in (1, 2)] for each in (x, y))
        b.map("sub", b.map("mul", x1, y2), b.map("mul", x2, y1), out=out.select(dim, axis))


def _logical(function: str, b: Builder, out: View, *inputs: View) -> None:
    truths: list[Value] = [b.cast(x, torch.bool) for x in inputs]
    b.map(function, *(*truths, 0)[:2], out=out)


def _bitwise(function: str, b: Builder, out: View, *inputs: Value) -> None:
    if (dtype := _common_type(*inputs)) == torch.bool:
        b.map({"xor": "ne", "not": "eq"}.get(function, function), *(*inputs, 0)[:2], out=out)
    else:
        need(dtype == out.dtype)
        b.typed(dtype).map(function, *(_as(b, dtype, x) for x in inputs), out=out)


def _assert_valid(b: Builder, out: None, condition: View) -> None:
    message = f"A check failed, such as a distribution's of its arguments ({b.where}). runtime=eager says more."
    b.require(condition, lambda _: ValueError(message))


_SAME_IN_C = (
    *("mul", "neg", "abs", "sign", "minimum", "maximum", "lerp", "where", "sqrt", "exp", "log", "log1p"),
    *("relu", "tanh", "tanh_backward", "sigmoid", "sigmoid_backward", "silu", "silu_backward"),
    *("sin", "cos", "tan", "asin", "acos", "atan2"),
)

_ARITHMETIC: dict[str, Rule] = {
    **{name: _direct(name) for name in _SAME_IN_C},
    "atan": lambda b, out, x: b.map("atan2", x, 1, out=out),
    **{
        name: partial(_in_doubles, name) for name in ("expm1", "log2", "log10", "sinh", "cosh", "atanh", "erf", "hypot")
    },
    **{name: partial(_round, name) for name in ("floor", "ceil", "round", "trunc")},
    **{name: partial(_divide, name) for name in ("floor_divide", "remainder", "fmod")},
    "linalg_cross": _cross,
    "nan_to_num": _nan_to_num,
    "add": _add,
    "sub": lambda b, out, x, y, alpha=1: _add(b, out, x, y, -alpha),
    "rsub": lambda b, out, x, y, alpha=1: _add(b, out, y, x, -alpha),
    "div": _div,
    "addcmul": lambda b, out, x, y, z, value=1: b.map("add_product", x, b.map("mul", y, value), z, out=out),
    "addcdiv": lambda b, out, x, y, z, value=1: b.map("add", x, b.map("div", b.map("mul", y, value), z), out=out),
    "pow": _pow,
    "reciprocal": lambda b, out, x: b.map("div", 1, x, out=out),
    "rsqrt": lambda b, out, x: _pow(b, out, x, -0.5),
    "sgn": _direct("sign"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "hardtanh": lambda b, out, x, low=-1, high=1: _clamp(b, out, x, low, high),
    "clamp_max": lambda b, out, x, high: _clamp(b, out, x, None, high),
    "masked_fill": lambda b, out, x, condition, value: b.map("where", condition, value, x, out=out),
    "threshold_backward": _threshold_backward,
    "leaky_relu": lambda b, out, x, slope=0.01: _leaky_relu_backward(b, out, x, x, slope),
    "leaky_relu_backward": _leaky_relu_backward,
    "elu": _elu,
    "elu_backward": _elu_backward,
    "gelu": partial(_gelu, "gelu"),
    "gelu_backward": partial(_gelu, "gelu_backward"),
    "softplus": lambda b, out, x, beta=1, threshold=20: b.map("softplus", x, beta, threshold, out=out),
    "softplus_backward": _softplus_backward,
}

RULES: dict[str, Rule] = {
    **{name: _in_its_type(rule) for name, rule in _ARITHMETIC.items()},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le")},
    "gt": lambda b, out, x, y: _compare("lt", b, out, y, x),
    "ge": lambda b, out, x, y: _compare("le", b, out, y, x),
    "isnan": lambda b, out, x: _compare("ne", b, out, x, x),
    "isinf": _isinf,
    "bucketize": _bucketize,
    **{f"logical_{name}": partial(_logical, name) for name in ("and", "or")},
    "logical_xor": partial(_logical, "ne"),
    "logical_not": partial(_logical, "eq"),
    **{f"bitwise_{name}": partial(_bitwise, name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), partial(_bitwise, "shift_left")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), partial(_bitwise, "shift_right")),
    "_assert_async": _assert_valid,
}
