"""Rules for matrix products, normalising layers, losses and Adam. lowering.py says what a rule is."""

import math
from functools import partial
from typing import Any

import torch

from rltrain.runtime.instructions import Builder, Rule, Value, need
from rltrain.runtime.rules_reductions import reduce
from rltrain.runtime.trace import instances_in
from rltrain.runtime.views import View

_NO_REDUCTION, _MEAN = 0, 1  # ATen's codes for a loss's `reduction`


def _need_floats(*values: Any) -> None:
    need(all(view.dtype == torch.float32 for view in instances_in(values, View)))


def _addmm(b: Builder, out: View, addend: View, x: View, y: View, *, beta: float = 1, alpha: float = 1) -> None:
    need(beta == alpha == 1)
    b.matmul(x, y, out, addend)


def _mv(b: Builder, out: View, x: View, y: View) -> None:
    """Also a dot product."""
    b = b.typed(out.dtype)
    b.reduce("sum", b.map("mul", x, y), [len(x.shape) - 1], out)


def _softmax(b: Builder, out: View, x: View, dim: int, half_to_float: bool, *, log: bool = False) -> None:
    shifted = b.map("sub", x, reduce("amax", b, None, x, dim))
    weights = b.map("exp", shifted)
    total = reduce("sum", b, None, weights, dim)
    if log:
        b.map("sub", shifted, b.map("log", total), out=out)
    else:
        b.map("div", weights, total, out=out)


def _softmax_backward(b: Builder, out: View, grad: View, result: View, dim: int, dtype: Any) -> None:
    _need_floats(out, grad, result)
    b.map("mul", result, b.map("sub", grad, reduce("sum", b, None, b.map("mul", grad, result), dim)), out=out)


def _log_softmax_backward(b: Builder, out: View, grad: View, result: View, dim: int, dtype: Any) -> None:
    _need_floats(out, grad, result)
    b.map("add_product", grad, b.map("exp", result), b.map("neg", reduce("sum", b, None, grad, dim)), out=out)


def _layer_norm(b: Builder, outs: list[View], x: View, shape: list[int], weight: Any, bias: Any, eps: float) -> None:
    need(math.prod(shape))
    b.normalise(outs, x, math.prod(shape), (weight, bias), eps)


def _layer_norm_backward(
    b: Builder, outs: list[Any], grad: View, x: View, shape: list[int], centre: View, scale: View, weight: Any, *_: Any
) -> None:
    _need_floats(outs, grad, x, weight)
    x_grad, weight_grad, bias_grad = outs
    need(math.prod(shape))
    rows = range(len(x.shape) - len(shape))
    if weight_grad:
        b.reduce("sum", b.map("mul", grad, b.map("mul", b.map("sub", x, centre), scale)), rows, weight_grad)
    if bias_grad:
        b.reduce("sum", grad, rows, bias_grad)
    if x_grad:
        b.normalise_backward(x_grad, (grad, x, centre, scale, weight), math.prod(shape))


def _mse_loss(b: Builder, out: View, x: View, target: View, reduction: int = _MEAN) -> None:
    _need_floats(out, x, target)
    error = b.map("sub", x, target)
    if reduction == _NO_REDUCTION:
        b.map("mul", error, error, out=out)
    else:
        b.map("div", reduce("sum_squares", b, out, error), error.size if reduction == _MEAN else 1, out=out)


def _mse_loss_backward(b: Builder, out: View, grad: View, x: View, target: View, reduction: int) -> None:
    _need_floats(out, grad, x, target)
    factor = 2 / max(x.size, 1) if reduction == _MEAN else 2
    b.map("mul", b.map("mul", b.map("sub", x, target), factor), grad, out=out)


def _fused_adam(
    b: Builder, out: Any, *lists: list[View], lr: Value, beta1: float, beta2: float, eps: float, **extras: Any
) -> None:
    need(out is None and not any(extras.values()))  # in place, with no weight decay, AMSGrad or gradient scaling
    parameters, grads, means, squares, _, steps = lists
    for *tensors, step in zip(parameters, means, squares, grads, steps, strict=True):
        b.adam(tensors, step, lr, (beta1, beta2, eps))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm"), lambda b, out, x, y: b.matmul(x, y, out)),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
    **dict.fromkeys(("mv", "dot"), _mv),
    "_softmax": _softmax,
    "_log_softmax": partial(_softmax, log=True),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "mse_loss": _mse_loss,
    "mse_loss_backward": _mse_loss_backward,
    "_fused_adam": _fused_adam,
}
