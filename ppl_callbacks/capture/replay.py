"""Running a tape again under autograd, to get the gradient of its sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.tape import DETACHES, Node, Op, leading_to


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
            self.leaves[node] = widened(node.value).clone().requires_grad_()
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
                return widened(value.clone() if op.in_place or value.is_inference() else value)
            if type(value) in (list, tuple):
                return type(value)(map(real, value))
            return torch.float32 if value is torch.float16 else value

        args, kwargs = real(op.args), {key: real(value) for key, value in op.kwargs.items()}
        shape = kwargs.pop("result_shape", None)
        if op.name in DETACHES:
            result = args[0]
        elif op.name == "half":
            result = args[0].to(torch.float32, copy=True)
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


def widened(tensor: Tensor) -> Tensor:
    """A replay has no float16, in which a small weight's gradient would round to 0."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def _selected(values: Tensor, mask: Tensor, shape: list[int], name: str) -> Tensor:
    """`values[mask]` with no host sync, since the user's own call has shown how many there are."""
    if name == "masked_select":
        values, mask = torch.broadcast_tensors(values, mask)
    chosen = mask.flatten().logical_not().byte().argsort(stable=True)[: shape[0]]
    return values.reshape(-1, *shape[1:]).index_select(0, chosen.to(values.device))


def gradients_of(pairs: Sequence[tuple[Tensor, Tensor]], wanted: Sequence[Tensor]) -> list[Any]:
    """The gradient of each wanted tensor or None, given (tensor, its gradient) pairs."""
    pairs = [(tensor, seed) for tensor, seed in pairs if tensor.requires_grad]
    if not pairs or not wanted:
        return [None] * len(wanted)
    ends, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(ends, wanted, seeds, retain_graph=True, allow_unused=True))
