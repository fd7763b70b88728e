"""The monitor's options that keep tokens, not just sums."""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.scores import Scores
from ppl_callbacks.distributed import Ranks
from ppl_callbacks.monitor.samples import STREAM_CELLS, TokenCostTally, TokenStream
from ppl_callbacks.monitor.token_view import token_page
from ppl_callbacks.run import Session
from ppl_callbacks.tally.evaluation import Pass
from ppl_callbacks.text.ngrams import NGramModel
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.totals import Totals

COSTLIEST = 100
CHART_POINTS = 1000


class Baselines:
    """N-gram models of the first training tokens, scored on each validation pass."""

    def __init__(self, ids: Tensor | None = None, curve: list[list[float]] | None = None) -> None:
        self._ids = torch.zeros(0, dtype=torch.int32) if ids is None else ids.cpu()  # pooled
        self._curve = curve or []  # step, then the model's, the unigram's and the bigram's ppl
        self._streams: dict[str, TokenStream] = {}
        self._model: NGramModel | None = None

    def add(self, stage: str, scores: Scores, ranks: int) -> None:
        if stage != "test":
            room = STREAM_CELLS - len(self._ids) * (stage == "train")
            self._streams.setdefault(stage, TokenStream(room // ranks)).add(scores)

    def pool_training(self, ranks: Ranks) -> None:
        if len(self._ids) + ranks.size <= STREAM_CELLS and len(new := self._pooled("train", ranks)):
            self._ids, self._model = torch.cat([self._ids, new]), None

    def score(self, session: Session, whole: Pass) -> dict[str, float]:
        self.pool_training(session.ranks)
        ids = self._pooled("val", session.ranks)
        if not (self._ids >= 0).any() or not (ids >= 0).any():
            return {}
        if self._model is None or self._model.vocab_size < whole.vocab_size:
            self._model = NGramModel(self._ids, max(whole.vocab_size, int(self._ids.max()) + 1))
        nats = [self._model.nats(ids, "unigram"), self._model.nats(ids, "interpolated")]
        unigram, bigram = (Totals(float(x.sum()), len(x)).ppl for x in nats)
        self._curve.append([session.step, whole.sequences.totals.ppl, unigram, bigram])
        if len(self._curve) > CHART_POINTS:
            self._curve = self._curve[::2]
        names = enumerate(("model", "unigram", "bigram"), 1)
        lines = {name: [(point[0], point[i]) for point in self._curve] for i, name in names}
        session.board.lines(
            f"{session.keys.prefix}val/ppl_and_baselines", "step", lines, session.step
        )
        return {"val/unigram_ppl": unigram, "val/bigram_ppl": bigram}

    def saved(self) -> dict[str, Any]:
        return {"ids": self._ids, "curve": list(self._curve)}

    def _pooled(self, stage: str, ranks: Ranks) -> Tensor:
        return torch.cat(ranks.gather_objects(self._streams.pop(stage, TokenStream(0)).ids()))


class TokenView:
    """The first validation sequences shaded by their bits, and the tokens that cost most."""

    def __init__(self, sequences: int, sizes: TokenSizes) -> None:
        self._sequences, self._sizes = sequences, sizes
        self._tally = TokenCostTally(sequences)

    def add(self, scores: Scores) -> None:
        self._tally.add(scores)

    def show(self, session: Session) -> None:
        tally, self._tally = self._tally, TokenCostTally(self._sequences)
        costs = reduce(add, session.ranks.gather_objects(tally.costs()))
        board, key, spell = session.board, f"{session.keys.prefix}val", self._sizes.spell
        if board.logger is None:
            session.notices.once("show_tokens shows nothing without a WandbLogger.")
        elif costs.sequences:
            board.page(f"{key}/bits_by_token", token_page(costs.sequences, spell), session.step)
            rows = [
                [
                    spell(i).decode(errors="backslashreplace"),
                    i,
                    x.tokens,
                    x.bits_per(1),
                    x.bits_per_token,
                ]
                for i, x in costs.costliest(COSTLIEST)
            ]
            columns = ["token", "id", "count", "bits", "bits_per_token"]
            board.table(f"{key}/costliest_tokens", columns, rows, session.step)
