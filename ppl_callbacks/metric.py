"""Perplexity as a torchmetrics metric."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, text

from ppl_callbacks.distributed import all_gather
from ppl_callbacks.nll import check_aligned, out_of_range
from ppl_callbacks.nll.sums import add_batch, pool
from ppl_callbacks.totals import IGNORE_INDEX, Totals


class Perplexity(text.Perplexity):
    """exp(summed NLL / tokens) over all updates and ranks, exact in any dtype.

    `update` takes aligned `(..., V)` logits and `(...)` targets, and shifts nothing. With no
    tokens `compute` gives NaN. Other keyword arguments go to `torchmetrics.Metric`.

    >>> metric = Perplexity()
    >>> metric.update(torch.zeros(2, 3, 126), torch.tensor([[5, 6, 7], [8, 9, -100]]))
    >>> round(metric.compute().item()), metric.totals().tokens
    (126, 5)
    """

    is_differentiable = False

    def __init__(self, ignore_index: int | None = IGNORE_INDEX, **kwargs: Any) -> None:
        if not isinstance(ignore_index, int | None):
            raise ValueError(f"Expected an integer as ignore_index, but got {ignore_index!r}.")
        # A cached result would let one rank skip the collective and hang the others.
        defaults = {"compute_with_cache": False, "dist_sync_fn": all_gather}
        Metric.__init__(self, **(defaults | kwargs))  # without the float32 states
        self.ignore_index: int = IGNORE_INDEX if ignore_index is None else ignore_index
        # All four sums are one state, so that they take one collective.
        # MetricCollection merges metrics with equal states, so the name sets ours apart.
        self._state = f"sums_ignoring_{self.ignore_index}".replace("-", "minus_")
        self.add_state(self._state, torch.zeros(4, dtype=torch.float64, device="cpu"), pool)

    def update(self, logits: Tensor, targets: Tensor) -> None:
        check_aligned(logits, targets)
        state = self.__dict__[self._state]
        state, batch = add_batch(state, logits, targets.long(), self.ignore_index)
        # Never in place: `reset` under inference mode makes a state that forbids it.
        self.__dict__.update({self._state: state, "_batch": batch})

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Update, and return this batch's perplexity without a host sync."""
        if self.dist_sync_on_step:
            return super().forward(logits, targets)
        self.update(logits, targets)
        nats, tokens, _, _ = self.__dict__["_batch"].unbind()
        value = self.__dict__["_forward_cache"] = (nats / tokens).exp()
        return value

    def compute(self) -> Tensor:
        return getattr(self, self._state).new_tensor(self._read().ppl)

    def totals(self) -> Totals:
        """The sums over all ranks. Like `compute`, call it on every rank."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            state = getattr(self, self._state)
        return self._read(state)

    def _read(self, state: Tensor | None = None) -> Totals:
        state = getattr(self, self._state) if state is None else state
        nats, tokens, stray, classes = state.tolist()
        if classes:
            raise out_of_range(int(stray), int(classes), self.ignore_index)
        return Totals(nats, int(tokens))

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """Follow a module to its device, but never to its dtype."""
        device = fn(torch.zeros(1, device=self.device)).device
        home = "cpu" if device.type == "mps" else device
        if device.type != "meta":
            setattr(self, self._state, getattr(self, self._state).to(home))
        return super()._apply(fn, exclude_state=[self._state])
