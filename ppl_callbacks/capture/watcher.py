"""The torch function mode that sees a step's loss calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_callbacks.capture import calls, masks
from ppl_callbacks.capture.calls import Call, Loss
from ppl_callbacks.capture.masks import Use
from ppl_callbacks.capture.survey import LOOKUPS, Lookup, Survey, is_splice, lookup_of
from ppl_callbacks.upstream import in_vmap_or_grad, never_compiled_alone, runs_while_tracing

LOSSES = (F.cross_entropy, F.nll_loss, calls.LINEAR_CROSS_ENTROPY)
LOG_SOFTMAX = (F.log_softmax, torch.log_softmax, Tensor.log_softmax)

WATCHED = {*LOSSES, *LOG_SOFTMAX}

LOST = "lost the per-token losses"

Event = Call | Use | Lookup | str


@dataclass
class Link:
    """Events form a chain, because Dynamo would recompile for each length of a list."""

    event: Event
    before: Link | None


START = Link("start", None)  # not None, which Dynamo would guard on


class Tracing:
    """How often Dynamo has traced through a watcher in this process."""

    count = 0


@runs_while_tracing
def _note_tracing() -> bool:
    Tracing.count += 1
    return True


class Watcher(TorchFunctionMode):
    """Passes every op through unchanged, and notes the losses and what is done with them.

    Dynamo traces this code into the user's graphs and guards on whatever it reads. So what it
    reads while compiling must be the same at the start of every step: `survey` never is.
    """

    def __init__(self) -> None:
        super().__init__()
        self.per_token = False
        self.survey: Survey | None = None
        self._last = START
        self._following = False
        self._shadowed: list[Tensor] = []
        self._softmaxed: tuple[Tensor, Tensor] | None = None

    @never_compiled_alone
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, compiling = kwargs or {}, torch.compiler.is_compiling()
        if not (compiling or self._following or self.survey or func in WATCHED):
            return func(*args, **kwargs)
        if compiling:
            _note_tracing()
            if func in LOOKUPS and (lookup := lookup_of(func, args)) is not None:
                self.note(lookup)
        elif self.survey is not None:
            args = self.survey.before(func, args, kwargs)
        if func in LOSSES and (loss := Loss.of(func, args, kwargs)) is not None:
            return self._score(func, args, kwargs, loss)
        result = func(*args, **kwargs)
        if self._following:
            self._follow(func, args, kwargs, result)
        if func in LOG_SOFTMAX and args and result.dtype not in calls.FULL_PRECISION:
            self._softmaxed = (args[0].detach(), result.detach())
        if compiling:
            if is_splice(func, result):
                self.note("splice")
        elif self.survey is not None:
            result = self.survey.after(func, args, result)
        return result

    def note(self, event: Event) -> None:
        self._last = Link(event, self._last)

    def scored(self, call: Call, loss: Loss | None, result: Tensor | None) -> None:
        self.note(call)
        if torch.compiler.is_compiling():
            self.note("compiled")
        elif self.survey is not None:
            self.survey.scored(call, loss, result)

    def ran_compiled(self) -> bool:
        """Whether a graph, even a cached one, embedded or scored ids in this step."""
        return any(isinstance(e, Lookup) or e in ("compiled", "splice") for e in self.events())

    def events(self) -> list[Event]:
        found, link = [], self._last
        while link.before is not None:
            found.append(link.event)
            link = link.before
        return found[::-1]

    def reset(self) -> None:
        for tensor in self._shadowed:
            vars(tensor).pop(masks.ATTRIBUTE, None)
        self._last, self._following, self._shadowed, self._softmaxed = START, False, [], None
        self.survey = None

    def _score(self, func: Callable, args: tuple[Any, ...], kwargs: Any, loss: Loss) -> Tensor:
        if not torch.compiler.is_compiling() and in_vmap_or_grad():
            return func(*args, **kwargs)
        if loss.log_probs and self._softmaxed is not None:
            # Half-precision log-probabilities are rounded; the logits behind them are not.
            logits, rounded = self._softmaxed
            self._softmaxed = None
            if logits.shape[-1] == loss.classes and _same_rows(rounded, loss.scores):
                loss.scores, loss.log_probs = logits.reshape(loss.scores.shape), False
                loss.reweighted = True
        result, call = calls.run(func, args, kwargs, loss, self.per_token)
        self.scored(call, loss, result)
        if loss.reduction == "none":
            masks.start(result, call)
            self._following = True
            if not torch.compiler.is_compiling():
                self._shadowed.append(result)
        return result

    def _follow(self, func: Callable, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        try:
            shadows, uses = masks.follow(func, args, kwargs, result)
        except (RuntimeError, TypeError, IndexError):  # an op that its shadow cannot repeat
            self.note(LOST)
            return
        for tensor, shadow in shadows:
            setattr(tensor, masks.ATTRIBUTE, shadow)
        for use in uses:
            self.note(use)
        if not torch.compiler.is_compiling():
            self._shadowed += [tensor for tensor, _ in shadows]
            if self.survey is not None and isinstance(result, Tensor):
                self.survey.nodes.update({id(use): result.grad_fn for use in uses})


def _same_rows(made: Tensor, given: Tensor) -> bool:
    """Whether `given` is `made` in another shape."""
    if made.numel() != given.numel() or not (made.is_contiguous() and given.is_contiguous()):
        return False
    return not torch.compiler.is_compiling() and made.data_ptr() == given.data_ptr()
