"""What the predictions depend on: other rows, their own targets, earlier documents, padding."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.capture.layout import Alignment, as_rows
from ppl_callbacks.step_zero.evidence import rows
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.probe.choose import probed_ids
from ppl_callbacks.step_zero.probe.probe import Probe

TRIALS, MAX_ROUNDS = 8, 4  # positions tried along the rows, and passes that they may take
ALONG_THE_ROW = (0.0, 1.0, 0.3, 0.6, 0.1, 0.45, 0.8, 0.2)  # of each trial, among the scored
MAX_GAP = 3  # positions between a prediction's last input and its target that are looked for
ABOVE_MIXING = 4  # where rows mix, a leak must be this much stronger than the mixing
NO_PATH = Missing(
    "no prediction depends on another position yet, as with layers that start at zero", "update"
)
NOT_FOLLOWED = Missing("it could not be traced which position each prediction comes from")


@dataclass(frozen=True)
class Cell:
    """One prediction: its place among the flat targets, and where the ids hold its target."""

    place: int
    row: int
    holder: int
    target: int


class Experiment:
    """A probe, addressed by the rows and positions of one alignment."""

    def __init__(self, step: ExaminedStep, alignment: Alignment) -> None:
        self.alignment, self._places = alignment, step.places(alignment)
        self.probe: Probe = step.probe(alignment)
        shape = probed_ids(step, alignment).shape
        self.rows, self.length = alignment.ids.shape
        # For each input: its row and its position.
        order = as_rows(torch.arange(shape.numel()).view(shape), alignment.axis).flatten().argsort()
        self._row, self._position = (
            (order // self.length).view(shape),
            (order % self.length).view(shape),
        )
        ids = alignment.ids if alignment.row_of is None else alignment.ids[alignment.row_of]
        # A repeated id may be padding. A padded position attends to nothing or to everything.
        text = (ids != ids[:, :1]).cumsum(1) > 0
        own_input = alignment.at(max(alignment.shift - 1, 0), text.long()) == 1
        matched = alignment.compared & (alignment.at(alignment.shift) == alignment.targets)
        self.usable = matched & own_input & (alignment.at(alignment.shift - 1) != alignment.targets)
        if not self.usable.any():
            raise Missing("this batch has too few different targets", "batch")
        self.reference = self.cell(self._reference_row(), 0.3)
        self.own = float(self.strength([self.reference], 0, self.length)[0])

    def _reference_row(self) -> int:
        """The last row, since under a mask along the wrong axis the first sees no other."""
        usable, moved = self.usable.any(1), self.alignment.row_of
        if moved is not None and (usable & (moved != torch.arange(len(moved)))).any():
            usable &= moved != torch.arange(len(moved))
        return int(usable.nonzero()[-1])

    def cell(self, row: int, along: float, among: Tensor | None = None) -> Cell:
        columns = (self.usable[row] if among is None else among).nonzero().flatten()
        # An odd position is inside every block of an even size.
        odd = columns[(columns + self.alignment.shift) % 2 == 1]
        columns = odd if len(odd) else columns
        column = int(columns[round(along * (len(columns) - 1))])
        source = row if self.alignment.row_of is None else int(self.alignment.row_of[row])
        target = int(self.alignment.targets[row, column])
        return Cell(int(self._places[row, column]), source, column + self.alignment.shift, target)

    def strength(self, cells: list[Cell], start: Tensor | int, end: Tensor | int) -> Tensor:
        """Of each prediction on its own row's inputs, from `start` up to `end`."""
        shape = (-1, *[1] * self._row.ndim)
        own_rows = self._row == torch.tensor([cell.row for cell in cells]).view(shape)
        start, end = (torch.as_tensor(x).view(shape) for x in (start, end))
        inputs = own_rows & (self._position >= start) & (self._position < end)
        return self.probe.strength(inputs, torch.tensor([cell.place for cell in cells]))

    def on_other_rows(self, cell: Cell) -> float:
        return float(self.probe.strength((self._row != cell.row)[None], torch.tensor([cell.place])))

    def shows(self, strength: Tensor | float) -> Tensor:
        return torch.as_tensor(strength) > self.probe.noise * self.own

    def rounds(self) -> list[list[Cell]]:
        """Predictions from all along the rows, one to a row in each round."""
        usable = self.usable.any(1).nonzero().flatten().tolist()
        count = min(MAX_ROUNDS, -(-TRIALS // len(usable)))
        along = iter(ALONG_THE_ROW * len(usable) * count)
        return [[self.cell(row, next(along)) for row in usable] for _ in range(count)]


def holders(cells: list[Cell]) -> Tensor:
    return torch.tensor([cell.holder for cell in cells])


def experiment(step: ExaminedStep) -> Experiment:
    """On the alignment whose rows the model keeps apart. It stays on this rank."""
    ties = [tie for tie in step.ties if tie.source == step.ties[0].source]
    layouts = {(tie.axis, tie.order): tie for tie in reversed(ties)}
    first = Experiment(step, ties[0])
    for tie in (tie for tie in ties if layouts[tie.axis, tie.order] is tie):
        trial = first if tie is ties[0] else Experiment(step, tie)
        if trial.own and (
            len(layouts) == 1 or not trial.shows(trial.on_other_rows(trial.reference))
        ):
            return trial
    return first


@dataclass(frozen=True)
class RowUse:
    own_row: bool
    other_rows: bool
    cell: Cell | None


def row_use(step: ExaminedStep) -> RowUse:
    """Whether one prediction reads its own row, and any other."""
    if not any(tie.is_convincing for tie in step.part.ties) and not step.part.predicts_next:
        return _row_use_without_alignment(step)
    trial = step.get(experiment)
    others = trial.on_other_rows(trial.reference) if trial.rows > 1 else 0.0
    if not trial.own and not others:
        raise NO_PATH
    own_row = trial.own > trial.probe.noise * others
    return RowUse(own_row, bool(trial.shows(others)), trial.reference)


def _row_use_without_alignment(step: ExaminedStep) -> RowUse:
    """For a masked model. Which axis is time is known only if the batch has named tensors."""
    ids, scored = probed_ids(step, None), (torch.cat(step.part.targets) >= 0).nonzero().flatten()
    if ids.ndim != 2 or sum(map(len, step.part.targets)) != ids.numel():
        raise Missing("the targets are not among the inputs, as in a masked model")
    probe, (row, column) = step.probe(None), divmod(int(scored[-1]), ids.shape[1])
    in_row, in_column = torch.zeros(2, *ids.shape, dtype=torch.bool)
    in_row[row], in_column[:, column] = True, True
    own, along, across = (
        float(probe.strength(inputs[None], scored[-1:]))
        for inputs in (in_row & in_column, in_row & ~in_column, ~in_row)
    )
    floor = probe.noise * max(own, along, across)
    if max(along, across) <= floor:
        raise NO_PATH
    if along <= floor and not hasattr(step.look.batch, "keys"):
        raise Missing("it is not known which axis of the batch is time")
    return RowUse(True, across > floor, None)


def rows_apart(step: ExaminedStep) -> RowUse:
    """`row_use`, where finding no mixing means something."""
    use = step.get(row_use)
    if not use.other_rows:
        if len(rows.grid(step).ids) == 1:
            raise Missing("the batch has one row")
        if use.cell is not None:
            step.get(reads_context)
    return use


def reads_context(step: ExaminedStep) -> bool:
    """Raises unless some prediction depends on a position other than its own."""
    trial = step.get(experiment)
    if trial.own and not _has_a_silent_mixer(step):
        for cells in trial.rounds():
            own = holders(cells) - (1 if trial.alignment.slack else trial.alignment.shift)
            start, end = (0, own) if trial.alignment.shift >= 0 else (own + 1, trial.length)
            if trial.shows(trial.strength(cells, start, end)).any():
                return True
    raise NO_PATH


def _has_a_silent_mixer(step: ExaminedStep) -> bool:
    """Whether a layer of the width of an attention's output is still all zeros.

    Another path between positions, such as a convolution, would then hide that it is unchecked.
    """
    squares = [p for p in step.network.parameters() if p.ndim == 2 and p.requires_grad]
    squares = [p for p in squares if p.shape[0] == p.shape[1] > 1 and type(p) is torch.nn.Parameter]
    return step.look.updates < 3 and any(
        not p.any() for p in squares if p.untyped_storage().nbytes()
    )


@dataclass(frozen=True)
class Leak:
    """Of the predictions that were tried, those that read their target or what follows it."""

    tried: int
    cells: list[Cell]
    reads_later_inputs: bool = False
    reads_it_most: bool = False  # so the target is at the prediction's own position


def leak(step: ExaminedStep) -> Leak:
    trial, use = step.get(experiment), step.get(row_use)
    if not use.own_row:
        raise Missing("the predictions do not come from their targets' rows")
    rounds, floor = trial.rounds(), trial.probe.noise * trial.own
    if use.other_rows:  # then rows cannot be tried side by side
        rounds, floor = [[trial.reference]], ABOVE_MIXING * trial.on_other_rows(trial.reference)
    tried, found, later, most = 0, [], False, True
    for cells in rounds:
        tried, at = tried + len(cells), holders(cells)
        end = trial.length if trial.alignment.shift > 0 else at + 1
        if not (trial.strength(cells, at, end) > floor).any():
            continue
        on_target = trial.strength(cells, at, at + 1)
        after, before = (
            trial.strength(cells, at + 1, trial.length),
            trial.strength(cells, at - 1, at),
        )
        # In half precision one token of many can be rounded away, where all that follow are not.
        leaks = (on_target > floor) | (
            (after > floor) & (trial.probe.noise > 1e-4) & (trial.alignment.shift > 0)
        )
        found += [cell for cell, leaked in zip(cells, leaks.tolist(), strict=True) if leaked]
        later |= bool((leaks & (after > floor)).any())
        most &= bool((on_target > 2 * torch.maximum(before, after)).float().mean() > 0.7)
    if not found:
        step.get(reads_context)
    return Leak(tried, found, later, most and bool(found))


def gap(step: ExaminedStep) -> int | None:
    """How far each target is beyond the last input that its prediction reads: 1 when healthy.

    None if that differs from one prediction to the next.
    """
    trial, use = step.get(experiment), step.get(row_use)
    if not use.own_row:
        return None
    cells = [trial.reference] if use.other_rows else trial.rounds()[0]
    cells = [cell for cell in cells if cell.holder >= MAX_GAP] or [
        trial.cell(trial._reference_row(), 1.0)
    ]
    at = holders(cells)
    for distance in range(1, MAX_GAP + 1):
        reads = trial.shows(trial.strength(cells, at - distance, trial.length))
        if reads.float().mean() > 0.5:
            return distance if distance == 1 or reads.all() else None
    return None


def traced_gap(step: ExaminedStep) -> int | None:
    """`gap`, where it is known and not assumed which hidden state each prediction came from."""
    if not step.get(experiment).probe.knows_positions:
        raise NOT_FOLLOWED
    return step.get(gap)


def fed_targets(step: ExaminedStep) -> Alignment | None:
    """The targets, if they are embedded beside the right inputs and fed to their own positions.

    An encoder that reads them whole may be meant to, so it must not read the later ones.
    """
    twins = [tie for tie in step.ties if tie.shift == 0 and tie.source != step.ties[0].source]
    if not twins:
        return None
    trial = Experiment(step, twins[0])
    cells = [trial.reference]
    at = holders(cells)
    reads_own, reads_later = (
        trial.strength(cells, *x) for x in ((at, at + 1), (at + 1, trial.length))
    )
    has_later = trial.reference.holder + 1 < trial.length
    return (
        twins[0]
        if trial.own and has_later and trial.shows(reads_own) and not trial.shows(reads_later)
        else None
    )


@dataclass(frozen=True)
class Reach:
    """A prediction that reads inputs before `boundary`, in its row."""

    cell: Cell
    boundary: int
    declared_by: str = ""


def earlier_documents(step: ExaminedStep) -> Reach | None:
    if (declared := step.get(rows.document_starts)) is None:
        return None
    return _reach(step, declared.starts, declared.name)


def left_padding(step: ExaminedStep) -> Reach | None:
    ends = step.get(rows.left_padding_ends)
    return _reach(step, ends, "") if ends else None


def _reach(step: ExaminedStep, boundaries: dict[int, list[int]], name: str) -> Reach | None:
    """Tries, in each row, the first scored prediction after a boundary."""
    trial, use = step.get(experiment), step.get(row_use)
    if use.other_rows or not trial.alignment.in_order or trial.alignment.shift < 1:
        raise Missing("the predictions do not keep to their rows")
    positions = torch.arange(trial.usable.shape[1]) + trial.alignment.shift - 1
    cells, ends = [], []
    for row, starts in boundaries.items():
        for start in starts:
            if (after := trial.usable[row] & (positions >= start)).any():
                cells.append(trial.cell(row, 0.0, after))
                ends.append(start)
                break
    if not cells:
        raise Missing("this batch scores nothing after such a boundary", "batch")
    reads = trial.shows(trial.strength(cells, 0, torch.tensor(ends))).tolist()
    if not any(reads):
        step.get(reads_context)
        return None
    return Reach(cells[reads.index(True)], ends[reads.index(True)], name)


PROBED = (rows_apart, leak, gap, traced_gap, fed_targets, earlier_documents, left_padding)
