"""Calling the network again, eagerly and with no gradient, with some of its inputs changed.

The ids are changed only where they are embedded. So masks and positions that the network derives
from them stay as they were, and no index can go out of range. A router's choices are held fixed
too, so a state that does not depend on the change comes out the same, bit for bit.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppl_callbacks.capture import ops
from ppl_callbacks.capture.ids import LOOKUPS, lookup_of
from ppl_callbacks.capture.trail import weight_of
from ppl_callbacks.step_zero.missing import Missing
from ppl_callbacks.step_zero.probe.network import NetworkCall, copied
from ppl_callbacks.step_zero.probe.untouched import Snapshot, untouched
from ppl_callbacks.step_zero.probe.usage import Usage
from ppl_callbacks.tensors import full_tensor, is_sharded, own_shard
from ppl_callbacks.upstream.torch import (
    in_vmap_or_grad,
    reshard,
    storage_key,
    unwatched,
    watched_again,
)

CHOICES = ("topk", "sort", "max", "min", "argmax", "argmin", "argsort", "multinomial")
# After these, a change anywhere moves every state a little: one scale for a tensor, or an FFT.
QUANTISED, SPECTRAL = ("scaled_mm", "int_mm"), ("fft_rfft", "fft_fft")
QUANTISED_NOISE, FLOAT32_NOISE = 0.15, 1e-5
GATHERS_WEIGHTS = ("torch.distributed", "deepspeed")  # whose writes must stand
SKETCH_WIDTH = 16  # each hidden state is projected to this, to compare it in little memory


@dataclass
class Outcome:
    """What one call showed."""

    states: dict[torch.Size, Tensor]  # for each wanted shape, the last such hidden states, sketched
    noise: float
    used: int = 0  # the parameters behind them
    embedded: bool = False  # whether the wanted ids were looked up


@dataclass
class Question:
    """What to change in a call, and what to keep of it."""

    ids: Tensor
    classes: int
    shapes: list[torch.Size]  # of hidden states, without their width
    changed: Tensor | None = None  # a mask in the shape of `ids`
    usage: Usage | None = None
    on_logits: Callable[[Tensor, bool], None] | None = None  # and whether a loss is given them


class Recall:
    """One network call that can be made again. With several ranks all make each call together."""

    def __init__(
        self, model: nn.Module, call: NetworkCall | None, together: Callable[[Any], list[Any]]
    ) -> None:
        self._model, self._call, self._together = model, call, together
        self._all_can = all(together(call is not None))
        self._choices: list[Tensor] | None = None
        self._snapshot: Snapshot | None = None

    def ask(self, question: Question) -> Outcome:
        if self._call is None:
            raise Missing("the step does not call its network as one module, as in model(ids)")
        if not self._all_can or None in self._together(True):
            raise Missing("another rank could not call its network again", "batch")
        try:
            return self._run(self._call, question)
        except Exception as error:  # the user's network, or memory. Its text might quote their data
            raise Missing(f"calling the network again raised {type(error).__name__}") from error

    def finish(self) -> None:
        """Keep the other ranks company until they have made all their calls."""
        while self._all_can and self._call and any(wishes := self._together(False)):
            if None not in wishes:
                try:
                    self._run(self._call, Question(torch.zeros(0), 0, []))
                except Exception:  # as it did on the rank that asked
                    continue

    def _run(self, call: NetworkCall, question: Question) -> Outcome:
        device = next(call.module.parameters()).device
        mode = Intervention(question, self._choices)
        args, kwargs = copied(call.args), copied(call.kwargs)
        if self._snapshot is None:
            reshard(self._model)
            self._snapshot = Snapshot(call.module)
        with ExitStack() as undo:
            undo.callback(reshard, self._model)
            undo.enter_context(untouched(device, self._snapshot, Snapshot(args, kwargs)))
            undo.callback(mode.undo_writes)
            if hasattr(call.module, "log_dict"):  # a LightningModule that logs from its `forward`
                vars(call.module).update(log=_ignore, log_dict=_ignore)
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(call.default_dtype or torch.get_default_dtype())
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(torch.no_grad())
            if call.autocast is not None:
                undo.enter_context(torch.autocast(device.type, call.autocast, cache_enabled=False))
            with watched_again(), mode:
                call.module(*args, **kwargs)
            outcome = mode.outcome()
        self._choices = self._choices or mode.choices
        return outcome


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _is_gathering_weights() -> bool:
    """From a method that `__torch_function__` calls: whether the op is a sharding wrapper's."""
    return sys._getframe(3).f_globals.get("__name__", "").startswith(GATHERS_WEIGHTS)


