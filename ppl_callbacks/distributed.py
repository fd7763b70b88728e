"""The processes of a run, and the collectives between them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ppl_callbacks.tensors import is_sharded

TENSOR_PARALLEL_NAMES = ("tp", "tensor_parallel", "tensor", "model")  # of a device mesh's axis


def all_gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """One collective, for a tensor that has the same shape on every rank."""
    with torch.inference_mode(False):  # NCCL may refuse inference tensors
        ours = tensor.clone()
        gathered = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
        dist.all_gather(gathered, ours, group=group)
    return gathered


@dataclass(frozen=True)
class Ranks:
    """All the processes of a run. Every one of them must make each call."""

    device: torch.device
    rank: int = 0
    size: int = 1
    counts: bool = True  # False where another tensor-parallel rank scores the same tokens

    @classmethod
    def of(cls, model: nn.Module, device: torch.device | None = None) -> Ranks:
        device = device or next((p.device for p in model.parameters()), torch.device("cpu"))
        if not (dist.is_available() and dist.is_initialized()):
            return cls(device)
        if device.type == "cpu" and dist.get_backend() == "nccl":  # the weights are offloaded
            device = torch.device("cuda", torch.cuda.current_device())
        return cls(device, dist.get_rank(), dist.get_world_size(), _tensor_rank(model) == 0)

    def gather[T](self, ours: T) -> list[T]:
        gathered = [ours] * self.size
        if self.size > 1:
            with torch.inference_mode(False), self._on_own_device():
                dist.all_gather_object(gathered, ours)
        return gathered

    def take_minimum(self, tensor: Tensor) -> None:
        """Set each cell to its least value on any rank."""
        if self.size > 1:
            with torch.inference_mode(False):
                least = tensor.to(self.device, copy=True)
                dist.all_reduce(least, dist.ReduceOp.MIN)
            tensor.copy_(least)

    def _on_own_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _tensor_rank(model: nn.Module) -> int:
    """This rank's place along the tensor-parallel axis of the weights' mesh, or 0."""
    meshes = {p.device_mesh for p in model.parameters() if is_sharded(p)}  # type: ignore[attr-defined]
    for mesh in meshes:
        for name in mesh.mesh_dim_names or ():
            if name in TENSOR_PARALLEL_NAMES:
                return mesh.get_local_rank(name)
        if mesh.ndim == 1 and not mesh.mesh_dim_names and not has_fsdp(model):
            return mesh.get_local_rank()
    return 0


def has_fsdp(model: nn.Module) -> bool:
    """Whether any weights are gathered only while they are used: FSDP, FSDP2 or ZeRO-3."""
    fsdp = any(
        hasattr(m, "unshard") or "_fsdp_wrapped_module" in m._modules for m in model.modules()
    )
    return fsdp or has_zero_3(model)


def has_zero_3(model: nn.Module) -> bool:
    return any(hasattr(p, "ds_id") for p in model.parameters())


def is_sharded_model(model: nn.Module) -> bool:
    return has_fsdp(model) or any(map(is_sharded, model.parameters()))
