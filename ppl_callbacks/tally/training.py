"""Training batches since the ranks last pooled them."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.scores import Scores, Skipped
from ppl_callbacks.capture.shorthand import Planned
from ppl_callbacks.sequences import HASH, HASH_RANGE, TEXT
from ppl_callbacks.tally.labels import GroupBy, Labelled, Labels
from ppl_callbacks.tally.rows import Rows, RowTally
from ppl_callbacks.text.sizes import TokenSizes
from ppl_callbacks.totals import TextSize, Totals

# The worst rows are named for the first few batches that cost this much more than the median.
COSTLY_NATS, COSTLY_BATCHES, WORST_ROWS = 0.3, 16, 3
SKIPPED_IN_A_ROW = 25  # then the latest loss is read. Skipping a NaN now and then is healthy
REWARDS_END_AFTER = 50  # batches in a row that push no target down


class Place(NamedTuple):
    """Where in the run a batch is."""

    step: int  # the x value of the point that its update would be logged at
    epoch: int
    batch: int  # within the epoch
    epoch_length: int | None = None  # where the loader has one
    is_last: bool | None = None  # of its epoch, where the host can tell


class BatchScore(NamedTuple):
    """One batch on one rank."""

    place: Place
    rank: int
    number: int  # among this rank's batches, as in `Span.batch`
    nats: float
    tokens: int
    digest: int  # of its targets
    worst_rows: tuple[tuple[int, float], ...] = ()  # each with its NLL


@dataclass
class Batches:
    """The batches of one rank or, once pooled, of all ranks."""

    scores: list[BatchScore]  # in the order of training, then of rank
    refusals: Counter[Refusal]
    text: TextSize
    vocab_size: int
    groups: Labelled
    loaders: Labelled
    moment: str = ""
    updates: int = 0
    step: int = 0
    skipped: BatchScore | None = None  # the first of many in a row, if the loss is not finite

    @classmethod
    def pooled(
        cls, ranks: list[Batches], under_rewards: bool, moment: str, updates: int, step: int
    ) -> Batches:
        refusals = sum((one.refusals for one in ranks), Counter[Refusal]())
        if under_rewards:  # a batch that happens to push nothing down is no sample of the text
            refusals[Refusal.PUSHES_DOWN] += sum(len(one.scores) for one in ranks)
            ranks = []
        scores = [score for one in ranks for score in one.scores]
        return cls(
            sorted(scores, key=lambda score: (score.place[:3], score.rank)),
            refusals,
            sum((one.text for one in ranks), TextSize()),
            max((one.vocab_size for one in ranks), default=0),
            Labelled.pooled([one.groups for one in ranks]),
            Labelled.pooled([one.loaders for one in ranks]),
            moment, updates, step, next((one.skipped for one in ranks if one.skipped), None),
        )  # fmt: skip

    @property
    def totals(self) -> Totals:
        return Totals(sum(x.nats for x in self.scores), sum(x.tokens for x in self.scores))


class TrainingTally:
    def __init__(
        self,
        rank: int,
        sizes: TokenSizes | None,
        group_by: GroupBy | None,
        listen: Callable[[Scores], None] | None,
    ) -> None:
        self._rank, self._rows = rank, RowTally(sizes, listen)
        self._groups = None if group_by is None else Labels.by_group(group_by)
        self._loaders: Labels | None = None
        self._places: dict[int, Place] = {}
        self._count = self._skips = 0
        self._first_skipped = Place(0, 0, 0)
        self._skipped: BatchScore | None = None
        self._in_doubt = 0  # batches that must still pass without pushing a target down

    def __len__(self) -> int:
        return len(self._places)

    def skip(self, place: Place, step: Skipped) -> bool:
        """Returns True once, when many batches in a row have been skipped for their loss."""
        self._first_skipped = self._first_skipped if self._skips else place
        self._skips += 1
        if self._skips != SKIPPED_IN_A_ROW or math.isfinite(nats := float(step.nats.sum())):
            return False
        self._skipped = BatchScore(self._first_skipped, self._rank, 0, nats, 0, 0)
        return True

    def add(self, place: Place, step: Planned | Refusal, batch: Any, loaders: bool) -> None:
        """`loaders` says that the batch holds one batch of each of several dataloaders."""
        number = self._count = self._count + 1
        self._places[number], self._skips = place, 0
        if loaders and self._loaders is None:
            self._loaders = Labels.by_loader()
        for labels in (self._groups, self._loaders):
            if labels is not None and not isinstance(step, Refusal):
                labels.note(number, step, batch, loaders)
        self._rows.add(number, step)

    def drain(self) -> Batches:
        rows, places, self._places = self._rows.drain(), self._places, {}
        groups, loaders = (
            labels.drain(rows)[0] if labels else Labelled({})
            for labels in (self._groups, self._loaders)
        )
        text = TextSize(*map(int, rows.sums[:, TEXT].sum(0).tolist()))
        refusals = Counter(rows.refusals.values())
        scores, skipped, self._skipped = self._by_batch(rows, places), self._skipped, None
        return Batches(scores, refusals, text, rows.vocab_size, groups, loaders, skipped=skipped)

    def pooled(self, ranks: list[Batches], moment: str, updates: int, step: int) -> Batches:
        """Every rank's drained batches as one."""
        pushes_down = any(Refusal.PUSHES_DOWN in one.refusals for one in ranks)
        scored = max(len(one.scores) for one in ranks)
        under_rewards = pushes_down or 0 < scored < self._in_doubt
        self._in_doubt = REWARDS_END_AFTER if pushes_down else self._in_doubt - scored
        return Batches.pooled(ranks, under_rewards, moment, updates, step)

    def _by_batch(self, rows: Rows, places: dict[int, Place]) -> list[BatchScore]:
        if not rows.spans:
            return []
        first = min(places)
        owners = torch.tensor([span.batch - first for span in rows.spans])
        owners = owners.repeat_interleave(torch.tensor([span.rows for span in rows.spans]))
        sums = rows.sums.new_zeros(max(places) - first + 1, rows.sums.shape[1])
        sums.index_add_(0, owners, rows.sums)
        table = torch.cat([sums[:, :2], sums[:, HASH] % HASH_RANGE], 1).tolist()
        scores = [
            BatchScore(
                places[number], self._rank, number, nats, int(tokens), int(high * HASH_RANGE + low)
            )
            for number, (nats, tokens, high, low) in enumerate(table, first)
            if number in places and number not in rows.refusals
        ]
        nlls = [x.nats / x.tokens if x.tokens and math.isfinite(x.nats) else 0.0 for x in scores]
        limit = statistics.median(nlls or [0.0]) + COSTLY_NATS if len(nlls) > 2 else -math.inf
        costly = sorted((i for i, nll in enumerate(nlls) if nll > limit), key=lambda i: -nlls[i])
        for i in costly[:COSTLY_BATCHES] if rows.by_sequence else ():
            own = rows.sums[owners == scores[i].number - first]
            worst = (own[:, 0] / own[:, 1].clamp(min=1)).topk(min(WORST_ROWS, len(own)))
            pairs = zip(worst.indices.tolist(), worst.values.tolist(), strict=True)
            scores[i] = scores[i]._replace(worst_rows=tuple(pairs))
        return scores
