"""Reading a loss written by hand: the targets' own entries, picked from a head's output."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.logits import Logits
from ppl_callbacks.capture.notes import Call, is_ids
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.trail import (
    ALTERED,
    FULL_PRECISION,
    LOG_PROBS,
    NATS,
    OTHER,
    PROBS,
    Trail,
)
from ppl_callbacks.tensors import detached

PICKS = ("gather", "take_along_dim", "getitem")


def picked_targets(name: str, args: Any, kwargs: Any, classes: int) -> tuple[Tensor, int] | None:
    """The ids and the class axis, if this op picks one class for each of the predictions."""
    scores, rest = args[0], [*args[1:], *kwargs.values()]
    if name == "getitem":  # scores[arange(n), ids], or with one index for each leading axis
        if not isinstance(rest[0], tuple) or len(rest[0]) != scores.ndim or scores.ndim < 2:
            return None
        ids, axis, shape = rest[0][-1], scores.ndim - 1, list(scores.shape[:-1])
        if not all([isinstance(index, (Tensor, range, list)) for index in rest[0]]):
            return None
    else:
        axes = [x for x in rest if isinstance(x, int) and not isinstance(x, bool)]
        tensors = [x for x in rest if isinstance(x, Tensor)]
        if not axes or not tensors:
            return None
        ids, axis, shape = tensors[0], axes[0] % scores.ndim, list(scores.shape)
        shape[axis] = 1
    if not isinstance(ids, Tensor) or not is_ids(ids) or scores.shape[axis] != classes:
        return None
    return (ids, axis) if list(ids.shape) == shape else None


def read(scores: Tensor, trail: Trail, ids: Tensor, axis: int, picked: Tensor, name: str) -> Call:
    """The call for what the op `name` has `picked`, whether `scores` is normalised or not."""
    ordered = name != "getitem"  # whose other indices could have reordered the rows
    # All but `gather` count negative ids from the end.
    targets = ids.flatten().clone() if name == "gather" else ids.flatten() % trail.classes
    call = Call(targets.long(), targets, "none", trail.classes)
    call.sign = 1 if trail.holds == NATS else -1
    values, exact = detached(picked).flatten(), picked.dtype in FULL_PRECISION
    if trail.holds in (ALTERED, OTHER) and trail.log_sum is None:
        call.nats, call.refusal = values.neg(), Refusal.ALTERED_LOG_PROBS
    elif trail.holds == NATS and trail.rounded_from is None:
        call.nats = values.clone()
    elif trail.holds in (PROBS, LOG_PROBS) and trail.rounded_from is None:
        call.nats = (values.log() if trail.holds == PROBS else values).neg()
    elif exact and ordered and trail.log_sum is not None and trail.rounded_from is None:
        call.nats = trail.log_sum.detach().reshape(-1) - values
    else:
        source = scores if trail.rounded_from is None else trail.rounded_from
        call.nats = Logits(source.movedim(axis, -1)).nats(call.targets)
        if not ordered:
            own = scores.detach().gather(axis, call.targets.view(*scores.shape[:-1], 1))
            call.refusal = Refusal.UNFOLLOWED
            call.only_if = torch.ne(own.reshape(-1).nan_to_num(), values.nan_to_num()).any()
    return call
