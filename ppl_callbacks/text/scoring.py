"""A causal model's loss on a long text."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ppl_callbacks.nll import token_nll
from ppl_callbacks.sequences import (
    ROW_COLUMNS,
    SUM_COLUMNS,
    SequenceTotals,
    add_up,
    row_sums,
)
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.text.windows import SlidingWindows

BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


@dataclass(frozen=True)
class TextScore:
    """The totals, and the running nats and bytes at the end of each window."""

    sequences: SequenceTotals
    vocab_size: int
    running_nats: Tensor
    running_bytes: Tensor


@torch.inference_mode()
def score_text(
    model: nn.Module, windows: SlidingWindows, sizes: TokenSizes, name: str
) -> TextScore:
    device = next(model.parameters()).device
    sizes.to(device)
    accepted = inspect.signature(model.forward).parameters
    rows = max(1, BATCH_TOKENS.get(device.type, 1024) // windows.window)
    batches: Iterable[dict[str, Tensor]] = DataLoader(windows, batch_size=rows)
    sums = torch.zeros(SUM_COLUMNS, dtype=torch.float64)
    per_window = torch.zeros(len(windows), 2, dtype=torch.float64)
    for index, batch in enumerate(tqdm(batches, desc=name, unit="batch", leave=False)):
        scored = (batch["labels"] >= 0).any(0).nonzero()
        first, end = int(scored[0]), int(scored[-1]) + 1
        inputs, targets = batch["input_ids"][:, : end - 1], batch["labels"][:, first:end]
        inputs, targets, kept = inputs.to(device), targets.to(device), end - first
        # The head is a large part of a small model, and context needs no logits.
        options = {"use_cache": False, "logits_to_keep": kept}
        logits = model(inputs, **{k: v for k, v in options.items() if k in accepted}).logits
        nats, vocab_size = token_nll(logits[:, -kept:], targets), logits.shape[-1]
        del logits  # before the next ones are made
        found = row_sums(nats, targets, sizes.measure(targets, inputs[:, -kept:])).cpu()
        sums += add_up(found)
        per_window[index * rows : (index + 1) * rows] = found[:, [0, 2]]
    return TextScore(SequenceTotals.of(sums), vocab_size, *per_window.cumsum(0).T)


def gap_stderr(a: TextScore, b: TextScore, stretches: int = 30) -> float:
    """Standard error of the difference in nats per byte, pairing the same stretches of text.

    Hard passages are hard for both models, so this is far below either one's own error bar.
    NaN where the text has too few windows.
    """
    coarse = min(a, b, key=lambda score: len(score.running_bytes)).running_bytes
    count = min(stretches, len(coarse))
    if count < 4:
        return float("nan")
    cuts = coarse[torch.arange(1, count + 1) * len(coarse) // count - 1]
    zero = cuts.new_zeros(1)

    def nats_at_cuts(score: TextScore) -> Tensor:
        """Windows of different tokenizers end at different bytes, so interpolate."""
        size, nats = torch.cat([zero, score.running_bytes]), torch.cat([zero, score.running_nats])
        right = torch.searchsorted(size, cuts).clamp(1, len(size) - 1)
        share = (cuts - size[right - 1]) / (size[right] - size[right - 1]).clamp(min=1)
        return nats[right - 1].lerp(nats[right], share)

    gaps, sizes = ((x.diff(prepend=zero)) for x in (nats_at_cuts(a) - nats_at_cuts(b), cuts))
    rows = gaps.new_zeros(count, ROW_COLUMNS)
    rows[:, 0], rows[:, 1] = gaps, sizes
    return SequenceTotals.of(add_up(rows)).nll_stderr
