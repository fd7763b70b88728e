"""The group, or the dataloader, that each row of a batch belongs to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks import sequences
from ppl_callbacks.capture.notes import tensor_at
from ppl_callbacks.capture.plan import JOINED, Path
from ppl_callbacks.capture.shorthand import Planned
from ppl_callbacks.tally.rows import Rows

GroupBy = str | int | Callable[[Any], Any]
Piece = Sequence[Any] | Tensor  # labels of consecutive rows. A tensor stays on its device


class Unlabelled(Exception):
    """Says why a batch's rows have no labels."""


@dataclass
class Labelled:
    """Each label's `sequences.add_up`, or the reason that some scored rows have none."""

    sums: dict[str, Tensor]
    problem: str | None = None

    @classmethod
    def pooled(cls, ranks: Sequence[Labelled]) -> Labelled:
        if problem := next((one.problem for one in ranks if one.problem), None):
            return cls({}, problem)
        sums: dict[str, Tensor] = {}
        for one in ranks:
            sums |= {label: sums.get(label, 0) + x for label, x in one.sums.items()}
        return cls(dict(sorted(sums.items())))


class Labels:
    """Notes each batch's labels as it passes. Those on a device are read only at the end."""

    def __init__(self, label: Callable[[Any, Any], Piece]) -> None:
        self._label = label  # of a batch, and the key in it of one dataloader's batch or None
        self._noted: dict[tuple[int, Path], list[Piece]] = {}
        self._problem: str | None = None

    @classmethod
    def by_group(cls, group_by: GroupBy) -> Labels:
        def label(batch: Any, loader: Any) -> Piece:
            batch = batch if loader is None else batch[loader]
            try:
                labels = group_by(batch) if callable(group_by) else _field(batch, group_by)
            except Exception as error:  # its text could quote the user's data
                what = f"raised {type(error).__name__}"
                if not callable(group_by):
                    keys = f", which has {list(batch)}" if isinstance(batch, Mapping) else ""
                    what = f"{group_by!r} is not in the batch{keys}"
                raise Unlabelled(f"group_by {what}") from error
            if isinstance(labels, Tensor):
                return labels.detach().flatten().clone()
            labels = labels.tolist() if hasattr(labels, "tolist") else labels
            return [labels] if isinstance(labels, str | int | float) else list(labels or [None])

        return cls(label)

    @classmethod
    def by_loader(cls) -> Labels:
        return cls(lambda _, loader: [loader])

    def note(self, number: int, step: Planned, batch: Any, several_loaders: bool) -> None:
        for group in step.plan.groups:
            if (place := group[0].batch_rows) is None:
                continue
            paths = [place.path]
            if place.path[:1] == (JOINED,):
                keys = batch.keys() if isinstance(batch, Mapping) else range(len(batch))
                paths = [(key, *place.path[1:]) for key in keys]
            try:
                self._noted[number, place.path] = [
                    self._piece(batch, path, place.axis, several_loaders) for path in paths
                ]
            except Unlabelled as problem:
                self._problem = str(problem)

    def _piece(self, batch: Any, path: Path, axis: int, several_loaders: bool) -> Piece:
        ids = tensor_at(batch, path)
        assert ids is not None
        rows = ids.shape[axis] if ids.ndim < 3 else ids.shape[:-1].numel()
        labels = self._label(batch, path[0] if several_loaders else None)
        if len(labels) == 1:  # one label for the whole batch
            return labels.expand(rows) if isinstance(labels, Tensor) else [*labels] * rows
        if len(labels) != rows:
            raise Unlabelled(f"group_by gave {len(labels)} labels for a batch of {rows} rows")
        return labels

    def drain(self, rows: Rows) -> tuple[Labelled, list[str | None]]:
        """The sums by label, and each row's label."""
        noted, problem, self._noted, self._problem = self._noted, self._problem, {}, None
        tensors = [x for pieces in noted.values() for x in pieces if isinstance(x, Tensor)]
        values = iter(torch.cat(tensors).tolist() if tensors else ())
        by_batch = {
            key: [
                _text(next(values) if isinstance(piece, Tensor) else piece[i])
                for piece in pieces
                for i in range(len(piece))
            ]
            for key, pieces in noted.items()
        }
        labels: list[str | None] = []
        for span in rows.spans:
            known = by_batch.get((span.batch, span.path or ()))
            if span.batch in rows.refusals:
                known = [None] * (span.first + span.rows)
            elif known is None or span.batch in rows.reordered:
                why = "the rows that the step scores could not be matched with the batch's rows"
                return Labelled({}, problem or why), []
            labels += known[span.first : span.first + span.rows]
        members: dict[str, list[int]] = {}
        for row, label in enumerate(labels):
            if label is not None:
                members.setdefault(label, []).append(row)
        sums = {label: sequences.add_up(rows.sums[own]) for label, own in members.items()}
        return Labelled({label: x for label, x in sums.items() if x[1] > 0}), labels


def _field(batch: Any, key: str | int) -> Any:
    return batch[key] if isinstance(batch, Mapping) or isinstance(key, int) else getattr(batch, key)


def _text(label: Any) -> str | None:
    label = label.item() if isinstance(label, Tensor) else label
    if isinstance(label, float):  # a float32 label of 0.1 reads 0.10000000149
        return str(int(label)) if label.is_integer() else f"{label:.7g}"
    return None if label is None else str(label)
