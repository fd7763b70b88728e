"""Which rows of an evaluation batch a distributed sampler has repeated."""

from __future__ import annotations

import gc
from itertools import islice
from types import GeneratorType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ppl_callbacks.run import Source
from ppl_callbacks.tally.repeats import Repeats
from ppl_callbacks.upstream.torch import LOADER_ITERATOR, samplers_of

WRAPPERS = (enumerate, zip, map, islice, tuple, GeneratorType)
MAX_WRAPPERS = 6


def loader_in(batches: Any, depth: int = 0) -> Any:
    """The dataloader or its iterator, behind a progress bar, Fabric, `enumerate` and the like."""
    fields = getattr(batches, "__dict__", {})
    if (inner := fields.get("iterable", fields.get("_dataloader"))) is not None:
        return loader_in(inner, depth)
    if isinstance(batches, WRAPPERS) and depth < MAX_WRAPPERS:
        found = (loader_in(x, depth + 1) for x in gc.get_referents(batches))
        return next((x for x in found if isinstance(x, DataLoader | LOADER_ITERATOR)), batches)
    return batches


def source_of(batches: Any, stage: str, index: int = 0) -> Source:
    """What a run needs to know of the dataloader behind these batches."""
    loader = loader_in(batches)
    rows = getattr(loader, "batch_size", None)
    if hasattr(loader, "end_of_dataloader"):
        return Source(stage, index, rows, lambda _: _by_accelerate(loader))
    return Source(stage, index, rows, _by_sampler(loader).get)


def _by_sampler(loader: Any) -> dict[int, Repeats]:
    """By batch. `DistributedSampler` repeats at most one sample on a rank, as its last."""
    batcher, sampler = samplers_of(loader)
    if not isinstance(sampler, DistributedSampler):
        return {}
    last_sample = sampler.total_size - sampler.num_replicas + sampler.rank
    if last_sample < len(sampler.dataset) or len(sampler) != sampler.num_samples:  # type: ignore[arg-type]
        return {}
    if batcher is not None and type(batcher) is not BatchSampler:
        return {0: Repeats(1, None)}
    last_batch, before = divmod(len(sampler) - 1, 1 if batcher is None else batcher.batch_size)
    return {last_batch: Repeats(1, before + 1)}


def _by_accelerate(loader: Any) -> Repeats | None:
    """Accelerate fills the ranks' last batches from the start, and counts the real rows in them."""
    if not loader.end_of_dataloader or loader.remainder <= 0:
        return None
    from accelerate import PartialState

    parts = (loader.batch_sampler, loader.sampler, loader.dataset)
    shard = next((x for x in parts if hasattr(x, "process_index")), PartialState())
    is_dispatched = hasattr(loader, "split_batches")
    if (isinstance(shard, PartialState) and not is_dispatched) or shard.num_processes == 1:
        return None
    if not getattr(shard, "even_batches", True):
        return None
    rows = loader.total_batch_size // shard.num_processes
    if is_dispatched:  # the last batch is cut into equal, shorter slices
        rows = -(-loader.remainder // shard.num_processes)
    real = min(max(loader.remainder - shard.process_index * rows, 0), rows)
    return Repeats(rows - real, rows) if real < rows else None
