"""Which hidden state each prediction was made from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.logits import Logits
from ppl_callbacks.capture.notes import Call
from ppl_callbacks.capture.tags import tag_of
from ppl_callbacks.capture.trail import Trail, repeat
from ppl_callbacks.tensors import full_tensor, mix

KEY_WIDTH = 16  # values by which one hidden state is told from the others
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cuda")
STAND_IN_CLASSES = 1021  # a prime, so that only moves that keep whole predictions still fit


@dataclass
class HeadInput:
    """The hidden states that went into a head, before any slicing or reordering."""

    identity: int
    shape: torch.Size
    cells: Tensor  # for each prediction, its flat cell among them. -1 where two cells are equal


class HeadInputs:
    """Follows hidden states through moves to each head, in an eager step."""

    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()
        self._heads: dict[int, tuple[Any, HeadInput]] = {}  # by the id of a trail's shape

    def see(self, name: str, operands: list[Tensor], result: Any) -> None:
        if not operands or not (source := operands[0]).is_floating_point() or source.ndim < 2:
            return
        if name in ops.MOVES:
            for moved in ops.results_of(result):
                keeps_states = isinstance(moved, Tensor) and moved.shape[-1:] == source.shape[-1:]
                if keeps_states and moved is not source and tag_of(source) is None:
                    self._origins[moved] = self._origins.get(source, source)
        elif name in ops.PROJECTIONS and isinstance(trail := tag_of(result), Trail):
            states = [
                x for x in operands if x.shape[:-1] == result.shape[:-1] and x is not trail.head
            ]
            if states and trail.last is None:
                self._heads[id(trail.shape)] = (trail.shape, self._traced_back(states[0]))

    def of(self, call: Call, logits: Logits) -> HeadInput | None:
        if logits.weight is not None:
            return self._traced_back(logits.values)
        if call.trail is None or id(call.trail.shape) not in self._heads:
            return None
        head_input, rows = self._heads[id(call.trail.shape)][1], head_rows(call)
        return None if rows is None else replace(head_input, cells=head_input.cells[rows[:, 0]])

    def _traced_back(self, given: Tensor) -> HeadInput:
        origin = self._origins.get(given, given)
        cells = torch.arange(given.shape[:-1].numel())
        if origin is not given and len(cells):
            known, order = _keys(origin.to(given.dtype)).sort()
            wanted = _keys(given)
            first, last = (torch.searchsorted(known, wanted, right=x) for x in (False, True))
            cells = order[first.clamp(max=len(order) - 1)].where(last - first == 1, -1)
        return HeadInput(id(origin), origin.shape, cells)


def _keys(states: Tensor) -> Tensor:
    bits = (
        full_tensor(states.detach())[..., :KEY_WIDTH].float().cpu().contiguous().view(torch.int32)
    )
    return mix(bits.long() + (torch.arange(bits.shape[-1]) << 32)).sum(-1).flatten()


def head_rows(call: Call) -> Tensor | None:
    """For each prediction, the least and the greatest row of the head's output that it draws on.

    The step's own moves are repeated on row numbers. The two differ if a `view` scrambled them.
    """
    if (trail := call.trail) is None or trail.shape is None:
        return None
    leading = torch.Size(trail.shape[:-1])
    is_ambiguous = trail.classes in (*leading, leading.numel())
    classes = trail.classes if is_ambiguous else min(trail.classes, STAND_IN_CLASSES)

    def resized(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(resized, value))
        if isinstance(value, Tensor):
            return value.cpu()
        return classes if type(value) is int and value == trail.classes else value

    numbers = torch.arange(leading.numel(), dtype=torch.int32).view(*leading, 1)
    rows = numbers.repeat(*[1] * len(leading), classes)
    try:
        for move in trail.moves():
            if move.name in ops.MOVES and move.name not in CASTS:
                if move.function is None:
                    return None
                rows = repeat(replace(move, args=resized(move.args)), rows)
    except (RuntimeError, IndexError, TypeError):
        return None
    if (rows := as_predictions(rows, classes, len(call.targets))) is None:
        return None
    return torch.stack(rows.aminmax(dim=-1), -1).view(-1, 2).long()


def as_predictions(given: Tensor, classes: int, count: int) -> Any:
    """A loss's input with its classes last, or None if it does not hold `count` predictions."""
    if given.numel() != classes * count or not given.ndim:
        return None
    if given.shape[-1] == classes:
        return given
    return given.movedim(1, -1) if given.ndim > 2 and given.shape[1] == classes else None
