"""The weight that a step's loss gives to each of its targets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_callbacks.capture import ops, tape
from ppl_callbacks.capture.notes import Call, Step
from ppl_callbacks.capture.replay import Replay, gradients_of
from ppl_callbacks.capture.stacked import leaf_gradients
from ppl_callbacks.capture.tape import Node

Ends = tuple[tuple[int, ...], ...]  # sums that must agree, each a union of places in `nodes_of`


def nodes_of(step: Step) -> list[Node]:
    made = [node for op in step.tape for node in op.outputs if node is not None]
    return [*(call.node for call in step.calls if call.node is not None), *made]


def trained_calls(step: Step, ends: Sequence[Node] | None = None) -> list[Call]:
    """The calls that a gradient reached, or that lead to these `ends`."""
    if ends is None and not step.tape:
        return [call for call in step.calls if call.node and call.node.gradient is not None]
    reached = {node for node in nodes_of(step) if node.gradient is not None}
    reached = reached if ends is None else set(ends)
    for op in tape.leading_to(step.tape, list(reached)):
        if not op.detaches:
            reached.update(n for n in op.inputs if n.traced or ends is not None)
    return [call for call in step.calls if call.node in reached]


def candidates(step: Step) -> list[Call]:
    """The calls that could count: those recorded, else those trained on, or in evaluation all."""
    recorded = [call for call in step.calls if call.node is None]
    return recorded or (trained_calls(step) if step.training else step.calls)


@contextmanager
def replaying() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def from_gradients(step: Step, calls: Sequence[Call]) -> list[Tensor | None]:
    """In training: each call's gradient, carried back through any compiled graph by its tape."""
    nodes = [call.node for call in calls]
    if not step.tape or not any(node and node.traced for node in nodes):
        return [node and node.gradient for node in nodes]  # type: ignore[misc]
    seeds = {n: n.gradient for n in nodes_of(step) if n.traced and n.gradient is not None}
    with replaying():
        replay = Replay(step.tape, list(seeds))
        pairs = [(replay.values[n], seed.view_as(replay.values[n])) for n, seed in seeds.items()]
        found = dict(
            zip(replay.leaves, gradients_of(pairs, [*replay.leaves.values()]), strict=True)
        )
    return [found.get(node) if node and node.traced else node and node.gradient for node in nodes]  # type: ignore[misc]


def from_sums(
    steps: Sequence[tuple[Step, Sequence[Call], Sequence[Node]]],
) -> list[list[Tensor | None]]:
    """For each step: the gradient of the sum of some nodes to each call. One pass serves all."""
    with replaying():
        found = leaf_gradients([(step.tape, ends) for step, _, ends in steps])
    return [
        [found.get(call.node) if call.node else None for call in calls] for _, calls, _ in steps
    ]


@dataclass(frozen=True)
class Route:
    """How a node came from a loss call: enough to know the same sum in another step."""

    site: int
    names: tuple[str, ...] = ()
    masks: frozenset[str] = frozenset()  # the ops on per-token values that can drop some


def routes(step: Step) -> dict[Node, Route]:
    found = {call.node: Route(call.site) for call in step.calls if call.node is not None}
    for op in step.tape:
        if not (known := [found[node] for node in op.inputs if node in found]):
            continue
        first, masks = known[0], frozenset().union(*(route.masks for route in known))
        harmless = op.name in ops.RELABELS or op.name in ops.JOINS
        names = (
            first.names if harmless or first.names[-1:] == (op.name,) else (*first.names, op.name)
        )
        on_tokens = not all(node.scalar for node in op.inputs)
        if on_tokens and not harmless and op.name not in (*tape.SUMS, "neg"):
            masks |= {op.name}
        route = Route(first.site if op.site is None else op.site, names, masks)
        found.update((node, route) for node in op.outputs if node is not None)
    return found