def _write_back(memory: Tensor, values: Tensor) -> None:
    if memory.shape == values.shape and memory.untyped_storage().nbytes():
        memory.copy_(values)


class Intervention(TorchFunctionMode):
    """Changes the ids, holds routers' choices fixed, keeps hidden states, and undoes writes."""

    def __init__(self, question: Question, choices: list[Tensor] | None) -> None:
        super().__init__()
        self.choices: list[Tensor] = []
        self._question, self._replayed = question, iter(choices or ())
        self._states: dict[torch.Size, Tensor] = {}
        self._made: set[int] = set()  # the storages that this call has made
        self._undo: list[Callable[[], None]] = []
        self._embedded = self._at_head = False
        self._used = 0
        self._names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, ops.name_of(func)
        if name in ops.SHAPE_ONLY and not name.endswith("like") and not name.startswith("new"):
            return func(*args, **kwargs)
        operands = ops.tensors_in(args, kwargs)
        readable = not in_vmap_or_grad()  # transformers builds masks in there
        with unwatched():
            if ops.writes_in_place(func) or name == "set" or "out" in kwargs:
                self._save(name, kwargs.get("out", args[0] if args else None))
            if readable and name in LOOKUPS and (lookup := lookup_of(name, args, kwargs)):
                new = self._changed(lookup.ids, lookup.size, wraps=name == "getitem")
                args = tuple(new if value is lookup.ids else value for value in args)
        result = func(*args, **kwargs)
        with unwatched():
            if readable and name in CHOICES and operands and operands[0].is_floating_point():
                result = self._held_fixed(result, operands[0], args, kwargs)
            self._note(name, operands, result, readable)
        return result

    def _changed(self, ids: Tensor, size: int, wraps: bool) -> Tensor:
        question = self._question
        if is_sharded(ids):
            return ids
        if not torch.equal(ids.cpu().long(), question.ids):
            return ids.clamp(-size * wraps, size - 1)
        self._embedded = True
        if question.changed is None:
            return ids
        # One id for all, so that the changes add up. Ids in use have rows that were trained.
        counts = question.ids.flatten().bincount(minlength=2)
        counts[question.ids[question.changed].unique()] *= -1
        first, second = counts.abs().topk(2).indices.tolist()
        first = int(counts.argmax()) if counts.max() > 0 else first
        others = torch.where(question.ids == first, second, first)
        return others.where(question.changed, question.ids).to(ids)

    def _held_fixed(self, result: Any, values: Tensor, args: Any, kwargs: Any) -> Any:
        indices = result[1] if isinstance(result, tuple) else result
        if indices.is_floating_point():
            return result
        self.choices.append(indices.clone())
        earlier = next(self._replayed, None)
        if earlier is None or earlier.shape != indices.shape or torch.equal(earlier, indices):
            return result
        if not isinstance(result, tuple):
            return earlier.clone()
        axis = next((i for i, n in enumerate(indices.shape) if n != values.shape[i]), -1)
        if indices.ndim < values.ndim:  # `max` or `min` without keepdim
            axis = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            picked = values.gather(axis, earlier.unsqueeze(axis)).squeeze(axis)
        else:
            picked = values.gather(kwargs.get("dim", axis), earlier)
        return type(result)((picked, earlier.clone()))

    def _note(self, name: str, operands: list[Tensor], result: Any, readable: bool) -> None:
        question = self._question
        self._names.add(name)
        if readable and name in ops.LOSSES_ON_LOGITS and question.on_logits is not None:
            question.on_logits(operands[0], True)
        if question.usage is not None:
            question.usage.see(name, operands, result)
        for tensor in ops.results_of(result):
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
                continue
            storage = storage_key(tensor)
            if id(storage) not in self._made and all(
                storage_key(x) is not storage for x in operands
            ):
                self._made.add(id(storage))
            if not readable or tensor.ndim < 2 or not tensor.is_floating_point():
                continue
            is_wide, leading = tensor.shape[-1] == question.classes, tensor.shape[:-1]
            projects = is_wide and name in ops.PROJECTIONS
            if projects and weight_of(name, operands, question.classes) is not None:
                if self._embedded and question.on_logits is not None:
                    question.on_logits(tensor, False)
                self._at_head = self._embedded and question.classes != operands[0].shape[-1]
                self._used |= question.usage.behind([tensor]) if question.usage else 0
            elif leading in question.shapes and tensor.shape[-1] > 1 and not self._at_head:
                earlier = self._states.get(leading)
                if id(storage) not in self._made or _is_gathering_weights():
                    continue  # a weight that happens to have this shape
                if not is_wide or earlier is None or earlier.shape[-1] == question.classes:
                    self._states[leading] = tensor

    def _save(self, name: str, target: Any) -> None:
        """Keep what a write to a parameter, or to any other tensor from before the call, loses."""
        if _is_gathering_weights():
            return
        for tensor in ops.results_of(target):
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
                continue
            if id(storage_key(tensor)) in self._made and not isinstance(tensor, nn.Parameter):
                continue
            if name == "set":  # `tensor.data = ...`
                self._undo.append(partial(setattr, tensor, "data", tensor.data))
            else:
                memory = own_shard(tensor).data
                self._undo.append(partial(_write_back, memory, memory.clone()))

    def undo_writes(self) -> None:
        while self._undo:
            self._undo.pop()()

    def outcome(self) -> Outcome:
        noise, states, usage = FLOAT32_NOISE, {}, self._question.usage
        for shape, tensor in self._states.items():
            self._used |= usage.behind([tensor]) if usage else 0
            is_cast = torch.is_autocast_enabled(tensor.device.type)
            rounding = torch.finfo(torch.bfloat16 if is_cast else tensor.dtype).eps
            noise = max(noise, rounding * (8 if self._names & {*SPECTRAL} else 0.25))
            states[shape] = _sketched(tensor)
        noise = QUANTISED_NOISE if self._names & {*QUANTISED} else noise
        return Outcome(states, noise, self._used, self._embedded)


