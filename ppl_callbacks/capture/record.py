"""One-line calls for steps whose loss capture cannot find."""

from __future__ import annotations

import torch
from torch import Tensor

from ppl_callbacks.capture import watch
from ppl_callbacks.capture.logits import Logits, flat_targets
from ppl_callbacks.capture.notes import Call
from ppl_callbacks.capture.recorder import Recorder
from ppl_callbacks.nll import check_aligned, check_ids, check_range
from ppl_callbacks.tensors import full_tensor
from ppl_callbacks.totals import IGNORE_INDEX
from ppl_callbacks.upstream.dynamo import may_take_notes, never_compiled_alone


@never_compiled_alone
def record_logits(logits: Tensor, targets: Tensor, ignore_index: int = IGNORE_INDEX) -> None:
    """Tell the callbacks of aligned `(..., V)` logits and `(...)` targets.

    For a step whose loss is not found without it. It replaces automatic capture for that step,
    adds up if called again, and does nothing where no callback is listening.

    >>> record_logits(logits[:, :-1], ids[:, 1:])  # doctest: +SKIP
    """
    if (recorder := _listening()) is None:
        return
    check_aligned(logits, targets)
    options = {"ignore_index": ignore_index}
    if changed := recorder.tell("before_op", "record_logits", (logits, targets), options):
        targets = changed[0][1]
    if targets.is_cpu and not torch.compiler.is_compiling():
        check_range(targets, logits.shape[-1], ignore_index)
    recorder.safely(_note_logits, recorder, logits, targets, ignore_index)


@never_compiled_alone
def record_loss(
    loss: Tensor, targets: Tensor, vocab_size: int, ignore_index: int = IGNORE_INDEX
) -> None:
    """Tell the callbacks of a fused loss, which has no logits to show.

    `loss` is the plain NLL: per token and shaped like `targets`, or the mean over those not
    ignored. Otherwise as `record_logits`.

    >>> record_loss(loss, ids[:, 1:], vocab_size=50257)  # doctest: +SKIP
    """
    if (recorder := _listening()) is None:
        return
    check_ids(targets)
    if loss.ndim and loss.shape != targets.shape:
        raise ValueError(
            f"Expected a scalar mean, or a loss shaped like the targets, {tuple(targets.shape)}, "
            f"but got {tuple(loss.shape)}."
        )
    if vocab_size < 2:
        raise ValueError(f"Expected the head's width as vocab_size, but got {vocab_size}.")
    recorder.safely(_note_loss, recorder, loss, targets, vocab_size, ignore_index)


@never_compiled_alone
def _listening() -> Recorder | None:
    if torch.compiler.is_compiling():
        return watch.latest if may_take_notes() else None
    current = watch.current()
    return None if current is None or current.recorder.in_backward else current.recorder


def _note_logits(recorder: Recorder, logits: Tensor, targets: Tensor, ignore_index: int) -> None:
    flat, source = flat_targets(targets, ignore_index), Logits(logits)
    recorder.add(
        Call(flat, source.nats(flat), "none", source.classes), None, source, logits, targets
    )


def _note_loss(
    recorder: Recorder, loss: Tensor, targets: Tensor, vocab_size: int, ignore_index: int
) -> None:
    nats = full_tensor(loss.detach()).to(torch.promote_types(loss.dtype, torch.float32), copy=True)
    nats, reduction = (nats.flatten(), "none") if loss.ndim else (nats, "mean")
    call = Call(flat_targets(targets, ignore_index), nats, reduction, vocab_size)
    recorder.add(call, None, None, None, targets)
