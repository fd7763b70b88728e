"""Everything that the step-zero rules may look at, as plain numbers that travel between ranks."""

from __future__ import annotations

from dataclasses import dataclass, field

from ppl_callbacks.step_zero.evidence.padding import IdCount, Visible
from ppl_callbacks.step_zero.evidence.split import Split
from ppl_callbacks.step_zero.evidence.weights import Origin
from ppl_callbacks.step_zero.probe.sight import Sight
from ppl_callbacks.totals import Totals

# The codes that each kind of evidence can prove.
FROM_LOGITS = ("wrong-loss-input", "logits-too-wide")
FROM_LAYOUT = ("labels-not-shifted", "labels-shifted-twice", "eos-never-scored")
FROM_PATHS = ("answer-visible", "rows-mixed", "labels-misaligned")


@dataclass(frozen=True)
class StrayIds:
    """Ids that an embedding or head of `size` rows lacks."""

    where: str
    size: int
    count: int
    examples: list[int]


@dataclass(frozen=True)
class Placement:
    """Where the targets sit among the embedded ids."""

    shift: int
    slack: int  # how much shorter a row of targets is than a row of ids
    matched: int
    compared: int
    matched_next: int  # how many equal the id one ahead of their column
    scattered: bool  # scored targets are strewn along the rows, as a masked model's are
    spliced: bool  # the network may shift its embedded inputs itself
    ids: list[int]  # a short stretch, with the targets of the same columns
    targets: list[int]


@dataclass
class FirstBatch:
    """One rank's first batch. What could not be found stays None, and `not_checked` says why."""

    origin: Origin = "unknown"
    frequency_bias: bool = False
    declared_vocab: int | None = None
    tokenizer_size: int | None = None

    loss: float | None = None  # as the step gave it, without Lightning's scaling
    totals: Totals | None = None
    vocab_size: int | None = None
    largest_target: int = 0
    entropy: float = 0.0  # of the targets' own frequencies
    digest: int | None = None  # of the targets
    own_nats: float = 0.0  # the user's criterion, summed
    wrong_counts: dict[str, int] = field(default_factory=dict)  # that a loss might be divided by

    strays: StrayIds | None = None
    split: Split | None = None
    broken: int = 0
    probabilities: bool = False
    unnormalised: bool = False

    placement: Placement | None = None
    visible: Visible | None = None
    padding: IdCount | None = None
    unscored_eos: IdCount | None = None

    sights: list[Sight] = field(default_factory=list)
    from_loss: bool = False  # the probe began at the loss's own input, not behind the head
    rows_seen: int = 0
    head_cells: int = 0  # hidden states behind one prediction, where that is most of a row

    not_checked: dict[str, str] = field(default_factory=dict)

    def skip(self, reason: str, *codes: str) -> None:
        for code in codes:
            self.not_checked.setdefault(code, reason)