def _sketched(states: Tensor) -> Tensor:
    width, seeded = states.shape[-1], torch.Generator().manual_seed(0)
    sketch = torch.randn(width, SKETCH_WIDTH, generator=seeded, dtype=torch.float32)
    with torch.autocast("cpu" if states.is_cpu else "cuda", enabled=False):
        return (full_tensor(states).reshape(-1, width).float() @ sketch.to(states.device)).cpu()


class RecallProbe:
    def __init__(
        self,
        recall: Recall,
        ids: Tensor,
        classes: int,
        options: list[tuple[torch.Size, Tensor, bool]],
    ) -> None:
        """Each option is a shape of hidden states, each prediction's cell in it, and whether that
        cell is known or assumed. The first that the network really makes is used.
        """
        self._recall, self._ids, self._classes = recall, ids, classes
        self._shapes = [shape for shape, _, _ in options]
        first, again = (recall.ask(self._question(None)) for _ in range(2))
        usable = [option for option in options if option[0] in first.states]
        if not first.embedded or not usable:
            raise Missing("the network has no hidden state for each input token")
        self._shape, self._cells, self.knows_positions = usable[0]
        self._base = first.states[self._shape]
        if not self._base.isfinite().all(-1).any():
            raise Missing("the hidden states are not finite", "update")
        # Kernels that add in no fixed order differ from call to call.
        self.noise = max(first.noise, 8 * float(self._change(again).max()))
        self._changes: dict[bytes, Tensor] = {}

    def strength(self, inputs: Tensor, predictions: Tensor) -> Tensor:
        changed = inputs.any(0)
        key = bytes(changed.flatten().tolist())
        if key not in self._changes:
            self._changes[key] = self._change(self._recall.ask(self._question(changed)))
        return self._changes[key][self._cells[predictions]]

    def _question(self, changed: Tensor | None) -> Question:
        return Question(self._ids, self._classes, self._shapes, changed)

    def _change(self, outcome: Outcome) -> Tensor:
        states = outcome.states.get(self._shape)
        if states is None:
            raise Missing("the network's shapes depend on the tokens that it reads")
        change = (states - self._base).norm(dim=-1) / self._base.norm(dim=-1).clamp(min=1e-30)
        return change.nan_to_num(0.0, 0.0)
