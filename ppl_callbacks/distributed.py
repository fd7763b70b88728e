"""Collectives over the data-parallel ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def all_gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """One collective, for a tensor that has the same shape on every rank."""
    with torch.inference_mode(False):  # NCCL may refuse inference tensors
        ours = tensor.clone()
        gathered = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, ours, group=group)
    return gathered


@dataclass(frozen=True)
class Ranks:
    """A group of processes that score different text. Every one of them must make each call."""

    device: torch.device
    size: int = 1
    group: Any = None

    def gather(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each float64 tensor from every rank, as `(ranks, ...)` on the CPU, in one collective."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        pooled = torch.stack(all_gather(flat, self.group)) if self.size > 1 else flat[None]
        parts = pooled.cpu().split([tensor.numel() for tensor in tensors], dim=1)
        return [part.reshape(self.size, *t.shape) for part, t in zip(parts, tensors, strict=True)]

    def gather_objects(self, ours: T) -> list[T]:
        gathered = [ours] * self.size
        if self.size > 1:
            with torch.inference_mode(False):
                dist.all_gather_object(gathered, ours, group=self.group)
        return gathered

    def minimum(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):
            least = tensor.clone()
            if self.size > 1:
                dist.all_reduce(least, dist.ReduceOp.MIN, group=self.group)
        return least
