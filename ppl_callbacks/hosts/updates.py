"""Noticing the optimizer steps of a loop that the user wrote."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ppl_callbacks.capture.replacements import Replaced, Replacement
from ppl_callbacks.hosts.common import inner_optimizer


class Updates:
    """Calls `before`, with any gradient scaler, and `after` around each of the model's updates.

    An optimizer of the model's parameters that was built later takes the place of those before it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        before: Callable[[Any], None],
        after: Callable[[], None],
    ) -> None:
        self.optimizers = list(optimizers)
        self._model, self._before, self._after = model, before, after
        self._is_ours: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def watch(self, undo: ExitStack) -> None:
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        # A gradient scaler skips the optimizer when gradients overflow. That is a step as well.
        replaced = Replaced()
        replaced.put_in([Replacement(torch.amp.GradScaler, "step", self._watching_scaler)])
        undo.callback(replaced.take_out)

    def _updates_the_model(self, optimizer: Any) -> bool:
        if optimizer not in self._is_ours:
            # A wrapper such as ZeroRedundancyOptimizer steps an optimizer that it holds.
            known = [x for ours in self.optimizers for x in (ours, *vars(ours).values())]
            is_known, held = any(x is optimizer for x in known), _held(optimizer)
            is_new = not is_known and not held.isdisjoint(map(id, self._model.parameters()))
            if is_new:
                others = [x for x in self.optimizers if held.isdisjoint(_held(x))]
                self.optimizers[:] = [*others, optimizer]
            self._is_ours[optimizer] = is_known or is_new
        return self._is_ours[optimizer]

    @torch.compiler.disable
    def _before_step(self, optimizer: Any, *_: Any, scaler: Any = None) -> None:
        if self._updates_the_model(optimizer):
            self._before(scaler)

    @torch.compiler.disable
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._updates_the_model(optimizer):
            self._after()

    def _watching_scaler(self, step: Callable) -> Callable:
        def watched(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._before_step(inner_optimizer(optimizer), scaler=scaler)
            try:
                return step(scaler, optimizer, *args, **kwargs)
            finally:
                self._after_step(inner_optimizer(optimizer))

        return watched


def _held(optimizer: Any) -> set[int]:
    return {id(p) for group in optimizer.param_groups for p in group["params"]}
