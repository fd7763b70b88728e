"""The gradient from chosen predictions to the embedded inputs, on the step's own graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.tensors import is_sharded

SEED_NORM = 16  # keeps fp16 gradients clear of underflow


@dataclass
class GraphEdge:
    """A place in the autograd graph, kept without the memory of the tensor that was there."""

    edge: GradientEdge
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def at(cls, tensor: Tensor) -> GraphEdge | None:
        if not (tensor.requires_grad and torch.is_grad_enabled()) or is_sharded(tensor):
            return None
        return cls(get_gradient_edge(tensor), tensor.shape, tensor.dtype, tensor.device)


def walk(roots: Iterable[Any]) -> Iterator[Any]:
    """Every autograd node behind these, once."""
    seen, stack = {None}, list(roots)
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += [after for after, _ in node.next_functions]


class GradientProbe:
    noise = 1e-5  # FFT convolutions leave about 1e-7 where no path exists
    knows_positions = True

    def __init__(
        self,
        logits: Sequence[GraphEdge],
        rows: Tensor,
        inputs: Sequence[GraphEdge],
        shape: torch.Size,
    ) -> None:
        """`rows` has, for each place among the flat targets, its row in the joined `logits`."""
        graph = set(walk(edge.edge.node for edge in logits))
        # Custom functions may write over what they saved, or talk to other ranks. Compiled
        # graphs, reentrant checkpoints and fused kernels are all of that kind.
        self._inputs = [edge for edge in inputs if edge.edge.node in graph]
        if not self._inputs or any(isinstance(node, BackwardCFunction) for node in graph):
            raise Missing("the step's graph cannot be walked twice")
        self._logits, self._rows, self._shape = logits, rows, shape
        self._sizes: dict[tuple[int, ...], Tensor] = {}

    def strength(self, inputs: Tensor, predictions: Tensor) -> Tensor:
        key = tuple(predictions.tolist())
        if key not in self._sizes:
            self._sizes[key] = self._gradient_sizes(self._rows[predictions].tolist())
        return (self._sizes[key] * inputs).flatten(1).amax(1)

    def _gradient_sizes(self, rows: list[int]) -> Tensor:
        edges, seeds, first = [], [], 0
        for logits in self._logits:
            count = logits.shape[:-1].numel()
            if own := [row - first for row in rows if 0 <= row - first < count]:
                edges.append(logits.edge)
                seeds.append(_seed(logits, own))
            first += count
        wanted = [edge.edge for edge in self._inputs]
        gradients = torch.autograd.grad(edges, wanted, seeds, retain_graph=True, allow_unused=True)
        sizes = [
            x.abs().amax(-1).float().cpu().view(self._shape) for x in gradients if x is not None
        ]
        total = sum(sizes, torch.zeros(self._shape))
        if not total.isfinite().all():
            raise Missing("the gradients are not finite", "update")
        return total


def _seed(logits: GraphEdge, rows: list[int]) -> Tensor:
    """Random weights on some predictions. Equal ones would cancel in a softmax or a norm."""
    classes = logits.shape[-1]
    weights = torch.randn(classes, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    weights = (weights * SEED_NORM / classes**0.5).to(logits.device, logits.dtype)
    chosen = torch.zeros(logits.shape[:-1].numel(), 1)
    chosen[rows] = 1
    return (chosen.to(weights) * weights).view(logits.shape)
