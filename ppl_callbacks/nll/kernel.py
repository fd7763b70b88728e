"""NLL on a GPU: one Triton program a row, reading each logit once."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def nll_kernel(  # type: ignore[no-untyped-def]
    logits, targets, nats, length, row_stride, position_stride, class_stride, classes, ignore_index,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)  # offsets pass 2^31 in a large batch
    target = tl.load(targets + token)
    if target == ignore_index:
        tl.store(nats + token, 0.0)
    else:
        row = logits + token // length * row_stride + token % length * position_stride
        # A running maximum and sum for each lane: the loop needs no reduction across threads.
        # The maximum starts finite, so that classes masked to -inf never give inf - inf.
        top = tl.full([BLOCK], -3.4028234663852886e38, tl.float32)
        total = tl.zeros([BLOCK], tl.float32)
        start = 0
        while start < classes:
            columns = start + tl.arange(0, BLOCK)
            cells = row + columns.to(tl.int64) * class_stride
            z = tl.load(cells, mask=columns < classes, other=-float("inf")).to(tl.float32)
            ratio = tl.exp(-tl.abs(z - top))  # one exponential serves both cases
            total = tl.where(z > top, total * ratio + 1.0, total + ratio)
            top = tl.maximum(top, z)
            start += BLOCK
        peak = tl.max(top, 0)
        log_sum = tl.log(tl.sum(total * tl.exp(top - peak), 0))
        known = (target >= 0) & (target < classes)
        chosen = tl.load(row + target * class_stride, mask=known, other=float("nan"))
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
        block = min(triton.next_power_of_2(classes), 4096)
        nll_kernel[(nats.numel(),)](
            grid, targets.contiguous(), nats, grid.shape[1], *grid.stride(), classes, ignore_index,
            BLOCK=block, num_warps=max(1, block // 512),
        )  # fmt: skip
    return nats
