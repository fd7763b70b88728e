"""Keeps what step zero needs of a step while its ops run, beyond what capture keeps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.ids import LOOKUPS, lookup_of
from ppl_callbacks.capture.logits import Logits
from ppl_callbacks.capture.losses import loss_of
from ppl_callbacks.capture.notes import Call, Lookup
from ppl_callbacks.step_zero.evidence.rows_of_tables import untrained_rows
from ppl_callbacks.step_zero.evidence.split import Profile, profile
from ppl_callbacks.step_zero.probe.gradients import GraphEdge
from ppl_callbacks.step_zero.probe.network import NetworkCalls
from ppl_callbacks.step_zero.probe.states import HeadInput, HeadInputs
from ppl_callbacks.step_zero.probe.usage import Usage
from ppl_callbacks.tensors import full_tensor, is_sharded
from ppl_callbacks.upstream.torch import (
    has_dispatch_mode,
    has_saved_tensor_hooks,
    without_dispatch_modes,
)

SPLICES = ("cat", "concat", "pad", "roll")
MIXES_POSITIONS = (
    "scaled_dot_product_attention", "multi_head_attention_forward", "conv1d", "lstm", "gru", "bmm",
)  # fmt: skip


@dataclass(frozen=True)
class StrayIds:
    """Ids that an embedding or head of `size` rows lacks."""

    where: str
    size: int
    count: int
    examples: list[int]


@dataclass
class Detail:
    """What is kept of one loss call."""

    profile: Profile | None
    edge: GraphEdge | None  # its `(..., V)` logits, or the hidden states of a fused loss
    head_input: HeadInput | None
    used: int  # the parameters behind it, as `Usage` numbers them
    untrained: list[int] | None  # targets whose rows in a frozen head were never trained
    criterion: Tensor | None  # the user's own reduced result, smoothing and all


class RangeGuard:
    """Finds ids out of range before the device meets them, which on a GPU ends the process.

    With `clamps` they are replaced, so that every rank gets to the verdict.
    """

    name = "StepZeroCheck"

    def __init__(self, clamps: bool) -> None:
        self.clamps = clamps
        self.strays: StrayIds | None = None

    def before_op(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        ids: Tensor | None = None
        if name == "record_logits":
            ids, where, size, allowed = args[1], "head", args[0].shape[-1], kwargs["ignore_index"]
        elif name in ops.LOSSES and (loss := loss_of(name, args, kwargs)):
            ids, where, size, allowed = loss.targets, "head", loss.logits.classes, loss.ignore_index
        elif name in LOOKUPS and (lookup := lookup_of(name, args, kwargs)):
            ids, where, size, allowed = lookup.ids, "embedding", lookup.size, 0
        if ids is None or is_sharded(ids):
            return None
        low = -size if name == "getitem" else 0  # plain indexing counts negative ids from the end
        stray = ((ids.long() < low) | (ids.long() >= size)) & (ids != allowed)
        if not stray.any():
            return None
        examples = ids[stray].cpu().unique()[-3:].tolist()
        self.strays = self.strays or StrayIds(where, size, int(stray.sum()), examples)
        safe = ids.masked_fill(stray, 0) if self.clamps else ids
        return (
            tuple(safe if value is ids else value for value in args),
            {key: safe if value is ids else value for key, value in kwargs.items()},
        )

    def _nothing(self, *_: Any) -> None:
        pass

    after_op: Any = _nothing
    on_lookup: Any = _nothing
    on_call: Any = _nothing
    before_function: Any = _nothing
    before_backward: Any = _nothing


class FirstStepRecorder(RangeGuard):
    def __init__(
        self, model: nn.Module, network_calls: NetworkCalls, clamps: bool, probe: Callable[[], None]
    ) -> None:
        """`probe` is called once, before the first backward pass frees the graph."""
        super().__init__(clamps)
        self.details: dict[Call, Detail] = {}
        self.edges: dict[Lookup, GraphEdge] = {}
        self.untrained: dict[Lookup, list[int]] = {}
        self.losses: list[Tensor] = []  # given to each backward pass
        self.network_calls, self.usage = network_calls, Usage(model)
        self.spliced = False  # whether the network may have shifted its embedded inputs itself
        self.checkpointed = self.saves_once = self.mixes_outside_network = False
        self._probe, self._head_inputs = probe, HeadInputs()
        self._early_profiles: list[tuple[Logits, Tensor, Profile]] = []

    def after_op(self, name: str, operands: list[Tensor], result: Any) -> None:
        self.usage.see(name, operands, result)
        self._head_inputs.see(name, operands, result)
        self.checkpointed = self.checkpointed or has_saved_tensor_hooks()
        self.saves_once = self.saves_once or (self.checkpointed and has_dispatch_mode())
        if name in SPLICES and isinstance(result, Tensor):
            self.spliced |= result.ndim == 3 and result.is_floating_point()
        elif name in MIXES_POSITIONS and any(tensor.requires_grad for tensor in operands):
            self.mixes_outside_network |= not self.network_calls.is_inside()

    def on_lookup(self, lookup: Lookup, vectors: Tensor) -> None:
        if edge := GraphEdge.at(vectors):
            self.edges[lookup] = edge
        if (rows := untrained_rows(lookup.table, lookup.ids)) is not None:
            self.untrained[lookup] = rows

    def before_function(self, candidates: list[tuple[Logits, Tensor]]) -> None:
        self._early_profiles = [(x, ids, profile(x.blocks(), ids)) for x, ids in candidates]

    def on_call(self, call: Call, logits: Logits | None, result: Tensor | None) -> None:
        early, self._early_profiles = self._early_profiles, []
        if result is not None and not result.requires_grad:
            return
        is_reduced = result is not None and not result.ndim and call.sign > 0
        criterion = (
            full_tensor(result.detach()).clone() if is_reduced and result is not None else None
        )
        detail = Detail(None, None, None, 0, untrained_rows(call.head, call.targets), criterion)
        self.details[call] = detail
        if logits is None or logits.values.shape[:-1].numel() != len(call.targets):
            return
        detail.used = self.usage.behind([logits.values, logits.weight, logits.bias])
        detail.head_input = self._head_inputs.of(call, logits)
        detail.edge = GraphEdge.at(logits.values)
        for seen, targets, made in early:
            if seen.squash == logits.squash and torch.equal(targets, call.targets):
                detail.profile = made
        if len(call.targets) and not (early and logits.weight is None):
            with suppress(torch.OutOfMemoryError), without_dispatch_modes():
                detail.profile = profile(logits.blocks(), call.targets)

    def before_backward(self, loss: Tensor) -> None:
        self.losses.append(loss.detach().clone())
        if len(self.losses) == 1:
            self._probe()
