"""The rows that `DistributedSampler` repeats, to give every rank as many."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler


@dataclass(frozen=True)
class Repeats:
    """A rank's last sample is a repeat, of the first sample of rank `copied_from`, or none is."""

    copied_from: int | None
    batch_size: int  # 0 where a custom batch sampler hides the samples' order
    last_batch: int
    last_rows: int

    @classmethod
    def of(cls, loader: Any) -> Repeats | None:
        """None unless some rank has a repeat."""
        batcher = getattr(loader, "batch_sampler", None)
        sampler = getattr(loader if batcher is None else batcher, "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            return None
        samples = len(sampler.dataset)  # type: ignore[arg-type]
        if sampler.total_size <= samples:
            return None
        beyond = sampler.total_size - sampler.num_replicas + sampler.rank - samples
        copied_from = beyond % samples if beyond >= 0 else None
        if batcher is not None and type(batcher) is not BatchSampler:
            return cls(copied_from, 0, 0, 0)
        size = 1 if batcher is None else batcher.batch_size
        last_batch, before = divmod(len(sampler) - 1, size)
        return cls(copied_from, size, last_batch, before + 1)
