"""Choosing how to probe a step, and reading what the probe finds."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from ppl_callbacks.capture.layout import Alignment, as_rows
from ppl_callbacks.capture.survey import Port
from ppl_callbacks.step_zero.evidence.first_batch import FROM_PATHS, FirstBatch
from ppl_callbacks.step_zero.probe import gradients
from ppl_callbacks.step_zero.probe.gradients import CannotProbe
from ppl_callbacks.step_zero.probe.sight import Sight, seen_cells, sight, worth_probing
from ppl_callbacks.step_zero.subject import Subject

NO_PATH = "no prediction depends on another position yet, as with zero-initialised layers"


def probe(
    found: FirstBatch, subject: Subject, ties: list[Alignment], batch_major: bool, sharded: bool
) -> Alignment | None:
    """Fill in what predictions depend on. Of equally good alignments, return the healthiest."""
    best = ties[0] if ties else None
    try:
        if sharded:
            raise CannotProbe("the model is sharded; one step on a single device will check it")
        if not subject.lookups:
            raise CannotProbe("no embedding was seen")
        with gradients.untouched(subject.survey.root):
            if best is None:
                _probe_unaligned(found, subject, batch_major)
            else:
                ties = _fed_the_targets(subject, ties) or ties
                ties = [tie for tie in ties if tie.source == ties[0].source]
                best = _probe_aligned(found, subject, ties)
    except CannotProbe as reason:
        found.skip(str(reason), *FROM_PATHS)
    except Exception as error:  # the user's network, or memory. Its text might quote their data
        found.skip(f"the probe could not run ({type(error).__name__})", *FROM_PATHS)
    return best


def _fed_the_targets(subject: Subject, ties: list[Alignment]) -> list[Alignment]:
    """Beside the right inputs, the targets themselves may be embedded.

    An encoder that reads them whole may be meant to. Feeding each to its own position is not.
    """
    twins = [tie for tie in ties if tie.shift == 0 and tie.source != ties[0].source]
    twins = [tie for tie in twins if tie.source == twins[0].source]
    trial = FirstBatch()
    if twins and _own_graph_inputs(subject, subject.lookups[twins[0].source].ids):
        with suppress(CannotProbe):
            _probe_aligned(trial, subject, twins)
    return twins if trial.sights and all(s.target_is_strongest for s in trial.sights) else []


def _probe_aligned(found: FirstBatch, subject: Subject, ties: list[Alignment]) -> Alignment:
    best = ties[0]
    ids, chosen = subject.lookups[best.source].ids, worth_probing(best)
    if not chosen:
        raise CannotProbe("the targets are too repetitive")
    places = [int(subject.cells(best)[cell]) for cell in chosen]
    inputs = _own_graph_inputs(subject, ids)
    maps = _from_the_loss(found, subject, places, inputs, ids) if inputs else []
    found.from_loss = bool(maps)
    if not maps:
        maps = _from_the_head(subject, best, chosen, inputs, ids)
        found.skip("the probe began behind the head", "labels-misaligned")
    if not all(dependence.isfinite().all() for dependence in maps):
        raise CannotProbe("the gradients are not finite")

    def sights(tie: Alignment) -> list[Sight]:
        seen = []
        for place, dependence in zip(places, maps, strict=True):
            row, column = (subject.cells(tie) == place).nonzero()[0].tolist()
            if tie.compared[row, column]:
                target, holder = int(tie.targets[row, column]), column + tie.shift
                seen.append(sight(as_rows(dependence, tie.axis), _row(tie, row), holder, target))
        return seen

    def health(tie: Alignment) -> tuple[int, int]:
        return sum(s.healthy for s in sights(tie)), sum(s.rows_seen == 1 for s in sights(tie))

    best = max(ties, key=health)
    seen = sights(best)
    if not found.from_loss and any(s.last_seen is None for s in seen):
        raise CannotProbe(NO_PATH if not any(map(Tensor.any, maps)) else "the layout is unclear")
    found.sights, found.rows_seen = seen, max(s.rows_seen for s in seen)
    if all(s.cells_seen <= 1 for s in seen):
        found.skip(NO_PATH, "answer-visible", "rows-mixed")
    elif len(best.ids) == 1:
        found.skip("the batch has one row", "rows-mixed")
    return best


def _probe_unaligned(found: FirstBatch, subject: Subject, batch_major: bool) -> None:
    """With no place for the targets, only the mixing of rows can be seen."""
    found.skip("the targets are not among the inputs", "answer-visible", "labels-misaligned")
    ids = subject.lookups[-1].ids
    inputs = _own_graph_inputs(subject, ids) if ids.ndim == 2 else []
    last = subject.scored.nonzero().flatten()[-1:].tolist()
    maps = _from_the_loss(found, subject, last, inputs, ids) if inputs else []
    if not maps or seen_cells(maps[0]).sum() <= 1:
        raise CannotProbe("the targets are not among the inputs")
    rows, columns = (int(seen_cells(maps[0]).any(axis).sum()) for axis in (1, 0))
    if rows > 1 and columns == 1 and not batch_major:
        raise CannotProbe("it is not known which axis is time")
    found.rows_seen = rows


def _own_graph_inputs(subject: Subject, ids: Tensor) -> list[Port]:
    """Where these ids were embedded, if the step's own graph can safely be probed up to there."""
    if not subject.survey.reusable or not gradients.can_walk_twice(subject.graph):
        return []
    ports = [x.port for x in subject.lookups if x.port and torch.equal(x.ids, ids)]
    return [port for port in ports if port.edge.node in subject.graph]


