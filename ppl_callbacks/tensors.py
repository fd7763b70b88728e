"""Small facts about tensors that differ by device or by sharding."""

from __future__ import annotations

import ctypes
import sys

import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def as_float64(tensor: Tensor) -> Tensor:
    """On the tensor's own device, except on MPS, which has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def detached(tensor: Tensor) -> Tensor:
    """`detach`, without the cost of a new tensor where there is no gradient."""
    return tensor.detach() if tensor.requires_grad else tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, told without importing that slow module."""
    return type(tensor) is not Tensor and hasattr(tensor, "full_tensor")


def full_tensor(tensor: Tensor) -> Tensor:
    """The whole of a DTensor as a plain tensor: free if replicated, a collective if sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def own_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, detached, with no collective."""
    return (tensor.to_local() if is_sharded(tensor) else tensor).detach()  # type: ignore[attr-defined]


def trim_heap() -> None:
    """Have glibc return its free pages. Small tensors that we keep split the holes that the CPU's
    logits leave, so that the next logits no longer fit and the heap grows.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def mix(values: Tensor) -> Tensor:
    """Hash int64 values, the same way on every device. Products wrap around on purpose."""
    values = (values + 1) * 0x2545F4914F6CDD1D
    return (values ^ (values >> 29)) * 0x5851F42D4C957F2D
