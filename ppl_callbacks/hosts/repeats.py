"""Which rows of an evaluation batch a distributed sampler has repeated."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from ppl_callbacks.tally.repeats import Repeats


def repeats_in(loader: Any, batch_index: int) -> Repeats | None:
    """Call it while the loader stands at that batch."""
    fields = getattr(loader, "__dict__", {})
    # Through a progress bar, and Fabric's wrapper.
    if (inner := fields.get("iterable", fields.get("_dataloader"))) is not None:
        return repeats_in(inner, batch_index)
    if hasattr(loader, "end_of_dataloader"):
        return _by_accelerate(loader)
    index, repeats = _by_sampler(loader)
    return repeats if batch_index == index else None


def _by_sampler(loader: Any) -> tuple[int, Repeats | None]:
    """`DistributedSampler` repeats at most one sample on a rank, as its last."""
    batcher = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(loader if batcher is None else batcher, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return -1, None
    last_sample = sampler.total_size - sampler.num_replicas + sampler.rank
    if last_sample < len(sampler.dataset) or len(sampler) != sampler.num_samples:  # type: ignore[arg-type]
        return -1, None
    if batcher is not None and type(batcher) is not BatchSampler:
        return 0, Repeats(1, None)
    last_batch, before = divmod(len(sampler) - 1, 1 if batcher is None else batcher.batch_size)
    return last_batch, Repeats(1, before + 1)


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
