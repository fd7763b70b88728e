"""Scores documents with a causal model, each on its own, and adds up the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.score_files import SequenceScores
from ppl_callbacks.sequences import HASH, HASH_RANGE, ROW_COLUMNS, SUM_COLUMNS, add_up
from ppl_callbacks.text.batches import Window, batches, pools, score_batch
from ppl_callbacks.text.causal import CausalModel
from ppl_callbacks.text.encode import encode
from ppl_callbacks.text.files import Document
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.text.stretches import RunningTotals
from ppl_callbacks.text.windows import SlidingWindows

NATS, TOKENS, BYTES = 0, 1, 2  # columns of `row_sums`


@dataclass(frozen=True)
class Windowing:
    """How documents are cut up, as in `SlidingWindows`."""

    window: int
    stride: int
    bos: int | None


class Scorer:
    """One model's sums over the documents. Memory grows with them only if `keep_sequences`."""

    def __init__(
        self, model: CausalModel, windowing: Windowing, files: int, keep_sequences: bool
    ) -> None:
        self.model, self.windowing = model, windowing
        self.sizes = TokenSizes(model.tokenizer).to(model.device)
        self.sums_by_file = torch.zeros(files, SUM_COLUMNS, dtype=torch.float64)  # of `add_up`
        self.token_counts = torch.zeros(model.embeddings, dtype=torch.int64)
        self.running = RunningTotals()
        self.documents = self.skipped = 0
        self._kept: list[tuple[Tensor, ...]] | None = [] if keep_sequences else None

    def score(
        self,
        documents: Iterable[Document],
        batch_size: int | None,
        on_bytes: Callable[[int], object],
    ) -> None:
        """Add the documents' scores. `on_bytes` hears how much text each batch held."""
        for pool in pools(self._windows(documents), batch_size, self.model.device):
            rows = torch.empty(len(pool), ROW_COLUMNS, dtype=torch.float64)
            for batch in batches(pool, batch_size, self.model.device):
                rows[batch] = score_batch(self.model, [pool[i] for i in batch], self.sizes)
                on_bytes(int(rows[batch, BYTES].sum()))
            self._add(rows, torch.tensor([window.file for window in pool]))

    def sequence_scores(self, file_names: list[str]) -> SequenceScores:
        """Each window's sums, grouped by file if there are several."""
        hashes, nats, tokens, files = map(torch.cat, zip(*self._kept or (), strict=True))
        if len(file_names) == 1:
            files, file_names = torch.full_like(files, -1), []
        return SequenceScores(hashes, nats, tokens, files, file_names, stage="eval", step=0)

    def _windows(self, documents: Iterable[Document]) -> Iterator[Window]:
        cut = self.windowing
        for file, pieces in documents:
            ids = encode(pieces, self.model.tokenizer)
            if len(ids) < 1 + (cut.bos is None):
                self.skipped += 1
                continue
            self.model.check_id(int(ids.max()))
            self.documents += 1
            self.token_counts.index_add_(0, ids, torch.ones(1, dtype=torch.int64).expand(len(ids)))
            windows = SlidingWindows(ids, cut.window, cut.stride, cut.bos)
            yield from (Window(*windows.unpadded(i), file) for i in range(len(windows)))

    def _add(self, rows: Tensor, files: Tensor) -> None:
        for file in files.unique():
            self.sums_by_file[file] += add_up(rows[files == file])
        self.running.extend(rows[:, NATS], rows[:, BYTES])
        if self._kept is not None:
            high, low = rows[:, HASH].long().T
            nats, tokens = rows[:, NATS].clone(), rows[:, TOKENS].long()
            self._kept.append((high * HASH_RANGE + low, nats, tokens, files))
