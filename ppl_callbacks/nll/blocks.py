"""NLL from torch's own ops, a block of rows at a time, so that memory does not grow with them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ppl_callbacks.tensors import widest_float

BLOCK_LOGITS = 1 << 20  # 4 MB in float32, which stays in a CPU's cache
SMALL_LOGITS = 1 << 17  # below this, the number of ops matters more than the reads
LOG2_E = torch.tensor(1 / math.log(2), dtype=torch.float32).item()  # as the kernel will round it


def blocks(
    logits: Tensor, *aligned: Tensor, size: int = BLOCK_LOGITS
) -> Iterator[tuple[Tensor, ...]]:
    """Views of about `size` logits, each with its part of the `(...)` tensors. Copies nothing."""
    if logits.numel() <= size or logits.ndim == 1:
        yield (logits, *aligned)
    elif items := size // (logits.numel() // len(logits)):
        yield from zip(*(t.split(items) for t in (logits, *aligned)), strict=True)
    else:
        for item in zip(logits, *aligned, strict=True):
            yield from blocks(*item, size=size)


def torch_nll(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """All rows at once, through the op behind `F.cross_entropy`, which capture does not watch."""
    rows = logits.reshape(-1, logits.shape[-1])
    rows = rows.float() if rows.dtype.itemsize < 4 else rows
    nats = torch.ops.aten.cross_entropy_loss.default(
        rows, targets.reshape(-1), None, 0, ignore_index
    )
    return nats.view(targets.shape)


def portable_nll(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """Exact for any logits on any device, with no host sync."""
    ids = targets.clamp(0, logits.shape[-1] - 1)
    wide, work = widest_float(logits.device), torch.promote_types(logits.dtype, torch.float32)
    nats = logits.gather(-1, ids.unsqueeze(-1)).squeeze(-1).to(wide).neg_()
    for block, out in blocks(logits, nats):
        top = block.amax(-1, keepdim=True).to(work)
        # Huge logits cancel here, before the small logarithm joins them.
        out.add_(top.squeeze(-1)).add_((block - top).exp_().sum(-1, dtype=work).log_())
    return nats.masked_fill_(ids != targets, math.nan).masked_fill_(targets == ignore_index, 0)


def cpu_nll(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """A quick float32 pass, repeated by `portable_nll` wherever it cannot be exact."""
    if logits.numel() <= SMALL_LOGITS:
        nats = torch_nll(logits, targets, ignore_index)
        exact = not nats.numel() or nats.max().item() < 32  # where float32 resolves 4e-6
        return nats if exact else portable_nll(logits, targets, ignore_index)
    scored = targets != ignore_index
    ids = targets * scored
    low, high = ids.aminmax()
    if low < 0 or high >= logits.shape[-1]:
        raise IndexError
    if logits.dtype == torch.float64:
        return portable_nll(logits, targets, ignore_index)

    # nll = ln sum exp(z - z[target]). With the target as the shift no row maximum is needed, and
    # exp2 is twice as fast as exp: its scale rides on the subtraction, as one fused multiply-add.
    scaled = logits.gather(-1, ids.unsqueeze(-1)).squeeze(-1).double() * LOG2_E
    shifts = scaled.float().neg_()
    sums = torch.ones_like(shifts)
    buffer = shifts.new_empty(max(BLOCK_LOGITS, logits.shape[-1]))
    all_scored = bool(scored.all())
    for block, shift, out, wanted in blocks(logits, shifts, sums, scored):
        if all_scored or wanted.any():
            work = buffer[: block.numel()].view(block.shape)
            source = block if block.dtype == torch.float32 else work.copy_(block)
            torch.add(shift.unsqueeze(-1), source, alpha=LOG2_E, out=work)
            torch.sum(work.exp2_(), -1, out=out)
    nats = (sums.double().log2_() - (scaled + shifts)) / LOG2_E

    inexact = scored & ~((nats < 64) & (shifts.abs() < 512))  # overflow, NaN or coarse rounding
    if inexact.any():
        for block, target, out, redo in blocks(logits, targets, nats, inexact):
            if redo.any():
                out.copy_(portable_nll(block, target, ignore_index))
    return nats.masked_fill_(~scored, 0)
