"""Running a tape again under autograd, to get the gradient of its sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.tape import DETACHES, SCALAR_ARITHMETIC, SUMS, Node, Op, leading_to

# Ops that `vmap` runs for many steps at once. It would loop over others, and warn.
STACKABLE = SUMS | SCALAR_ARITHMETIC | {
    "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "detach",
    "float", "double", "to", "masked_fill", "getitem",
}  # fmt: skip
MIN_STACKED = 8  # below this, `vmap` costs more to start than it saves


class Unfollowed(Exception):
    """The way from a loss to its sum leads through an op that cannot be replayed."""


class Replay:
    """The tape run again under autograd, up to `ends`. Use it outside inference mode."""

    def __init__(
        self, tape: Sequence[Op], ends: Sequence[Node], given: dict[Node, Tensor] | None = None
    ) -> None:
        self.values = given or {}
        self.leaves: dict[Node, Tensor] = {}
        self._detached: set[Node] = set()
        for op in leading_to(tape, ends):
            if op.function is None:
                raise Unfollowed
            try:
                self._run(op, ops.function(op.function))
            except (RuntimeError, IndexError) as error:  # such as a view of other strides
                raise Unfollowed from error
        for node in ends:
            self._value(node)

    def _value(self, node: Node) -> Tensor:
        if node not in self.values:
            if node.value is None:
                raise Unfollowed
            self.leaves[node] = node.value.clone().requires_grad_()
            self.values[node] = self.leaves[node].clone()  # a leaf cannot be written over
        return self.values[node]

    def _run(self, op: Op, func: Callable) -> None:
        # Evaluation often sums detached losses, so those are followed too. Beside live ones they
        # are constants, as a focal weight is.
        all_detached = self._detached.issuperset(op.inputs)

        def real(value: Any) -> Any:
            if isinstance(value, Node):
                constant = value in self._detached and not all_detached
                return self._value(value).detach() if constant else self._value(value)
            if isinstance(value, Tensor):
                return value.clone() if op.in_place or value.is_inference() else value
            return type(value)(map(real, value)) if type(value) in (list, tuple) else value

        args, kwargs = real(op.args), {key: real(value) for key, value in op.kwargs.items()}
        shape = kwargs.pop("result_shape", None)
        if op.name in DETACHES:
            result = args[0]
        elif shape and isinstance(mask := args[-1], Tensor) and mask.dtype == torch.bool:
            result = _selected(args[0], mask, shape, op.name)
        else:
            result = func(*args, **kwargs)
        results = args[:1] if op.in_place else ops.results_of(result)
        for node, value in zip(op.outputs, results, strict=True):
            if node is not None:
                self.values[node] = value
                if op.detaches or all_detached:
                    self._detached.add(node)


def _selected(values: Tensor, mask: Tensor, shape: list[int], name: str) -> Tensor:
    """`values[mask]` with no host sync, since the user's own call has shown how many there are."""
    if name == "masked_select":
        values, mask = torch.broadcast_tensors(values, mask)
    chosen = mask.flatten().logical_not().byte().argsort(stable=True)[: shape[0]]
    return values.reshape(-1, *shape[1:]).index_select(0, chosen.to(values.device))


type Summed = tuple[Sequence[Op], Sequence[Node]]  # a tape, and the nodes to add up


def leaf_gradients(sums: Sequence[Summed]) -> dict[Node, Tensor | None]:
    """For many steps, the gradient of each one's sum to the results of its loss calls."""
    patterns = [Pattern.of(*one) for one in sums] if len(sums) >= MIN_STACKED else []
    if patterns and all(x is not None and x.key == patterns[0].key for x in patterns):  # type: ignore[union-attr]
        with suppress(Unfollowed):  # such as a scalar on another device, which only `vmap` minds
            return _stacked(patterns)  # type: ignore[arg-type]
    replays = [Replay(*one) for one in sums]
    ends = [
        replay.values[n] for replay, (_, nodes) in zip(replays, sums, strict=True) for n in nodes
    ]
    leaves = {node: leaf for replay in replays for node, leaf in replay.leaves.items()}
    return dict(zip(leaves, _of_sum(ends, [*leaves.values()]), strict=True))


@dataclass(slots=True)
class Pattern:
    """A tape, as a `key` that steps can share and the tensors in which they differ."""

    tape: list[Op]
    ends: Sequence[Node]
    key: list[Any]
    leaves: list[Node]
    constants: list[Tensor]

    @classmethod
    def of(cls, tape: Sequence[Op], ends: Sequence[Node]) -> Pattern | None:
        """None for a tape that must be replayed alone."""
        found, places = cls(leading_to(tape, ends), ends, [], [], []), dict[Node, int]()
        key = found.key
        for op in found.tape:
            if op.function is None or op.in_place or op.name not in STACKABLE:
                return None
            key += (op.function, op.detaches, *op.kwargs)
            for value in (*op.args, *op.kwargs.values()):
                if type(value) is Node:
                    if value not in places:
                        if value.value is None:
                            return None
                        places[value] = len(places)
                        found.leaves.append(value)
                        key += (value.value.shape, value.value.dtype)
                    key += (Node, places[value])
                elif isinstance(value, Tensor) and op.name != "getitem":
                    found.constants.append(value)
                    key += (value.shape, value.dtype, value.device)
                elif _is_literal(value):
                    key += (type(value), value)
                else:
                    return None
            for node in op.outputs:
                places[node] = len(places)  # type: ignore[index]
        key += map(places.get, ends)
        return found if None not in key[len(key) - len(ends) :] else None


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    if isinstance(value, slice):
        return _is_literal((value.start, value.stop, value.step))
    return not isinstance(value, Tensor | Node)


def _stacked(patterns: Sequence[Pattern]) -> dict[Node, Tensor | None]:
    first = patterns[0]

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

    by_leaf = [*zip(*(x.leaves for x in patterns), strict=True)]
    leaves = [torch.stack([n.value for n in nodes]).requires_grad_() for nodes in by_leaf]
    constants = [torch.stack(x) for x in zip(*(x.constants for x in patterns), strict=True)]
    gradients = _of_sum(torch.vmap(run)(leaves, constants), leaves)
    return {
        node: None if stack is None else gradient
        for nodes, stack in zip(by_leaf, gradients, strict=True)
        for node, gradient in zip(nodes, nodes if stack is None else stack.unbind(), strict=True)
    }


def _of_sum(ends: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Any]:
    return gradients_of([(end, torch.ones_like(end)) for end in ends], leaves)


def gradients_of(pairs: Sequence[tuple[Tensor, Tensor]], wanted: Sequence[Tensor]) -> list[Any]:
    """The gradient of each wanted tensor or None, given (tensor, its gradient) pairs."""
    pairs = [(tensor, seed) for tensor, seed in pairs if tensor.requires_grad]
    if not pairs or not wanted:
        return [None] * len(wanted)
    ends, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(ends, wanted, seeds, retain_graph=True, allow_unused=True))
