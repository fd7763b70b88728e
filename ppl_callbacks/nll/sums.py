"""The metric's running sums: nats, tokens, then a stray id and the V that it missed (or 0, 0)."""

from __future__ import annotations

import torch
from torch import Tensor

from ppl_callbacks.nll import cpu_totals, stray_id, token_nll, try_triton
from ppl_callbacks.tensors import as_float64, is_sharded


def add_batch(
    sums: Tensor, logits: Tensor, targets: Tensor, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The sums with this batch added, and the batch's own. It never waits for a device."""
    eager = not torch.compiler.is_compiling()
    if logits.is_cpu and eager:
        batch = sums.new_tensor((*cpu_totals(logits, targets, ignore_index), 0, 0))
        return sums + batch, batch
    nats, classes = token_nll(logits, targets, ignore_index), logits.shape[-1]
    if eager and nats.is_cuda and not is_sharded(targets):
        # Starting the twenty small ops below takes longer than reading most logits.
        given = (sums.to(nats.device), nats, targets, classes, ignore_index)
        if both := try_triton(lambda kernel: kernel.triton_sums(*given), nats):
            return both
    scored = targets != ignore_index
    stray = stray_id(targets * scored, classes)
    counts = torch.stack([scored.sum(), stray, (stray != 0) * classes])
    batch = torch.cat([as_float64(nats).sum()[None], as_float64(counts)])
    return pool(torch.stack([sums.to(batch.device), batch])), batch


def pool(sums: Tensor) -> Tensor:
    """Add up the nats and tokens of several sums, and keep one stray id if there is any."""
    return torch.cat([sums[:, :2].sum(0), sums[sums[:, 3].argmax(0, keepdim=True), 2:][0]])
