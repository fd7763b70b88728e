"""What the alarms keep in a checkpoint, and how each released format is read.

All but the text's counts are the same on every rank, so all ranks reach the same findings.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypedDict

from torch import Tensor


@dataclass
class History:
    steps: int = 0
    judged_at: int = 0
    recent: list[list[float]] = field(default_factory=list)  # nats and tokens of the last steps
    point_steps: int = 0  # how many of them the latest training point covers
    unlogged_steps: int = 0
    passes: list[list[float]] = field(default_factory=list)  # the best, then up to two later ones
    followed_set: str | None = None  # the validation set of those passes
    episodes: list[str] = field(default_factory=list)  # alarms that have fired and not cleared
    empty: list[int] = field(default_factory=list)  # of each recent batch: 1 if it scored nothing
    last_spike: int | None = None  # the step of the last one told


@dataclass
class SpikeState:
    level: float = 0.0
    tokens: float = 0.0  # in a usual step or batch
    jumps: list[float] = field(default_factory=list)  # recent losses, less the level at the time
    start: int | None = None  # the step at which the open spike began
    age: int = 0  # of that spike, in steps or batches
    culprit: list[Any] = field(default_factory=list)  # the fields of its costliest `BatchScore`
    peak: float = 0.0
    told: bool = False


@dataclass
class EpochState:
    """How the current epoch began, to know it again after a resume."""

    epoch: int = -1
    was_cut_short: bool = False  # whether more batches were due after the latest
    opening: list[int] = field(default_factory=list)  # the digests of rank 0's first batches
    cycles: bool = False  # whether those have come round again within the epoch


class TextState(TypedDict):
    counts: Tensor  # of each id as a target, after one cell for the unscored
    slots: Tensor | None  # of the n-gram sketch
    length: int  # of the longest training row
    prompts: Tensor  # training rows that began with unscored context, and all rows


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """The state in today's format. Fields that format 1 lacks start from their defaults."""
    if state["version"] == 1:
        history = dict(state["history"])
        # A pass's step was the curve's x value, one less than its checkpoint's.
        history["passes"] = [[step + 1, *rest] for step, *rest in history["passes"]]
        state = state | {"version": 2, "history": history, "batch_spikes": {}, "epoch": {}}
    return state
