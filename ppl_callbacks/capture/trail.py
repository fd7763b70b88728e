"""Following a head's output to the loss: which head it is, and what was done on the way."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.tags import Tag, tag_of
from ppl_callbacks.upstream.torch import viewed_tensor

FULL_PRECISION = (torch.float32, torch.float64)
# What a tensor on a trail holds. ALTERED are log-probabilities that were changed afterwards.
LOGITS, PROBS, LOG_PROBS, ALTERED, OTHER = "logits", "probs", "log-probs", "altered", "other"
NATS = "negated log-probs"
KEEP_LOGITS = {  # a temperature, a soft cap, a bias or a mask of classes
    "mul", "rmul", "imul", "div", "truediv", "itruediv", "add", "radd", "iadd", "sub", "isub",
    "tanh",
    "masked_fill", "index_fill", "setitem", *ops.JOINS,
}  # fmt: skip


@dataclass(eq=False)
class Move:
    """One op on the logits. `function` is None if it mixed in other tensors of the same shape."""

    function: int | None
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    output: int
    before: Move | None


@dataclass(eq=False)
class Trail(Tag):
    """How a tensor came from the output of a head."""

    head: Tensor | None  # the head's weight
    by_linear: bool  # whether `F.linear` applied it
    classes: int
    shape: list[int] | None  # of the head's output. None once the moves cannot be repeated
    last: Move | None = None
    holds: str = LOGITS
    rounded_from: Tensor | None = None  # the logits behind half-precision log-probabilities
    log_sum: Tensor | None = None  # this tensor's own logsumexp, once the step has taken it
    normaliser: Tag | None = None  # the tag on the step's own logsumexp

    def moves(self) -> list[Move]:
        found, move = [], self.last
        while move is not None:
            found.append(move)
            move = move.before
        return found[::-1]

    def bare(self) -> Trail:
        """A copy that keeps no logits alive."""
        return Trail(self.head, self.by_linear, self.classes, self.shape, self.last)


def repeat(move: Move, tensor: Tensor) -> Tensor:
    assert move.function is not None
    result = ops.function(move.function)(tensor, *move.args, **move.kwargs)
    return ops.results_of(result)[move.output]


def weight_of(name: str, operands: list[Tensor], width: int) -> Tensor | None:
    """The matrix of parameters by which a projection made `width` outputs, if it used one."""
    for tensor in operands[1:2] if name == "linear" else operands:
        if name != "linear" and not isinstance(tensor, nn.Parameter):
            viewed = None if torch.compiler.is_compiling() else viewed_tensor(tensor)
            if not isinstance(viewed, nn.Parameter):
                continue
            tensor = viewed
        if tensor.ndim == 2 and (tensor.shape[0] == width or tensor.shape[1] == width):
            return tensor
    return None


def follow(
    func: Callable, name: str, args: Any, kwargs: Any, operands: list[Tensor], result: Any
) -> list[tuple[Tensor, Trail]]:
    """The trails of an op's results, for an op with an operand that has one."""
    tagged = [tensor for tensor in operands if isinstance(tag_of(tensor), Trail)]
    source = tagged[0]
    trail = tag_of(source)
    is_first = len(args) > 0 and args[0] is source
    if name in ops.MOVES and not is_first:
        return []
    pairs = []
    for output, tensor in enumerate([args[0]] if name == "setitem" else ops.results_of(result)):
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            continue
        if not any([size == trail.classes for size in tensor.shape]):
            continue
        new = Trail(trail.head, trail.by_linear, trail.classes, trail.shape)
        moved = name in ops.MOVES
        if name in ops.JOINS or not (moved or tensor.shape == source.shape):
            new.shape = None
            if any([tag_of(other).head is not trail.head for other in tagged]):
                new.head = None
        alone = len(operands) == 1 or (moved and not torch.compiler.is_compiling())
        if is_first and alone and name not in ("setitem", "dropout"):
            number = ops.number_of(func)
            new.last = Move(number, name, list(args[1:]), dict(kwargs), output, trail.last)
        else:
            new.last = Move(None, name, [], {}, output, trail.last)
            new.shape = None if moved and tensor.shape != source.shape else new.shape

        new.holds = trail.holds if moved else _holds(name, args, kwargs, operands, trail)
        if moved and trail.rounded_from is not None:
            new.rounded_from = _moved_alike(func, name, args, kwargs, trail, tensor, output)
        elif new.holds in (PROBS, LOG_PROBS, NATS) and tensor.dtype not in FULL_PRECISION:
            new.rounded_from = source.detach() if trail.holds == LOGITS else trail.rounded_from
        pairs.append((tensor, new))
    return pairs


def _holds(name: str, args: Any, kwargs: Any, operands: list[Tensor], trail: Trail) -> str:
    if name in ("softmax", "log_softmax"):
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if isinstance(dim, int) and operands[0].shape[dim] == trail.classes:
            return PROBS if name == "softmax" else LOG_PROBS
        return OTHER
    if name == "sub" and trail.normaliser is not None and tag_of(operands[-1]) is trail.normaliser:
        return LOG_PROBS
    if trail.holds == PROBS and len(operands) == 1:
        guards_the_log = name in ("add", "radd", "clamp", "clamp_min")
        return LOG_PROBS if name == "log" else PROBS if guards_the_log else OTHER
    if name == "neg" and trail.holds in (LOG_PROBS, NATS):
        return NATS if trail.holds == LOG_PROBS else LOG_PROBS
    if trail.holds in (LOG_PROBS, NATS, ALTERED) and name not in ("exp", "logsumexp", "logaddexp"):
        return trail.holds if name in ops.JOINS else ALTERED  # those three mix several models
    return LOGITS if trail.holds == LOGITS and name in KEEP_LOGITS else OTHER


def _moved_alike(
    func: Callable, name: str, args: Any, kwargs: Any, trail: Trail, result: Tensor, output: int
) -> Tensor:
    assert trail.rounded_from is not None
    if name in ops.RELABELS:  # a cast would round or copy them
        return trail.rounded_from.reshape(result.shape)
    return ops.results_of(func(trail.rounded_from, *args[1:], **kwargs))[output]
