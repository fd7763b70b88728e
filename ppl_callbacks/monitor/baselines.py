"""N-gram models of the first training tokens, scored on each validation pass."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.feature import Lines, Results
from ppl_callbacks.monitor.curves import thinned
from ppl_callbacks.monitor.state import BaselinesState
from ppl_callbacks.text.ngrams import Counts, NGramModel
from ppl_callbacks.totals import IGNORE_INDEX, Totals

MAX_POSITIONS = 1 << 22  # of training and of a validation pass, over all ranks. It bounds memory
_NO_IDS = torch.zeros(0, dtype=torch.int32, device="cpu")


class Baselines:
    def __init__(self, state: BaselinesState | None = None) -> None:
        self._counts, self._positions = Counts.of(_NO_IDS), 0
        self._curve: list[list[float]] = []
        if state is not None:
            self._counts = Counts(*(state[name].cpu() for name in vars(self._counts)))  # type: ignore[literal-required]
            self._positions, self._curve = state["positions"], list(state["curve"])
        self._uncounted: list[Tensor] = []  # pooled training ids
        self._pieces: dict[str, list[Tensor]] = {}  # this rank's, by stage
        self._room: dict[str, int] = {}
        self._model: NGramModel | None = None

    def add(self, stage: str, scores: Scores, ranks: int) -> None:
        """Keep the targets, with a -100 before each sequence."""
        used = self._positions if stage == "train" else 0
        room = self._room.get(stage, (MAX_POSITIONS - used) // ranks)
        if stage != "test" and room > 0:
            flat = F.pad(scores.targets, (1, 0), value=IGNORE_INDEX).flatten()[:room]
            self._pieces.setdefault(stage, []).append(flat.int())
            self._room[stage] = room - len(flat)

    def take(self, stage: str) -> Tensor:
        """This rank's ids since they were last taken."""
        self._room.pop(stage, None)
        return torch.cat([_NO_IDS, *(piece.cpu() for piece in self._pieces.pop(stage, []))])

    def train(self, ids: list[Tensor]) -> None:
        self._uncounted += [piece for piece in ids if len(piece)]
        self._positions += sum(map(len, ids))

    def score(self, pieces: list[Tensor], vocab_size: int, ppl: float, step: int) -> Results:
        counts, ids = self._counted(), torch.cat(pieces)
        if not counts.unigrams.any() or not (ids >= 0).any():
            return Results()
        if self._model is None or self._model.vocab_size < vocab_size:
            self._model = NGramModel(counts, max(vocab_size, len(counts.unigrams)))
        nats = [self._model.nats(ids, "unigram"), self._model.nats(ids, "interpolated")]
        unigram, bigram = (Totals(float(x.sum()), len(x)).ppl for x in nats)
        self._curve = thinned([*self._curve, [step, ppl, unigram, bigram]])
        names = enumerate(("model", "unigram", "bigram"), 1)
        lines = {name: [(point[0], point[i]) for point in self._curve] for i, name in names}
        figures = {"val/unigram_ppl": unigram, "val/bigram_ppl": bigram}
        return Results(figures, charts={"val/ppl_and_baselines": Lines("step", lines)})

    def saved(self) -> BaselinesState:
        counts = self._counted()
        return BaselinesState(
            unigrams=counts.unigrams, pairs=counts.pairs, pair_counts=counts.pair_counts,
            positions=self._positions, curve=list(self._curve),
        )  # fmt: skip

    def _counted(self) -> Counts:
        if self._uncounted:
            self._counts += Counts.of(torch.cat(self._uncounted))
            self._uncounted, self._model = [], None
        return self._counts
