"""One-line calls for steps whose loss capture cannot see."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ppl_callbacks.capture.calls import Call, Loss, flat_targets
from ppl_callbacks.nll import check_aligned, check_ids
from ppl_callbacks.tensors import full_tensor
from ppl_callbacks.totals import IGNORE_INDEX
from ppl_callbacks.upstream import never_compiled_alone

if TYPE_CHECKING:
    from ppl_callbacks.capture.watcher import Watcher

listening: Watcher | None = None  # set during a step


@never_compiled_alone
def record_logits(logits: Tensor, targets: Tensor, ignore_index: int = IGNORE_INDEX) -> None:
    """Tell the callbacks of aligned `(..., V)` logits and `(...)` targets.

    For a step whose loss is written by hand. It replaces automatic capture for that step, adds up
    if called again, and does nothing where no callback is listening.

    >>> record_logits(logits[:, :-1], ids[:, 1:])  # doctest: +SKIP
    """
    if listening is None:
        return
    check_aligned(logits, targets)
    classes = logits.shape[-1]
    if not torch.compiler.is_compiling() and listening.survey is not None:
        targets = listening.survey.in_range(targets, classes, ignore_index)
    loss = Loss(logits, logits, targets, ignore_index, classes_last=True)
    flat = flat_targets(targets, ignore_index)
    call = Call(flat, loss.token_nats(flat), "none", classes, logits.requires_grad, recorded=True)
    listening.scored(call, loss, None)


@never_compiled_alone
def record_loss(
    loss: Tensor, targets: Tensor, vocab_size: int, ignore_index: int = IGNORE_INDEX
) -> None:
    """Tell the callbacks of a fused loss, which has no logits to show.

    `loss` is the plain NLL: per token and shaped like `targets`, or the mean over those not
    ignored. Otherwise as `record_logits`.

    >>> record_loss(loss, ids[:, 1:], vocab_size=50257)  # doctest: +SKIP
    """
    if listening is None:
        return
    check_ids(targets)
    if loss.ndim and loss.shape != targets.shape:
        raise ValueError(
            f"Expected a scalar mean, or a loss shaped like the targets, {tuple(targets.shape)}, "
            f"but got {tuple(loss.shape)}."
        )
    if vocab_size < 2:
        raise ValueError(f"Expected the head's width as vocab_size, but got {vocab_size}.")
    nats = full_tensor(loss.detach()).to(torch.promote_types(loss.dtype, torch.float32), copy=True)
    nats, reduction = (nats.flatten(), "none") if loss.ndim else (nats, "mean")
    flat = flat_targets(targets, ignore_index)
    listening.scored(Call(flat, nats, reduction, vocab_size, loss.requires_grad, True), None, None)
