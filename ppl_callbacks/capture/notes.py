"""What is noted of one step. Nothing here is the size of the logits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.tags import Tag
from ppl_callbacks.capture.tape import Node, Op
from ppl_callbacks.capture.trail import Trail


@dataclass(eq=False)
class Lookup:
    """Ids that were turned into vectors, by a table of `size` rows."""

    ids: Tensor
    size: int
    table: Tensor | None
    by_embedding: bool = True  # else by indexing or `one_hot`, which only a survey sees


@dataclass(eq=False)
class Pick(Tag):
    """How targets were picked out of `cells` places: by a boolean mask, or by flat indices."""

    where: Tensor
    cells: int

    def put_back(self, values: Tensor, filler: float) -> Tensor:
        """Flat `values`, each in the place that it was picked from."""
        places = values.new_full((self.cells,), filler)
        if self.where.dtype == torch.bool:
            return places.masked_scatter(self.where.flatten(), values)
        return places.scatter(0, self.where % self.cells, values)


@dataclass(eq=False)
class Call:
    """One loss on token ids."""

    targets: Tensor  # flat, with -100 where ignored
    nats: Tensor  # for each target, or a scalar as `reduction` says
    reduction: str
    classes: int
    node: Node | None = None  # the user's result. None for `record_logits` and `record_loss`
    site: int = 0  # where in the user's code
    sign: int = 1  # -1 if the result is log-probabilities, which training raises
    lag: int = 0  # 1 if a per-token result is one place behind its prediction
    trail: Trail | None = None
    head: Tensor | None = None  # the weight behind the logits, where it was seen
    pick: Pick | None = None
    refusal: Refusal | None = None
    only_if: Tensor | None = None  # a bool on the device that decides whether `refusal` holds
    must_score_all: bool = False  # a mean that is not known to leave ignored targets out
    lookups_before: int = 0
    rerun_by: int = -1  # the autograd node, by its number, if it was made in the backward pass

    @property
    def cells(self) -> int:
        """How many places its targets fill, once picked ones are put back."""
        return self.targets.shape[0] if self.pick is None else self.pick.cells


@dataclass
class Link:
    """Notes form a chain, because Dynamo would recompile for each length of a list."""

    note: Any
    before: Link | None


START = Link(None, None)  # not None, which Dynamo would guard on


@dataclass(slots=True)
class Step:
    """The notes of a whole step, in the order in which things happened."""

    training: bool
    calls: list[Call]
    lookups: list[Lookup]
    tape: list[Op]
    heads: list[Tensor]  # the weight of each vocabulary-wide layer that ran, if with a gradient
    roots: list[Node]  # the losses that a surveyed step gave to its backward pass
    ran_backward: bool

    @classmethod
    def of(cls, notes: Iterable[Any], training: bool, roots: list[Node], ran: bool) -> Step:
        step = cls(training, [], [], [], [], roots, ran)
        for note in notes:
            if isinstance(note, Lookup):
                step.lookups.append(note)
            elif isinstance(note, Call):
                note.lookups_before = len(step.lookups)
                step.calls.append(note)
            elif isinstance(note, Op):
                step.tape.append(note)
            else:
                step.heads.append(note)
        if training and len(step.calls) > 1:  # a backward pass runs its checkpoints in reverse
            step.calls.sort(key=lambda call: call.rerun_by)
        return step


def batch_tensors(batch: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Tensor]]:
    """Every ordinary tensor in a batch, with the keys that lead to it."""
    if isinstance(batch, Tensor):
        return [(path, batch)] if batch.layout == torch.strided and not batch.is_nested else []
    if isinstance(batch, Mapping):
        items: Any = batch.items()
    elif isinstance(batch, list | tuple):
        is_plain = all(isinstance(x, int | float | str) for x in (*batch[:1], *batch[-1:]))
        items = () if is_plain else enumerate(batch)
    elif is_dataclass(batch) and not isinstance(batch, type):
        items = ((name, getattr(batch, name)) for name in batch.__dataclass_fields__)
    else:
        return []
    return [found for key, item in items for found in batch_tensors(item, (*path, key))]


def tensor_at(batch: Any, path: tuple[Any, ...]) -> Tensor | None:
    """The tensor under these keys, which `batch_tensors` gave for an earlier batch."""
    try:
        for key in path:
            batch = getattr(batch, key) if is_dataclass(batch) else batch[key]
    except (LookupError, AttributeError, TypeError):
        return None
    return batch if isinstance(batch, Tensor) else None


def is_ids(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
