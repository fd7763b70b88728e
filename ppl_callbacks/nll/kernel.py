"""Triton kernels: the NLL, with one program a row that reads each logit once, and its sums."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

LOAD_BYTES = 16  # the widest load that one thread makes, from an address that is a multiple of it
MAX_BLOCK = 4096


@triton.jit
def nll_kernel(  # type: ignore[no-untyped-def]
    logits, targets, nats, length, row_stride, position_stride, class_stride, classes, ignore_index,
    LANES: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Each lane loads `GROUP` neighbouring logits at a time."""
    token = tl.program_id(0).to(tl.int64)  # offsets pass 2^31 in a large batch
    target = tl.load(targets + token)
    if target == ignore_index:
        tl.store(nats + token, 0.0)
    else:
        row = token // length * row_stride + token % length * position_stride
        # With an odd V such as 50,257 most rows start between two groups, which would halve the
        # speed. So the loop takes the whole groups, and the two ends are read after it.
        skipped = (GROUP - row % GROUP) % GROUP
        grouped = tl.maximum(classes - skipped, 0) // GROUP * GROUP
        first = row + skipped * class_stride
        if class_stride == 1:
            first = tl.multiple_of(first, GROUP)

        # A running maximum and sum for each lane: the loop needs no reduction across threads.
        # The maximum starts finite, so that classes masked to -inf never give inf - inf.
        top = tl.full([LANES], -3.4028234663852886e38, tl.float32)
        total = tl.zeros([LANES], tl.float32)
        block = tl.arange(0, LANES)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        start = 0
        while start < grouped:
            columns = (start + block).to(tl.int64)
            cells = logits + first + columns * class_stride
            z = tl.load(cells, mask=columns < grouped, other=-float("inf")).to(tl.float32)
            higher = tl.maximum(top, tl.max(z, 1))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
            top = higher
            start += LANES * GROUP

        ends = tl.arange(0, 2 * GROUP).to(tl.int64)
        ends = tl.where(ends < skipped, ends, ends + grouped)
        rest = tl.load(logits + row + ends * class_stride, mask=ends < classes, other=-float("inf"))
        rest = rest.to(tl.float32)
        peak = tl.maximum(tl.max(top, 0), tl.max(rest, 0))
        log_sum = tl.log(tl.sum(total * tl.exp(top - peak), 0) + tl.sum(tl.exp(rest - peak), 0))
        known = (target >= 0) & (target < classes)
        chosen = tl.load(logits + row + target * class_stride, mask=known, other=float("nan"))
        gap = peak.to(tl.float64) - chosen.to(tl.float32).to(tl.float64)
        tl.store(nats + token, gap + log_sum.to(tl.float64))


def triton_nll(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    if logits.ndim > 3:
        items = zip(logits, targets, strict=True)
        return torch.stack([triton_nll(z, y, ignore_index) for z, y in items])
    grid = logits[(None,) * (3 - logits.ndim)]
    classes = logits.shape[-1]
    nats = torch.empty(targets.shape, dtype=torch.float64, device=logits.device)
    if nats.numel():
        group = LOAD_BYTES // logits.dtype.itemsize
        block = min(triton.next_power_of_2(max(classes, group)), MAX_BLOCK)
        nll_kernel[(nats.numel(),)](
            grid, targets.contiguous(), nats, grid.shape[1], *grid.stride(), classes, ignore_index,
            LANES=block // group, GROUP=group, num_warps=max(1, block // 512),
        )  # fmt: skip
    return nats


@triton.jit(do_not_specialize=["count", "classes", "ignore_index"])
def sums_kernel(  # type: ignore[no-untyped-def]
    before, after, batch, nats, targets, count, classes, ignore_index, BLOCK: tl.constexpr
):
    """One program, so that the order of the additions is fixed."""
    total = tl.zeros([BLOCK], tl.float64)
    tokens = tl.zeros([BLOCK], tl.int64)
    strays = tl.zeros([BLOCK], tl.int64)
    start = tl.zeros([], tl.int64)
    while start < count:
        index = start + tl.arange(0, BLOCK)
        ids = tl.load(targets + index, mask=index < count, other=0)
        scored = (index < count) & (ids != ignore_index)
        total += tl.load(nats + index, mask=index < count, other=0.0).to(tl.float64)
        tokens += scored.to(tl.int64)
        strays = tl.where(scored & ((ids < 0) | (ids >= classes)), ids, strays)
        start += BLOCK
    stray = tl.where(tl.min(strays, 0) < 0, tl.min(strays, 0), tl.max(strays, 0))
    slot = tl.arange(0, 4)
    counts = tl.where(slot == 1, tl.sum(tokens, 0), tl.where(slot == 2, stray, classes))
    own = tl.where(slot == 0, tl.sum(total, 0), counts.to(tl.float64))
    own = tl.where((slot < 2) | (stray != 0), own, 0.0)
    old = tl.load(before + slot)
    tl.store(batch + slot, own)
    tl.store(after + slot, tl.where(slot < 2, old + own, tl.where(old != 0, old, own)))


def triton_sums(
    sums: Tensor, nats: Tensor, targets: Tensor, classes: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    after, batch = torch.empty_like(sums), torch.empty_like(sums)
    sums_kernel[(1,)](
        sums, after, batch, nats.contiguous(), targets.contiguous(), nats.numel(), classes,
        ignore_index, BLOCK=2048, num_warps=16,
    )  # fmt: skip
    return after, batch
