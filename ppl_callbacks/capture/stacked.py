"""Replaying the tapes of many steps as one, where they differ only in their tensors' values."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture.replay import Replay, Unfollowed, gradients_of, widened
from ppl_callbacks.capture.tape import SCALAR_ARITHMETIC, SUMS, Node, Op, leading_to

# Ops that `vmap` runs for many steps at once. It would loop over some others, and warn.
STACKABLE = SUMS | SCALAR_ARITHMETIC | {
    "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "detach",
    "float", "double", "to", "masked_fill", "getitem",
}  # fmt: skip
MIN_STACKED = 8  # below this, `vmap` costs more to start than it saves

type Summed = tuple[Sequence[Op], Sequence[Node]]  # a tape, and the nodes to add up


def leaf_gradients(sums: Sequence[Summed]) -> dict[Node, Tensor | None]:
    """For each step, the gradient of its sum to the results of its loss calls."""
    if len(sums) >= MIN_STACKED:
        with suppress(Unfollowed):  # then they are replayed one by one
            return _stacked([Pattern.of(*one) for one in sums])
    replays = [(Replay(tape, ends), ends) for tape, ends in sums]
    leaves = {node: leaf for replay, _ in replays for node, leaf in replay.leaves.items()}
    values = [replay.values[node] for replay, ends in replays for node in ends]
    return dict(zip(leaves, _of_sum(values, [*leaves.values()]), strict=True))


@dataclass(slots=True)
class Pattern:
    """A tape, as a `key` that steps can share and the tensors in which they differ."""

    tape: list[Op]
    ends: Sequence[Node]
    key: list[Any] = field(default_factory=list)
    leaves: dict[Node, Tensor] = field(default_factory=dict)
    constants: list[Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, tape: Sequence[Op], ends: Sequence[Node]) -> Pattern:
        """Raises `Unfollowed` for a tape that must be replayed alone."""
        found, places = cls(leading_to(tape, ends), ends), dict[Node, int]()

        def place_of(node: Node) -> int:
            if node not in places:
                if node.value is None:
                    raise Unfollowed
                places[node], found.leaves[node] = len(places), node.value
                found.key += (node.value.shape, node.value.dtype)
            return places[node]

        for op in found.tape:
            if op.function is None or op.in_place or op.name not in STACKABLE:
                raise Unfollowed
            found.key += (op.function, op.detaches, *op.kwargs)
            for value in (*op.args, *op.kwargs.values()):
                if type(value) is Node:
                    found.key.extend((Node, place_of(value)))
                elif isinstance(value, Tensor) and op.name != "getitem":
                    found.constants.append(value)
                    found.key += (value.shape, value.dtype, value.device)
                elif _is_literal(value):
                    found.key += (type(value), value)
                else:
                    raise Unfollowed
            for node in filter(None, op.outputs):
                places[node] = len(places)
        found.key.extend([place_of(node) for node in ends])
        return found


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    if isinstance(value, slice):
        return _is_literal((value.start, value.stop, value.step))
    is_named = value is None or value is ...
    return is_named or isinstance(value, int | float | torch.dtype | torch.device)


def _stacked(patterns: Sequence[Pattern]) -> dict[Node, Tensor | None]:
    first = patterns[0]
    if any(pattern.key != first.key for pattern in patterns):
        raise Unfollowed

    def run(leaves: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
        stand_ins = dict(zip(map(id, first.constants), constants, strict=True))
        tape = [
            replace(
                op,
                args=[stand_ins.get(id(x), x) for x in op.args],
                kwargs={name: stand_ins.get(id(x), x) for name, x in op.kwargs.items()},
            )
            for op in first.tape
        ]
        values = Replay(tape, first.ends, dict(zip(first.leaves, leaves, strict=True))).values
        return [values[node] for node in first.ends]

    values = zip(*(pattern.leaves.values() for pattern in patterns), strict=True)
    leaves = [widened(torch.stack(x)).requires_grad_() for x in values]
    constants = [torch.stack(x) for x in zip(*(x.constants for x in patterns), strict=True)]
    gradients = _of_sum(torch.vmap(run)(leaves, constants), leaves)
    found: dict[Node, Tensor | None] = {}
    by_leaf = zip(*(pattern.leaves for pattern in patterns), strict=True)
    for nodes, stack in zip(by_leaf, gradients, strict=True):
        found.update(() if stack is None else zip(nodes, stack.unbind(), strict=True))
    return found


def _of_sum(ends: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Any]:
    return gradients_of([(end, torch.ones_like(end)) for end in ends], leaves)