def _from_the_loss(
    found: FirstBatch, subject: Subject, places: list[int], inputs: list[Port], ids: Tensor
) -> list[Tensor]:
    """Nothing if a zero-initialised head hides the paths."""
    maps = []
    for place in places:
        detail, index = subject.prediction(place)
        if detail is None or detail.port is None:
            return []
        head = [detail.head] if detail.head and detail.head.edge.node in subject.graph else []
        sizes = gradients.on_own_graph(detail.port, detail.class_axis, index, inputs + head)
        maps.append(torch.stack(sizes[: len(inputs)]).sum(0).view(ids.shape))
        if not maps[-1].any():
            return []
        if head and sizes[-1].numel() <= ids.numel():
            cells = int(seen_cells(sizes[-1]).sum())
            found.head_cells = cells if cells > max(2, min(ids.shape) / 2) else 0
    return maps


def _from_the_head(
    subject: Subject,
    best: Alignment,
    chosen: list[tuple[int, int]],
    inputs: list[Port],
    ids: Tensor,
) -> list[Tensor]:
    """Probe the hidden state that should give each chosen prediction."""
    survey, length = subject.survey, best.ids.shape[1]
    # Rows of about the inputs' length start where those do. Of others, assume the best.
    ahead = 0 if 0 <= length - best.targets.shape[1] <= 1 else best.shift - 1
    cells = [(_row(best, row), min(max(column + ahead, 0), length - 1)) for row, column in chosen]
    head = subject.details[-1] and subject.details[-1].head
    if inputs and head:
        flat = [gradients.hidden_cell(head.shape, ids, best.axis, *cell) for cell in cells]
        if None not in flat:
            sizes = [gradients.on_own_graph(head, -1, i, inputs) for i in flat if i is not None]
            return [torch.stack(size).sum(0).view(ids.shape) for size in sizes]
    if survey.network is None:
        raise CannotProbe("the step is compiled whole, or its network is not called as a module")
    if survey.communicates:
        raise CannotProbe("the network talks to other ranks")
    rows, classes = sorted({row for row, _ in cells}), subject.calls[0].classes
    if ids.ndim != 2:
        rows = list(range(len(best.ids)))
    return [gradients.by_replay(survey.network, ids, best.axis, rows, c, classes) for c in cells]


def _row(layout: Alignment, row: int) -> int:
    return row if layout.row_of is None else int(layout.row_of[row])
