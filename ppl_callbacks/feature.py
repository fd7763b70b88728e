"""What passes between a `Run` and a feature. A feature sees no trainer and no other feature."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from ppl_callbacks.findings import Finding, Report

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from ppl_callbacks.capture.observer import Observer
    from ppl_callbacks.capture.scores import Scores
    from ppl_callbacks.capture.steps import Settled
    from ppl_callbacks.distributed import Ranks
    from ppl_callbacks.tally.evaluation import Pass
    from ppl_callbacks.tally.training import Batches
    from ppl_callbacks.text.sizes import TokenSizes

STATE_VERSION = 2
# Why the ranks meet: to log a point, to save or end, before an evaluation's figures, or for room.
Moment = Literal["point", "checkpoint", "end", "evaluation", "full"]


@dataclass(frozen=True)
class Setting:
    """What a host knows of its run."""

    model: nn.Module
    ranks: Ranks
    fitting: bool  # False for `validate` or `test` alone
    optimizers: Callable[[], Sequence[Optimizer]]
    validates: Callable[[], bool]
    tokenizer: Any = None  # the trainer's own, for a feature that was given none
    has_wandb: bool = False
    has_all_optimizers: bool = True  # False where the user's own code may step others


@dataclass(frozen=True)
class Wishes:
    """What a feature wants tallied, and how its keys are named."""

    totals: bool = False
    scores: bool = False  # calls of `see`
    sizes: TokenSizes | None = None
    group_by: str | int | Callable[[Any], Any] | None = None
    sequences: bool = False  # each evaluated sequence's sums
    prefix: str = ""


@dataclass(frozen=True)
class Scaling:
    """How the loss given to the backward pass relates to the batch's mean loss."""

    factor: float = 1.0  # by which the host has multiplied the step's own loss
    accumulated: int = 1  # batches that the host divides by, as part of that factor
    right_divisor: float | None = None  # a count of tokens that the host has the step divide by
    known: bool = True  # False if the user's own loop may be scaling it for accumulation


@dataclass(frozen=True)
class Look:
    """A training step, to be examined after its backward pass and before the update."""

    settle: Callable[[bool], Settled]  # given whether the backward pass is still to come
    batch: Any
    updates: int  # optimizer steps so far
    scaling: Scaling
    update_follows: bool  # else the gradients are being accumulated


@dataclass(frozen=True)
class Lines:
    """A chart of named lists of (x, y) points."""

    x_name: str
    lines: Mapping[str, Sequence[Sequence[float]]]


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Page:
    html: str


@dataclass
class Results:
    """What a feature has to say. Keys are as Lightning logs them."""

    figures: dict[str, float] = field(default_factory=dict)
    references: dict[str, float] = field(default_factory=dict)  # constant lines, for W&B alone
    summary: dict[str, Any] = field(default_factory=dict)
    charts: dict[str, Lines | Table | Page] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notices: dict[str, str | None] = field(default_factory=dict)  # by topic; each is said once
    report: Report | None = None
    stop: bool = False


class Feature:
    """`share` runs on each rank, and the matching `on_` method gets what all of them returned.

    The run makes every collective, so a feature that fails on one rank cannot hang the others.
    """

    name: str
    looks = False  # whether it wants to examine the coming training step
    unpooled_batches = 0  # that other ranks hold, when a checkpoint could not wait for them

    def start(self, setting: Setting) -> Wishes:
        return Wishes()

    def start_training(self, updates: int, resumed: bool) -> None:
        """Any checkpoint has been loaded. With no updates so far, forget earlier runs."""

    # Looking closely at a step

    def observer(self, look: Look | None) -> Observer | None:
        """Who should see the ops of a step that is about to run. With no `look`, a sanity check."""
        return None

    def keep_graphs_valid(self) -> None:
        """A compiled training step is about to run unobserved. Leave it as its graphs expect."""

    def stop_observing(self) -> None:
        """That step is over, however it ended."""

    def examine(self, look: Look | None, together: Callable[[Any], list[Any]]) -> Any:
        """This rank's evidence. With no `look`, of the evaluation before training."""

    def judge(self, evidence: list[Any]) -> Results:
        return Results()

    def on_crash(self) -> Results:
        return Results()

    # Following the run

    def see(self, stage: str, scores: Scores) -> None:
        """This rank's scores, several steps at a time. No host sync belongs here."""

    def before_update(self) -> None:
        """The gradients are ready. No host sync belongs here."""

    def to_merge(self, moment: Moment) -> Tensor | None:
        """A tensor whose cells should take their least value on any rank."""
        return None

    def share_training(self, moment: Moment, updates: int) -> Any: ...

    def on_training(self, batches: Batches, shared: list[Any]) -> Results:
        return Results()

    def share_pass(self, stage: str) -> Any: ...

    def on_pass(self, evaluation: Pass, shared: list[Any]) -> Results:
        return Results()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        state = self.saved()
        return state and {"version": STATE_VERSION, **state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("version")) not in range(1, STATE_VERSION + 1):
            raise ValueError(
                f"The checkpoint holds {self.name} state of format {version}, and this release "
                f"reads up to format {STATE_VERSION}. Upgrade ppl_callbacks."
            )
        self.restore(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """A run's own objects stay behind when `ddp_spawn` pickles the callbacks."""
        return {key: x for key, x in vars(self).items() if key not in ("_host", "_setting")}

    def saved(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """From what `saved` gave, in any released format."""
