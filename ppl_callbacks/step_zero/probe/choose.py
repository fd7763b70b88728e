"""Setting up a probe for an examined step."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ppl_callbacks.capture.layout import Alignment, as_rows
from ppl_callbacks.distributed import is_sharded_model
from ppl_callbacks.step_zero.examined import ExaminedStep
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.probe.gradients import GradientProbe
from ppl_callbacks.step_zero.probe.network import NetworkCall
from ppl_callbacks.step_zero.probe.probe import Probe
from ppl_callbacks.step_zero.probe.recall import RecallProbe
from ppl_callbacks.step_zero.probe.states import HeadInput, head_rows

KNOWN_SHARE = 0.5  # of the predictions must be traced to one hidden state, to trust the tracing
MIN_AGREEING = 8  # or this many, if each is where it would be assumed to be


def probed_ids(step: ExaminedStep, alignment: Alignment | None) -> Tensor:
    lookup = step.lookup if alignment is None else step.part.lookups[alignment.source]
    return lookup.ids.cpu().long()


def by_gradients(step: ExaminedStep, alignment: Alignment | None) -> Probe:
    """Before the backward pass."""
    recorder, ids = step.recorder, probed_ids(step, alignment)
    details = [recorder.details.get(call) for call in step.calls]
    logits = [detail.edge for detail in details if detail and detail.edge]
    # Walking a checkpoint runs the user's code again, so then a plain second call is better.
    recomputes = recorder.saves_once or (recorder.checkpointed and network_call(step) is not None)
    if len(logits) < len(details) or recomputes or is_sharded_model(step.setting.model):
        raise Missing("the step's graph cannot be walked twice")
    inputs = [edge for x, edge in recorder.edges.items() if torch.equal(x.ids.cpu().long(), ids)]
    counts = [len(call.targets) for call in step.calls]
    rows = _by_place(step, torch.arange(sum(counts)).split(counts))
    return GradientProbe(logits, rows, inputs, ids.shape)


def by_recall(step: ExaminedStep, alignment: Alignment | None) -> Probe:
    """After the backward pass."""
    assert step.recall is not None
    ids, options = probed_ids(step, alignment), []
    if step.recorder.mixes_outside_network:
        raise Missing("the step calls the layers of its network one by one, not as one module")
    assumed = _assumed_cells(step, alignment, ids)
    if (traced := _head_input(step)) is not None:
        cells = traced.cells
        scored = torch.cat(step.part.targets) >= 0
        known = (cells >= 0) & scored
        is_trusted = known.sum() > KNOWN_SHARE * scored.sum()
        if assumed is not None and traced.shape[:-1] == ids.shape:
            # Rows that share a long prompt have equal states there, which cannot be told apart.
            is_trusted |= known.sum() >= MIN_AGREEING and (cells == assumed)[known].all()
            cells = cells.where(cells >= 0, assumed)
        if is_trusted and (cells >= 0)[scored].all():
            options.append((traced.shape[:-1], cells, True))
    if assumed is not None:
        options += [(shape, assumed, False) for shape in (ids.shape, torch.Size([ids.numel()]))]
    return RecallProbe(step.recall, ids, step.part.classes, options)


def predicts_own_input(step: ExaminedStep, alignment: Alignment) -> bool | None:
    """Whether each prediction is made at the position of its own target. None if not traced."""
    ids, traced = probed_ids(step, alignment), _head_input(step)
    if traced is None or traced.shape[:-1] != ids.shape or not alignment.in_order:
        return None
    grid = as_rows(torch.arange(ids.numel()).view(ids.shape), alignment.axis)
    cells = traced.cells[step.places(alignment)]
    known = alignment.compared & (cells >= 0)
    return (
        bool((cells == alignment.at(alignment.shift, grid))[known].all()) if known.any() else None
    )


def is_picked_in_place(step: ExaminedStep, alignment: Alignment) -> bool:
    """Targets picked from unshifted labels: the hidden states may be picked one place earlier."""
    return alignment.shift == 0 and any(call.pick is not None for call in step.calls)


def network_call(step: ExaminedStep) -> NetworkCall | None:
    """The call of the network in which the examined ids were embedded."""
    lookup, networks = step.lookup, step.settled.networks
    name = networks.name_of(lookup.table)
    table: nn.Module = (
        networks.module(name.rpartition(".")[0]) if isinstance(name, str) else step.network
    )
    calls = step.recorder.network_calls.outermost(table)
    own = [x for x in step.settled.step.lookups if x.table is lookup.table]
    return calls[own.index(lookup) * len(calls) // len(own)] if calls else None


def _by_place(step: ExaminedStep, per_call: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    """Each call's values, by place among the flat targets. -1 where nothing was picked."""
    pieces = []
    for call, values in zip(step.calls, per_call, strict=True):
        on_device = values.to(call.targets.device)
        pieces.append(values if call.pick is None else call.pick.put_back(on_device, -1).cpu())
    return torch.cat(pieces)


def _head_input(step: ExaminedStep) -> HeadInput | None:
    """The one tensor of hidden states that all the calls' predictions were made from."""
    found = []
    for call in step.calls:
        detail, trail = step.recorder.details.get(call), call.trail
        head_input = detail.head_input if detail else None
        if detail is None and trail and trail.shape and (rows := head_rows(call)) is not None:
            head_input = HeadInput(id(trail.shape), torch.Size(trail.shape), rows[:, 0])  # compiled
        if head_input is None:
            return None
        found.append(head_input)
    if len({(one.identity, one.shape) for one in found}) > 1:
        return None
    return HeadInput(0, found[0].shape, _by_place(step, [one.cells for one in found]))


def _assumed_cells(step: ExaminedStep, alignment: Alignment | None, ids: Tensor) -> Tensor | None:
    """The input cell of each prediction, if the rows of targets start where the inputs' do.

    For rows that are much shorter than the inputs, each is taken to be just before its target.
    """
    places = sum(len(targets) for targets in step.part.targets)
    if alignment is None:
        return torch.arange(places) if places == ids.numel() else None
    grid = as_rows(torch.arange(ids.numel()).view(ids.shape), alignment.axis)
    starts_alike = alignment.slack in (0, 1) and not is_picked_in_place(step, alignment)
    ahead = 0 if starts_alike else alignment.shift - 1
    columns = (torch.arange(alignment.targets.shape[1]) + ahead).clamp(0, grid.shape[1] - 1)
    grid = grid if alignment.row_of is None else grid[alignment.row_of]
    cells = torch.empty(places, dtype=torch.int64)
    cells[step.places(alignment).flatten()] = grid[:, columns].flatten()
    return cells
