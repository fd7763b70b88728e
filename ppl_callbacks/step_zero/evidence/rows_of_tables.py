"""Rows of a frozen embedding or head that training never reached."""

from __future__ import annotations

import torch
from torch import Tensor

from ppl_callbacks.tensors import is_sharded

ALIKE = 0.01  # of the usual distance between two rows
SAMPLED_ROWS = 4096  # that stand for the trained ones
RANDOM_COSINES = 4  # standard deviations of a random vector's cosine with any fixed one


def untrained_rows(table: Tensor | None, ids: Tensor) -> list[int] | None:
    """Those of the ids whose rows are zero, the mean row, like the next row, or still random.

    Reserved and newly added tokens have such rows. None if the table cannot be read.
    """
    if table is None or is_sharded(table) or not table.is_floating_point():
        return None
    if table.requires_grad:
        return []
    if table.ndim != 2 or not table.untyped_storage().nbytes():
        return None
    ids = ids.cpu().flatten().long().unique()
    ids = ids[(ids >= 0) & (ids < len(table))]

    def rows(which: Tensor) -> Tensor:
        return table.detach()[which.to(table.device)].float().cpu()

    sample, own = rows(torch.arange(0, len(table), max(1, len(table) // SAMPLED_ROWS))), rows(ids)
    mean = sample.mean(0)
    usual = float((sample - mean).norm(dim=1).median())
    beside = [rows((ids + step) % len(table)) for step in (-1, 1)]
    distances = torch.stack([(own - other).norm(dim=1) for other in (0 * own, *beside)]).amin(0)
    is_mean = (own - mean).norm(dim=1) < 4 * usual / len(sample) ** 0.5
    # Trained rows share a direction. Rows added at the end, and drawn at random, lack it.
    limit = RANDOM_COSINES / table.shape[1] ** 0.5
    lean = torch.cosine_similarity(sample, mean[None]).quantile(0.02) > 2 * limit
    is_random = lean & (torch.cosine_similarity(own, mean[None]).abs() < limit)
    is_random &= (
        torch.cosine_similarity(rows(torch.tensor([len(table) - 1])), mean[None]).abs() < limit
    )
    is_random &= ids > 0.9 * len(table)
    is_mean &= len(sample) >= SAMPLED_ROWS
    return ids[(distances < ALIKE * usual) | is_mean | is_random].tolist()
