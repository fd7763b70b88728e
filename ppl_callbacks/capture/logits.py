"""Logits, or what they can be rebuilt from, read a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ppl_callbacks.nll import token_nll
from ppl_callbacks.nll.blocks import blocks
from ppl_callbacks.tensors import full_tensor
from ppl_callbacks.totals import IGNORE_INDEX

BLOCK_LOGITS = 1 << 22  # 16 MB in float32
MIN_BLOCK_ROWS = 64  # below this, a matrix product spends its time reading the head


@dataclass(frozen=True)
class Squash:
    """What a fused loss does to its logits: `cap * tanh(scale * z / cap) / temperature`."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def __call__(self, logits: Tensor) -> Tensor:
        if self == Squash():
            return logits
        logits = logits.float() * self.scale
        logits = logits if self.cap is None else self.cap * (logits / self.cap).tanh()
        return logits / self.temperature


@dataclass
class Logits:
    """`(..., V)` logits or, with `weight`, the `(..., width)` hidden states of a fused loss."""

    values: Tensor
    weight: Tensor | None = None  # (V, width)
    bias: Tensor | None = None
    squash: Squash | None = None

    @property
    def classes(self) -> int:
        return self.values.shape[-1] if self.weight is None else self.weight.shape[0]

    def blocks(self) -> Iterator[Tensor]:
        """The `(rows, V)` logits, a block at a time and in the targets' order."""
        values, size, weight, bias = self.values.detach(), BLOCK_LOGITS, self.weight, self.bias
        if weight is not None:
            size = max(MIN_BLOCK_ROWS, size // self.classes) * values.shape[-1]
        for (block,) in blocks(values, size=size):
            if weight is not None:
                block = block.to(weight.dtype)
                block = F.linear(block, weight.detach(), None if bias is None else bias.detach())
            block = full_tensor(block).reshape(-1, self.classes)
            yield block if self.squash is None else self.squash(block)

    def nats(self, targets: Tensor) -> Tensor:
        """The NLL of each of the flat targets, from one read of the logits."""
        if self.weight is None and self.squash is None:
            return token_nll(self.values, targets.view(self.values.shape[:-1])).flatten()
        nats, done = [], 0
        for block in self.blocks():
            nats.append(token_nll(block, targets[done : done + block.shape[0]]))
            done += block.shape[0]
        return torch.cat(nats)


def flat_targets(targets: Tensor, ignore_index: int) -> Tensor:
    """A flat copy, since users may write over theirs, with -100 as the only mark for "ignored"."""
    flat = full_tensor(targets) if targets.ndim == 1 else full_tensor(targets).reshape(-1)
    flat = flat.clone() if flat.dtype == torch.int64 else flat.long()
    if ignore_index == IGNORE_INDEX:
        return flat
    return flat.masked_fill_(flat == ignore_index, IGNORE_INDEX)


def classes_last(scores: Tensor) -> Tensor:
    """From the layout of torch's losses, which have the classes on axis 1."""
    return scores.movedim(1, -1) if scores.ndim > 2 else scores
