"""Reading one loss call: what it scored, and its true NLL."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.nll import token_nll
from ppl_callbacks.nll.blocks import blocks
from ppl_callbacks.tensors import as_float64, full_tensor, is_sharded
from ppl_callbacks.totals import IGNORE_INDEX

LINEAR_CROSS_ENTROPY = getattr(F, "linear_cross_entropy", None)  # new in torch 2.13
PARAMETERS = (
    "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction",
    "label_smoothing",
)  # fmt: skip
FULL_PRECISION = (torch.float32, torch.float64)
REBUILT_LOGITS = 1 << 22  # at a time, for a loss that never shows its own


@dataclass
class Call:
    """What is kept of one call: nothing the size of the logits."""

    targets: Tensor  # flat, with -100 where ignored
    nats: Tensor  # for each target, or a scalar reduced by `reduction`
    reduction: str
    classes: int
    trained: bool
    recorded: bool = False


def total(calls: list[Call]) -> tuple[Tensor, Tensor]:
    """Their nats in float64, and their count of tokens, still on the device."""
    sums = []
    for call in calls:
        scored = call.targets >= 0
        tokens = scored.count_nonzero()
        if call.reduction == "none":
            nats = as_float64(call.nats.where(scored, 0)).sum()
        elif call.reduction == "mean":  # over no tokens it is NaN
            nats = as_float64(call.nats.where(tokens > 0, 0)) * as_float64(tokens)
        else:
            nats = as_float64(call.nats)
        sums.append((nats, tokens))
    if len(sums) == 1:
        return sums[0]
    return torch.stack([nats for nats, _ in sums]).sum(), torch.stack([n for _, n in sums]).sum()


@dataclass
class Loss:
    """A loss call's arguments, with the classes last."""

    given: Tensor  # as the user passed it
    scores: Tensor  # logits, log-probabilities, or hidden states for `head`
    targets: Tensor
    ignore_index: int
    reduction: str = "none"
    reweighted: bool = False  # by class weights or label smoothing
    log_probs: bool = False
    head: tuple[Tensor, Tensor | None] | None = None
    classes_last: bool = False  # in `given` too

    @classmethod
    def of(cls, func: Callable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Loss | None:
        """None for a call that does not score token ids."""
        fused = func is LINEAR_CROSS_ENTROPY
        names = ("input", "linear_weight", "target") if fused else PARAMETERS
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        given, targets = named["input"], named["target"]
        head = (named["linear_weight"], named.get("linear_bias")) if fused else None
        if targets.is_floating_point() or (head is not None and head[0].ndim != 2):
            return None
        reduction, ignore_index = named.get("reduction", "mean"), named.get("ignore_index")
        if named.get("reduce") is not None or named.get("size_average") is not None:
            summed = "sum" if named.get("size_average") is False else "mean"
            reduction = "none" if named.get("reduce") is False else summed
        return cls(
            given,
            given.movedim(1, -1) if given.ndim > 2 else given,
            targets,
            IGNORE_INDEX if ignore_index is None else ignore_index,
            reduction,
            named.get("weight") is not None or named.get("label_smoothing", 0.0) != 0.0,
            func is F.nll_loss,
            head,
        )

    @property
    def classes(self) -> int:
        return self.scores.shape[-1] if self.head is None else self.head[0].shape[0]

    @property
    def is_nll(self) -> bool:
        """Whether the user's result is the true NLL, to float32's precision."""
        rounded = self.head is not None and torch.is_autocast_enabled(self.given.device.type)
        return self.scores.dtype in FULL_PRECISION and not self.reweighted and not rounded

    def logit_blocks(self) -> Iterator[Tensor]:
        """The `(rows, classes)` logits, a block at a time and in the targets' order."""
        scores, size = self.scores.detach(), REBUILT_LOGITS
        if self.head is not None:
            size = max(64, size // self.classes) * scores.shape[-1]
        for (block,) in blocks(scores, size=size):
            if self.head is not None:
                weight, bias = self.head
                block = F.linear(block, weight.detach(), None if bias is None else bias.detach())
            yield full_tensor(block).reshape(-1, self.classes)

    def token_nats(self, targets: Tensor) -> Tensor:
        """One more read of the scores, for flat `targets` as `flat_targets` gives them."""
        shaped = targets.view(self.scores.shape[:-1])
        if self.log_probs and not is_sharded(self.scores):
            picked = self.scores.detach().gather(-1, shaped.clamp(min=0).unsqueeze(-1)).flatten()
            return picked.to(torch.promote_types(picked.dtype, torch.float32)).neg()
        if self.head is None:
            return token_nll(self.scores, shaped).flatten()
        nats, done = [], 0
        for logits in self.logit_blocks():
            nats.append(token_nll(logits, targets[done : done + len(logits)]))
            done += len(logits)
        return torch.cat(nats)


def flat_targets(targets: Tensor, ignore_index: int) -> Tensor:
    """A copy, since users may write over theirs, with -100 as the only mark for "ignored"."""
    flat = full_tensor(targets) if targets.ndim == 1 else full_tensor(targets).reshape(-1)
    flat = flat.clone() if flat.dtype == torch.int64 else flat.long()
    return flat if ignore_index == IGNORE_INDEX else flat.masked_fill_(flat == ignore_index, -100)


def run(
    func: Callable, args: tuple[Any, ...], kwargs: dict[str, Any], loss: Loss, per_token: bool
) -> tuple[Tensor, Call]:
    """Make the user's call, and take the NLL from it as cheaply as can be exact."""
    nats: Tensor | None = None
    reduction = loss.reduction
    if per_token and reduction != "none" and loss.is_nll and func is F.cross_entropy:
        # In evaluation only. These are the two halves of cross_entropy, so the user's result
        # is the same bit for bit, and ours costs no second softmax.
        log_probs = loss.given.log_softmax(min(1, loss.given.ndim - 1))
        options = (log_probs, loss.targets, None, None, loss.ignore_index, None)
        result, nats = F.nll_loss(*options, reduction), F.nll_loss(*options, "none")
        reduction = "none"
    else:
        result = func(*args, **kwargs)
        if loss.is_nll and (reduction == "none" or not per_token):
            nats = result.detach().clone()  # users scale their loss in place
    targets = flat_targets(loss.targets, loss.ignore_index)
    if nats is None:
        nats, reduction = loss.token_nats(targets), "none"
    nats = full_tensor(nats.detach() if nats.requires_grad else nats)
    nats = nats.flatten() if reduction == "none" and nats.ndim != 1 else nats
    return result, Call(targets, nats, reduction, loss.classes, result.requires_grad)
