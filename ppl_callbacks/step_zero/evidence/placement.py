"""Where the targets sit among the embedded ids."""

from __future__ import annotations

from dataclasses import dataclass

from ppl_callbacks.capture.layout import Alignment
from ppl_callbacks.step_zero.evidence import dependence
from ppl_callbacks.step_zero.evidence.padding import is_strewn
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.probe.choose import is_picked_in_place, predicts_own_input
from ppl_callbacks.step_zero.probe.states import head_rows

EXAMPLE_IDS = 4


@dataclass(frozen=True)
class Placement:
    shift: int
    slack: int  # how much shorter a row of targets is than a row of ids
    matched: int
    compared: int
    strewn: bool  # scored targets are spread along the rows, as a masked model's are
    spliced: bool  # the network may shift its embedded inputs itself
    fed: bool  # the targets are embedded too, and each is fed to its own prediction
    at_own_position: bool | None  # where the way to the loss could be traced
    ids: list[int]  # a short stretch, with the targets of the same columns
    targets: list[int]


def placement(step: ExaminedStep) -> Placement:
    trial = step.maybe(dependence.experiment)
    fed = step.maybe(dependence.fed_targets)
    best: Alignment = fed or (trial.alignment if trial else step.ties[0])
    row = int(best.compared.sum(1).argmax())
    columns = best.compared[row].nonzero().flatten()[:EXAMPLE_IDS]
    return Placement(
        shift=best.shift,
        slack=best.slack,
        matched=best.count(best.shift),
        compared=int(best.compared.sum()),
        strewn=is_strewn(best.targets >= 0),
        spliced=step.recorder.spliced,
        fed=fed is not None,
        at_own_position=predicts_own_input(step, best),
        ids=best.at(0)[row, columns].clamp(min=-1).tolist(),
        targets=best.targets[row, columns].tolist(),
    )


def sure_placement(step: ExaminedStep) -> Placement:
    """`placement`, where it also tells which position each prediction comes from."""
    trial = step.maybe(dependence.experiment)
    is_traced = trial is not None and trial.probe.knows_positions
    if not is_traced and is_picked_in_place(step, step.ties[0]):
        raise dependence.NOT_FOLLOWED
    return step.get(placement)


def scrambled(step: ExaminedStep) -> bool:
    """Whether one prediction's class scores are seen to come from several positions."""
    traced = [rows for call in step.calls[:1] if (rows := head_rows(call)) is not None]
    return any(bool((rows[:, 0] != rows[:, 1]).float().mean() > 0.5) for rows in traced)
