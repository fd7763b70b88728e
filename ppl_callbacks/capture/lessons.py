"""What training has shown of the model, so that evaluation can follow it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress

import torch

from ppl_callbacks.capture import tape, weights
from ppl_callbacks.capture.networks import Networks, related
from ppl_callbacks.capture.notes import Call, Step
from ppl_callbacks.capture.refusals import Refusal
from ppl_callbacks.capture.replay import Replay, Unfollowed, gradients_of
from ppl_callbacks.capture.tape import Node
from ppl_callbacks.capture.weights import Route, trained_calls
from ppl_callbacks.upstream.frames import shares_code


class Lessons:
    def __init__(self, networks: Networks) -> None:
        self._networks = networks
        self.pushes_down = False  # in every step so far that had a loss
        self.most_parts = 0  # that one step counted on the same rows
        self.scores_next = True  # whether every counted call was placed just before its target
        self._refused: dict[int, Refusal] = {}  # by the site of a call
        self._heads: dict[Hashable, bool] = {}  # whether each was ever counted
        self._ran: dict[str, bool] = {}  # whether each network ever ran with a gradient
        self._sums: dict[Route, list[bool]] = {}  # whether each sum on a route was trained on
        self._calls: dict[int, set[bool]] = {}  # whether the calls at each site were counted

    def learn_refusal(self, step: Step, refusal: Refusal) -> None:
        """From a training step whose calls could not be told apart."""
        self._refused.update((call.site, refusal) for call in trained_calls(step))

    def learn(
        self,
        step: Step,
        counted: Sequence[Call],
        parts: int,
        scores_next: bool,
        targets: Sequence[torch.Tensor],
    ) -> None:
        """From a training step, of which these calls count, on these flat `targets`."""
        self.scores_next &= scores_next
        networks = self._networks
        self.most_parts = max(self.most_parts, parts)
        for call in step.calls:
            # Logging the counted targets again, as beside a smoothed loss, tells nothing.
            if call in counted or (counted and not any(map(call.targets.cpu().equal, targets))):
                self._calls.setdefault(call.site, set()).add(call in counted)
            if self._refused.get(call.site) != Refusal.PUSHES_DOWN:
                self._refused.pop(call.site, None)
            gradient = call.node.gradient if call.node else None
            if call in counted and gradient is not None and (gradient * call.sign).lt(0).any():
                self._refused[call.site] = Refusal.PUSHES_DOWN
            if (name := networks.name_of(call.head)) is not None and counted:
                self._heads[name] = self._heads.get(name, False) or call in counted
            if (network := networks.network_of(call.head, call.classes)) is not None:
                self._ran[network] = self._ran.get(network, False) or call in counted
        for head in step.heads:
            if (network := networks.network_of(head, max(head.shape))) is not None:
                self._ran[network] = True
        if step.roots:
            with suppress(Unfollowed):
                self._learn_sums(step, counted)

    def _learn_sums(self, step: Step, counted: Sequence[Call]) -> None:
        with weights.replaying():
            replay = Replay(step.tape, step.roots)
            seeds = [(replay.values[n], torch.ones_like(replay.values[n])) for n in step.roots]
            live = {n: x for n, x in replay.values.items() if n.scalar and x.requires_grad}
            gradients = dict(zip(live, gradients_of(seeds, [*live.values()]), strict=True))
        sums: dict[Route, list[bool]] = {}
        for node, route in _per_token_routes(step, counted).items():
            if node.scalar:
                gradient = gradients.get(node)
                sums.setdefault(route, []).append(gradient is not None and bool(gradient != 0))
        self._sums |= sums

    def is_other_network(self, weight: torch.Tensor | None, classes: int) -> bool:
        """Whether this head or embedding belongs to a teacher, a judge or a reference model."""
        if (network := self._networks.network_of(weight, classes)) is None:
            return False
        if network in self._ran:
            return not self._ran[network] and any(self._ran.values())
        ran = [trained for other, trained in self._ran.items() if other and related(other, network)]
        if ran and network:
            return not any(ran) and any(self._ran.values())
        return self._networks.is_frozen_beside_another(network, classes)

    def refusal_for(self, calls: Sequence[Call]) -> Refusal | None:
        """The reason for which training refused what the same code does."""
        if self.pushes_down:
            return Refusal.PUSHES_DOWN
        same = (x for site, x in self._refused.items() for c in calls if shares_code(site, c.site))
        return max(same, default=None)

    def is_auxiliary(self, call: Call) -> bool:
        return self._heads.get(self._networks.name_of(call.head)) is False

    def counted_here(self, call: Call) -> bool | None:
        """Whether training counted the call that the same code made. None if that is not known."""
        flags = self._calls.get(call.site) or {
            flag
            for site, seen in self._calls.items()
            if shares_code(site, call.site)
            for flag in seen
        }
        return next(iter(flags)) if len(flags) == 1 else None

    def ends(self, step: Step, calls: Sequence[Call]) -> list[list[Node]]:
        """The sums of an evaluation step that could stand for training's loss. They must agree."""
        routes = _per_token_routes(step, calls)
        by_route: dict[Route, list[Node]] = {}
        for node, route in routes.items():
            by_route.setdefault(route, []).extend([node] * node.scalar)
        flags = {
            node: flag
            for route, nodes in by_route.items()
            for node, flag in zip(nodes, self._trained(route, len(nodes)), strict=True)
        }
        trained_masks = {route.masks for route, seen in self._sums.items() if any(seen)}
        trained_masks = trained_masks or ({frozenset()} if self.most_parts else set())
        if chosen := _last_of(step, [node for node, flag in flags.items() if flag]):
            return _by_route(chosen, routes)
        if chosen := _last_of(step, [node for node, flag in flags.items() if flag is None]):
            if alike := [node for node in chosen if routes[node].masks in trained_masks]:
                return _by_route(alike, routes)
            # Such a sum may be a side statistic, if the step also hands on more of its losses.
            wider = [
                node
                for node, route in routes.items()
                if route.masks in trained_masks
                or any(route.masks < routes[x].masks for x in chosen)
            ]
            return _by_route(chosen, routes) + _by_route(tape.handed_on(step.tape, wider), routes)
        # Losses that are never summed may be masked later, unless they are masked as in training.
        unsummed = _last_of(step, [node for node in routes if not node.scalar])
        return _by_route([n for n in unsummed if routes[n].masks in trained_masks], routes)

    def _trained(self, route: Route, count: int) -> list[bool | None]:
        alike = [
            seen
            for known, seen in self._sums.items()
            if known.names == route.names and shares_code(known.site, route.site)
        ]
        alike = [self._sums[route]] if route in self._sums else alike
        if len(flags := {flag for seen in alike for flag in seen}) == 1:
            return [*flags] * count
        return [*alike[0]] if len(alike) == 1 and len(alike[0]) == count else [None] * count


def _per_token_routes(step: Step, calls: Sequence[Call]) -> dict[Node, Route]:
    """The routes of the nodes that were made from these calls' per-token results."""
    made = {call.node for call in calls if call.node and not call.node.scalar}
    for op in step.tape:
        if not made.isdisjoint(op.inputs):
            made.update(node for node in op.outputs if node)
    return {node: route for node, route in weights.routes(step).items() if node in made}


def _last_of(step: Step, nodes: list[Node]) -> list[Node]:
    """Those of the nodes that lead to no other of them."""
    wanted, feeding = set(nodes), set()
    for op in reversed(step.tape):
        if any(node in wanted or node in feeding for node in op.outputs):
            feeding.update(op.inputs)
    return [node for node in nodes if node not in feeding]


def _by_route(nodes: list[Node], routes: dict[Node, Route]) -> list[list[Node]]:
    """The sums that one loop makes, row by row or chunk by chunk, belong together."""
    groups: dict[Route, list[Node]] = {}
    for node in nodes:
        groups.setdefault(routes[node], []).append(node)
    return list(groups.values())
