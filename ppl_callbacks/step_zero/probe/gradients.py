"""Gradients from single predictions to the embedded inputs, leaving no trace on the model."""

from __future__ import annotations

import copy
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ppl_callbacks.capture.layout import as_rows
from ppl_callbacks.capture.scores import batch_tensors
from ppl_callbacks.capture.select import walk
from ppl_callbacks.capture.survey import NetworkCall, Port, Survey
from ppl_callbacks.capture.watcher import Watcher


class CannotProbe(Exception):
    """Its text is the reason that the report gives."""


def can_walk_twice(nodes: set[Any]) -> bool:
    """Custom autograd functions may write over what they saved, or talk to other ranks.

    Compiled graphs, reentrant checkpoints and fused kernels are all of that kind.
    """
    return not any(isinstance(node, BackwardCFunction) for node in nodes)


def graph_behind(ports: list[Port]) -> set[Any]:
    return set(walk(port.edge.node for port in ports))


def on_own_graph(source: Port, axis: int, cell: int, inputs: list[Port]) -> list[Tensor]:
    """How much the vector along `axis` at a flat `cell` depends on each vector of the inputs."""
    seed = _seed(torch.zeros(source.shape, dtype=source.dtype, device=source.device), axis, cell)
    edges = [port.edge for port in inputs]
    grads = torch.autograd.grad([source.edge], edges, [seed], retain_graph=True, allow_unused=True)
    pairs = zip(grads, inputs, strict=True)
    return [torch.zeros(port.shape[:-1]) if grad is None else _size(grad) for grad, port in pairs]


def by_replay(
    network: NetworkCall,
    ids: Tensor,
    axis: int,
    rows: list[int],
    cell: tuple[int, int],
    classes: int,
) -> Tensor:
    """The same from calling the network again on `rows` alone, in the shape of `ids`.

    `cell` is the row and position of a hidden state that goes into the head.
    """
    picked = torch.tensor(rows)
    wanted = ids.index_select(axis, picked) if ids.ndim == 2 else ids
    args, kwargs = (_sliced(x, ids, axis, picked) for x in (network.args, network.kwargs))
    watcher = Watcher()
    survey = watcher.survey = Survey(network.module, detach_lookups=True)
    device = next(network.module.parameters()).device.type
    with ExitStack() as stack:
        for parameter in network.module.parameters():
            # Nothing can reach a `.grad`, even through a reentrant checkpoint.
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(network.default_dtype)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        with torch.autocast(device, network.autocast, network.autocast is not None), watcher:
            outputs = network.module(*args, **kwargs)
        ports = [x.port for x in survey.lookups if x.port and torch.equal(x.ids.cpu(), wanted)]
        returned = [tensor for _, tensor in batch_tensors(outputs)]
        candidates = [survey.heads.get(classes), *returned, survey.last_states]
        states = [t for t in candidates if isinstance(t, Tensor) and t.requires_grad and t.ndim > 1]
        cells = (
            (t, hidden_cell(t.shape, wanted, axis, rows.index(cell[0]), cell[1])) for t in states
        )
        source, flat = next(((t, flat) for t, flat in cells if flat is not None), (None, None))
        if not ports or source is None or flat is None:
            raise CannotProbe("calling the network again showed no hidden state for each input")
        source.backward(_seed(torch.zeros_like(source), -1, flat))
    leaves = [port.edge.node.variable for port in ports]  # type: ignore[attr-defined]
    found = sum((_size(x.grad) for x in leaves if x.grad is not None), torch.zeros(wanted.shape))
    return torch.zeros(ids.shape).index_copy_(axis, picked, found) if ids.ndim == 2 else found


def hidden_cell(shape: torch.Size, ids: Tensor, axis: int, row: int, position: int) -> int | None:
    """Where an input cell is among hidden states of this shape, if there is one for each."""
    cells = torch.arange(shape[:-1].numel())
    if shape[:-1] == ids.shape or shape[:-1] == (ids.numel(),):
        return int(as_rows(cells.view(ids.shape), axis)[row, position])
    if ids.ndim == 2 and shape[:-1] == ids.T.shape:
        return int(as_rows(cells.view(ids.T.shape), 1 - axis)[row, position])
    return None


@contextmanager
def untouched(root: nn.Module) -> Iterator[None]:
    """Whatever runs inside works on copies of the modules' buffers and attributes, and of the
    random state. Recomputing a checkpoint runs the user's `forward` too.
    """

    def copied(value: Any) -> Any:
        if (
            isinstance(value, Tensor)
            and not value.requires_grad
            and not isinstance(value, nn.Parameter)
        ):
            return value.clone()
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if type(value) is dict:
            return {key: copied(item) for key, item in value.items()}
        return copy.copy(value) if isinstance(value, list | set | random.Random) else value

    device = next(root.parameters()).device
    saved = [(vars(module), dict(vars(module))) for module in root.modules()]
    with ExitStack() as stack:
        on_device = device.type != "cpu"
        stack.enter_context(torch.random.fork_rng([device] * on_device, device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.enable_grad())
        for attributes, original in saved:
            stack.callback(attributes.update, original)
            stack.callback(attributes.clear)
            attributes.update({name: copied(value) for name, value in original.items()})
        yield


def _seed(zeros: Tensor, axis: int, cell: int) -> Tensor:
    """Random weights on one vector. Equal ones would cancel in a softmax or a norm."""
    vectors = zeros.movedim(axis, -1)
    width = vectors.shape[-1]
    weights = torch.randn(width, generator=torch.Generator().manual_seed(cell), dtype=torch.float32)
    index = torch.unravel_index(torch.tensor(cell), vectors.shape[:-1]) if vectors.ndim > 1 else ()
    vectors[tuple(map(int, index))] = (weights * 16 / width**0.5).to(zeros)  # clear of fp16's floor
    return zeros


def _size(grad: Tensor) -> Tensor:
    return grad.abs().amax(-1).float().cpu()


def _sliced(value: Any, ids: Tensor, axis: int, rows: Tensor) -> Any:
    """A copy of a network's argument for some of the rows."""
    if isinstance(value, Tensor):
        value = value.detach()
        if ids.ndim != 2 or value.ndim == 0:
            return value.clone()
        count, length = as_rows(ids, axis).shape
        square_mask = value.shape == (length, length) and value.dtype not in (
            torch.int64,
            torch.int32,
        )
        # A recurrent state has its rows second, whatever the ids do.
        axes = (axis, 1 - axis) if value.ndim > 2 else (axis,) if value.ndim == 2 else (0,)
        along = next((i for i in axes if value.shape[i] == count), None)
        if along is None or square_mask:
            return value.clone()
        return value.index_select(along, rows.to(value.device))
    if isinstance(value, Mapping):
        return {key: _sliced(item, ids, axis, rows) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_sliced(item, ids, axis, rows) for item in value)
    if value is None or isinstance(value, int | float | str | torch.dtype | torch.device):
        return value
    raise CannotProbe(
        f"the network takes a {type(value).__name__}, which a second call could change"
    )
