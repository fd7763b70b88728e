"""Names for torch ops, and the kinds of op that capture knows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ppl_callbacks.upstream.dynamo import runs_while_tracing

PROJECTIONS = {"linear", "matmul", "mm", "addmm", "einsum"}
LOSSES_ON_LOGITS = {"cross_entropy", "nll_loss", "cross_entropy_loss", "nll_loss_nd"}
LOSSES = LOSSES_ON_LOGITS | {"linear_cross_entropy"}
# Ops that keep every value and its order.
RELABELS = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze",
    "unsqueeze", "contiguous", "clone", "detach", "data", "to", "type", "type_as", "float",
    "double", "half", "bfloat16", "long", "cpu", "cuda",
}  # fmt: skip
# Ops that move or drop values, and change none.
MOVES = RELABELS | {
    "transpose", "swapaxes", "permute", "movedim", "t", "T", "mT", "flip", "roll", "narrow",
    "select", "split", "split_with_sizes", "tensor_split", "chunk", "unbind", "getitem",
    "index_select",
}  # fmt: skip
JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
# Ops that read only a tensor's shape, dtype or device.
SHAPE_ONLY = {
    "zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like", "new_zeros",
    "new_ones", "new_full", "new_empty", "new_tensor", "shape", "size", "dim", "ndim", "numel",
    "len", "dtype", "device", "requires_grad", "grad_fn", "is_floating_point",
}  # fmt: skip
IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}

_names: dict[Any, str] = {}
_in_place: dict[Any, bool] = {}
_functions: list[Callable] = []
_numbers: dict[Any, int] = {}


@runs_while_tracing
def name_of(func: Any) -> str:
    """One name for an op's function, method, property, operator and in-place forms."""
    if func not in _names:
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        _names[func] = getattr(named, "__name__", "").strip("_")
    return _names[func]


@runs_while_tracing
def writes_in_place(func: Any) -> bool:
    if func not in _in_place:
        name = getattr(func, "__name__", "")
        _in_place[func] = name in IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__")
    return _in_place[func]


@runs_while_tracing
def number_of(func: Any) -> int:
    """A number that stands for an op, since a compiled graph cannot hand back a function."""
    if func not in _numbers:
        _numbers[func] = len(_functions)
        _functions.append(func)
    return _numbers[func]


def function(number: int) -> Callable:
    return _functions[number]


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """An op's tensor operands, also those in a list."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def results_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]
