"""Scores windows of unequal length in batches, with little padding and in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppl_callbacks.sequences import row_sums
from ppl_callbacks.text.causal import CausalModel
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.totals import IGNORE_INDEX

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 4096  # 0.5 and 2 GB of logits at 128,000 classes
CPU_PADDING = 0.15  # of a row at most; on a CPU, more costs more than a smaller batch does
POOL_BATCHES = 32  # sorted by length together; enough to leave a few percent of padding


class Window(NamedTuple):
    """Token ids, of which the first `context` are not scored."""

    ids: Tensor
    context: int
    file: int


def pools(
    windows: Iterable[Window], batch_size: int | None, device: torch.device
) -> Iterator[list[Window]]:
    """Consecutive windows, `POOL_BATCHES` batches' worth at a time."""
    pool, filled = [], 0.0
    for window in windows:
        pool.append(window)
        filled += 1 / _rows(window, batch_size, device)
        if filled >= POOL_BATCHES:
            yield pool
            pool, filled = [], 0.0
    if pool:
        yield pool


def batches(
    pool: list[Window], batch_size: int | None, device: torch.device
) -> Iterator[list[int]]:
    """The indices of each batch's windows. The longest come first, to run out of memory early."""
    order = sorted(range(len(pool)), key=lambda i: (-len(pool[i].ids), pool[i].context))
    while order:
        longest = pool[order[0]]
        batch = order[: _rows(longest, batch_size, device)]
        if batch_size is None and device.type == "cpu":
            batch = [i for i in batch if len(pool[i].ids) >= len(longest.ids) * (1 - CPU_PADDING)]
        yield batch
        del order[: len(batch)]


def score_batch(model: CausalModel, windows: list[Window], sizes: TokenSizes) -> Tensor:
    """The `row_sums` of the windows, on the CPU."""
    ids = pad_sequence([w.ids for w in windows], batch_first=True, padding_value=IGNORE_INDEX)
    contexts = torch.tensor([window.context for window in windows])
    first = int(contexts.min())
    is_context = torch.arange(ids.shape[1]) < contexts[:, None]
    targets = ids.masked_fill(is_context, IGNORE_INDEX)[:, first:].to(model.device)
    # Padding is on the right, where a causal model cannot see it, so it needs no attention mask.
    inputs = ids[:, :-1].clamp(min=0).to(model.device)
    text = sizes.measure(targets, inputs[:, first - 1 :])
    rows = row_sums(model.nats(inputs, targets), targets, text).cpu()
    model.check_finite(rows)
    return rows


def _rows(longest: Window, batch_size: int | None, device: torch.device) -> int:
    tokens = CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS
    return batch_size or max(1, tokens // len(longest.ids))
