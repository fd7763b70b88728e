"""NLL from torch's own ops, a block of rows at a time, so that memory does not grow with them."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from ppl_callbacks.tensors import widest_float
from ppl_callbacks.upstream.torch import in_vmap_or_grad

BLOCK_LOGITS = 3 << 19  # 6 MB in float32, which stays in a CPU's cache
PORTABLE_LOGITS = 1 << 20
SMALL_LOGITS = 1 << 18  # below this, the number of ops matters more than the reads
ONE_BLOCK_LOGITS = 5 << 19  # below this, splitting costs more than the cache gains
EXACT_BELOW = 32  # nats, where float32 still resolves 4e-6
LIKELY_UNSHIFTED = 30  # a first logit this near 0 suggests that the rest fit exp2 as they are
LEAST_TERM = 2.0**-100  # well above where float32 starts to lose digits
MAX_SHIFT = 512  # in bits. Beyond it float32 is too coarse for the logits
CROSS_ENTROPY = torch.ops.aten.cross_entropy_loss.default  # reduction 0 is none, and 2 is sum
NLL_AND_COUNT = torch.ops.aten.nll_loss_forward.default
LOG2_E = torch.tensor(1 / math.log(2), dtype=torch.float32).item()  # as the kernel will round it

_kept = threading.local()


def scratch(cells: int) -> Tensor:
    """Flat float32 memory on the CPU, which each thread keeps for its next call.

    New memory comes with page faults, which can take as long as the arithmetic.
    """
    if cells > ONE_BLOCK_LOGITS or in_vmap_or_grad():  # a transform cannot write to older tensors
        return torch.empty(cells, dtype=torch.float32, device="cpu")
    if not hasattr(_kept, "memory"):  # pages that are never written cost nothing
        with torch.inference_mode(False):
            _kept.memory = torch.empty(ONE_BLOCK_LOGITS, dtype=torch.float32, device="cpu")
    return _kept.memory[:cells]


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
    return CROSS_ENTROPY(_rows(logits), targets.reshape(-1), None, 0, ignore_index).view_as(targets)


def portable_nll(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """Exact for any logits on any device, with no host sync."""
    ids = targets.clamp(0, logits.shape[-1] - 1)
    wide, work = widest_float(logits.device), torch.promote_types(logits.dtype, torch.float32)
    nats = logits.gather(-1, ids.unsqueeze(-1)).squeeze(-1).to(wide).neg_()
    for block, out in blocks(logits, nats, size=PORTABLE_LOGITS):
        top = block.amax(-1, keepdim=True).to(work)
        # Huge logits cancel here, before the small logarithm joins them.
        out.add_(top.squeeze(-1)).add_((block - top).exp_().sum(-1, dtype=work).log_())
    return nats.masked_fill_(ids != targets, math.nan).masked_fill_(targets == ignore_index, 0)


def is_small(logits: Tensor) -> bool:
    """Few enough for one softmax, with rows short enough for its float32 sum to stay exact."""
    return logits.numel() <= SMALL_LOGITS and logits.shape[-1] <= 8192


def fits_one_block(logits: Tensor) -> bool:
    """Whether `quick_totals` can take them, with the copy that some need."""
    copies = 1 if logits.dtype == torch.float32 and logits.is_contiguous() else 2
    return 0 < logits.numel() * copies <= ONE_BLOCK_LOGITS and logits.dtype != torch.float64


def quick_totals(logits: Tensor, targets: Tensor, ignore_index: int) -> tuple[float, float] | None:
    """Nats and tokens of one block in the fewest ops, or None where they would not be exact."""
    rows, ids = _rows(logits.detach()), targets.reshape(-1)
    if is_small(logits):
        nats, tokens = NLL_AND_COUNT(rows.log_softmax(1), ids, None, 2, ignore_index)
    else:  # as in `cpu_nll`. Dividing by the target's own term undoes the rounding of its shift
        terms = scratch(rows.numel()).view_as(rows)
        if abs(rows[0, 0].item()) < LIKELY_UNSHIFTED:
            torch.mul(rows, LOG2_E, out=terms)
        else:
            shifts = NLL_AND_COUNT(rows, ids, None, 0, ignore_index)[0].mul_(LOG2_E)
            if not shifts.abs().max().item() < MAX_SHIFT:
                return None
            torch.add(shifts[:, None], rows, alpha=LOG2_E, out=terms)
        totals, scored = terms.exp2_().sum(1), ids != ignore_index
        own = torch.where(
            scored, NLL_AND_COUNT(terms, ids, None, 0, ignore_index)[0].neg_(), totals
        )
        if not own.min().item() > LEAST_TERM:
            return None
        nats, tokens = totals.div_(own).log_().sum(dtype=torch.float64), scored.count_nonzero()
    sums = (nats.item(), tokens.item())
    return sums if sums[0] <= EXACT_BELOW * sums[1] else None


def cpu_nll(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """A quick float32 pass, repeated by `portable_nll` wherever it cannot be exact."""
    if is_small(logits) or not targets.numel():
        nats = torch_nll(logits, targets, ignore_index)
        exact = not nats.numel() or nats.max().item() < EXACT_BELOW
        return nats if exact else portable_nll(logits, targets, ignore_index)
    scored = targets != ignore_index
    all_scored = bool(scored.all())
    ids = targets if all_scored else targets * scored
    low, high = ids.aminmax()
    if low.item() < 0 or high.item() >= logits.shape[-1]:
        raise IndexError
    if logits.dtype == torch.float64:
        return portable_nll(logits, targets, ignore_index)

    # nll = ln sum exp(z - z[target]). With the target as the shift no row maximum is needed, and
    # exp2 is twice as fast as exp: its scale rides on the subtraction, as one fused multiply-add.
    scaled = logits.gather(-1, ids.unsqueeze(-1)).double().mul_(-LOG2_E)
    shifts = scaled.float()
    sums = torch.ones_like(shifts)
    buffer = work = scratch(min(logits.numel(), max(BLOCK_LOGITS, logits.shape[-1])))
    for block, shift, out, wanted in blocks(logits, shifts, sums, scored):
        if all_scored or wanted.any():
            if work.shape != block.shape:
                work = buffer[: block.numel()].view(block.shape)
            is_float32 = block.dtype == torch.float32
            torch.add(shift, block if is_float32 else work.copy_(block), alpha=LOG2_E, out=work)
            torch.sum(work.exp2_(), -1, keepdim=True, out=out)
    del buffer, work
    nats = scaled.sub_(shifts).add_(sums.double().log2_()).div_(LOG2_E).squeeze(-1)

    # Overflow, NaN, or logits so large that float32 is too coarse for them.
    doubt = torch.maximum(nats / 64, shifts.squeeze(-1).abs() / MAX_SHIFT)
    if not all_scored:
        nats, doubt = nats.where(scored, 0), doubt.where(scored, 0)
    if not doubt.max().item() < 1:
        vars(_kept).clear()  # to make room
        for block, target, out, doubts in blocks(logits, targets, nats, doubt):
            if not doubts.max() < 1:
                out.copy_(portable_nll(block, target, ignore_index))
    return nats


def _rows(logits: Tensor) -> Tensor:
    rows = logits.reshape(-1, logits.shape[-1])
    return rows.float() if rows.dtype.itemsize < 4 else rows
