"""Following an unreduced loss to its sum, to learn which tokens the user keeps.

Each tensor made from per-token losses carries a `Shadow` of its own shape, which says whose loss
is in each cell. Reshaping the tensor reshapes the shadow, and masking it zeroes the shadow.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.calls import Call
from ppl_callbacks.upstream import runs_while_tracing

ATTRIBUTE = "_ppl_shadow"  # on the tensor, since Dynamo would guard on any table of ours

RESHAPES = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze",
    "unsqueeze", "transpose", "swapaxes", "permute", "movedim", "t", "T", "mT", "flip", "roll",
    "narrow", "select", "split", "chunk", "unbind", "gather", "index_select", "getitem", "pad",
}  # fmt: skip
JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
PRODUCTS = {"mul", "rmul", "imul", "multiply", "dot", "inner", "matmul", "einsum"}
SUMS = {"add", "radd", "iadd"}
NOT_VALUES = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones"}


@dataclass
class Shadow:
    """`index` counts from 1 through the targets of `calls`; 0 is a cell that was masked out."""

    calls: tuple[Call, ...]
    index: Tensor


@dataclass
class Use:
    """Per-token losses being masked or, if `summed`, going into a sum."""

    shadow: Shadow
    summed: bool
    trained: bool


def start(result: Tensor, call: Call) -> None:
    index = torch.arange(1, result.numel() + 1, device=result.device).view(result.shape)
    setattr(result, ATTRIBUTE, Shadow((call,), index))


def shadow_of(value: Any) -> Shadow | None:
    return getattr(value, ATTRIBUTE, None) if isinstance(value, Tensor) else None


def follow(
    func: Callable, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> tuple[list[tuple[Tensor, Shadow]], list[Use]]:
    """The shadows of an op's results, and the uses that it makes of the losses."""
    operands = [*args, *kwargs.values()]
    if operands and isinstance(operands[0], list | tuple):
        operands = [*operands[0]]
    shadows = [shadow for shadow in map(shadow_of, operands) if shadow is not None]
    if not shadows:
        return [], []
    name = _name(func)
    result = args[0] if name == "setitem" else result
    results = list(result) if isinstance(result, list | tuple) else [result]
    if name in NOT_VALUES or not results or not isinstance(results[0], Tensor):
        return [], []
    if not results[0].is_floating_point():
        return [], []

    first = shadow_of(operands[0])
    options = {k: v for k, v in kwargs.items() if k not in ("out", "input", "tensors", "value")}
    if name == "setitem":
        shadow = _assigned(*args)
        return [(args[0], shadow)], [Use(shadow, False, False)]
    calls, index = shadows[0].calls, _masked(name, operands, shadows[0].index)
    if index is None and name in JOINS:
        calls, indices = _renumbered(operands)
        index = func(indices, *args[1:], **options)
    elif index is None and name in RESHAPES and first is not None:
        moved = func(first.index.contiguous(), *args[1:], **options)
        moved = moved if isinstance(moved, list | tuple) else [moved]
        pairs = [(t, Shadow(calls, i)) for t, i in zip(results, moved, strict=True)]
        return pairs, [Use(pairs[0][1], False, False)] if name == "getitem" else []
    elif index is None and name in ("type_as", "to") and first is None:
        return [], []
    shadow = Shadow(calls, shadows[0].index if index is None else index)
    trained = results[0].requires_grad
    # A cell has room for one token, so losses that are added to others count as summed.
    added = [s for s in shadows[1:] if name in SUMS and s.calls[0] is not calls[0]]
    uses = [Use(other, True, trained) for other in added]
    if results[0].shape != shadow.index.shape or results[0].ndim == 0:
        return [], [*uses, Use(shadow, True, trained)]
    return [(results[0], shadow)], uses if index is None else [Use(shadow, False, False)]


@runs_while_tracing
def _name(func: Any) -> str:
    """One name for an op's method, function, operator and in-place forms."""
    return (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")


def _masked(name: str, operands: list[Any], index: Tensor) -> Tensor | None:
    """The shadow after an op that can drop cells; None for any other."""
    tensors = [t for t in operands if isinstance(t, Tensor)]
    masks = [t for t in tensors if t.dtype == torch.bool]
    if name in PRODUCTS:
        for factor in tensors:
            shadow = shadow_of(factor)
            if factor.ndim and (name in ("mul", "rmul", "imul") or factor.shape == index.shape):
                index = index * ((factor if shadow is None else shadow.index) != 0)
        return index
    if not masks or not 0 < masks[0].ndim <= index.ndim:
        return None
    if name == "where":  # where(mask, a, b) or a.where(mask, b): the losses are `a` or `b`
        return index * (masks[0] if shadow_of(operands[2]) is None else ~masks[0])
    if name == "masked_fill":
        return index * ~masks[0]
    if name in ("masked_select", "getitem") and masks[0].ndim == index.ndim:
        # Selecting from the shadow too would sync the host. Its shape sets it apart as a sum.
        return (index * masks[0])[None]
    return None


def _assigned(tensor: Tensor, where: Any, value: Any) -> Shadow:
    """After `tensor[where] = value`, which fills a buffer with losses or zeroes some of them."""
    written = shadow_of(value) is not None
    calls, indices = _renumbered([tensor, value] if written else [tensor])
    indices[0][where] = indices[1] if written else 0
    return Shadow(calls, indices[0])


def _renumbered(parts: list[Tensor]) -> tuple[tuple[Call, ...], list[Tensor]]:
    """The parts' shadows, counting through all their calls."""
    calls: tuple[Call, ...] = ()
    indices = []
    for part in parts:
        shadow = shadow_of(part)
        if shadow is None:
            indices.append(torch.zeros_like(part, dtype=torch.int64))
        else:
            before = sum([call.targets.numel() for call in calls])
            indices.append(shadow.index + (shadow.index > 0) * before)
            calls = (*calls, *shadow.calls)
    return calls, indices


def kept_tokens(uses: list[Use]) -> dict[int, Tensor]:
    """For each call, by `id`, the tokens in any sum, or else those left by the last mask."""
    kept: dict[int, Tensor] = {}
    summed = {id(call) for use in uses if use.summed for call in use.shadow.calls}
    for use in [u for u in uses if u.summed or id(u.shadow.calls[0]) not in summed]:
        sizes = [call.targets.numel() for call in use.shadow.calls]
        index = use.shadow.index.flatten()
        used = index.new_zeros(1 + sum(sizes), dtype=torch.bool).index_fill_(0, index, True)
        found: dict[int, Tensor] = {}
        for call, part in zip(use.shadow.calls, used[1:].split(sizes), strict=True):
            found[id(call)] = part | found[id(call)] if id(call) in found else part
        for key, part in found.items():
            kept[key] = part | kept[key] if use.summed and key in kept else part
    return kept
