"""The one place that imports Lightning, which comes as two separate class trees."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

import pytorch_lightning as pl
import torch

from ppl_callbacks import upstream
from ppl_callbacks.distributed import Ranks
from ppl_callbacks.tensors import own_shard

TREES: list[Any] = [pl]
with suppress(ImportError):
    TREES.append(import_module("lightning.pytorch"))

if TYPE_CHECKING:
    Callback = pl.Callback
else:
    Callback = type("Callback", tuple(tree.Callback for tree in TREES), {"__module__": __name__})

# Either tree's. Lightning also sets much of a Trainer from outside, where mypy cannot see it.
Trainer: TypeAlias = Any
LightningModule: TypeAlias = Any


def wandb_logger(trainer: Trainer) -> Any:
    """The `WandbLogger`, on rank 0 only: elsewhere its run is a dummy."""
    kinds = tuple(tree.loggers.WandbLogger for tree in TREES)
    found = (logger for logger in trainer.loggers if isinstance(logger, kinds))
    return next(found, None) if trainer.is_global_zero else None


def data_parallel_ranks(trainer: Trainer) -> Ranks:
    """Tensor-parallel ranks score the same tokens, so they are never summed."""
    device = trainer.strategy.root_device
    if isinstance(trainer.strategy, _strategies("ModelParallelStrategy")):
        mesh = trainer.strategy.device_mesh["data_parallel"]
        return Ranks(device, mesh.size(), mesh.get_group())
    return Ranks(device, trainer.world_size if torch.distributed.is_available() else 1)


def shards_the_model(trainer: Trainer) -> bool:
    sharding = _strategies("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
    modules = trainer.lightning_module.modules()  # FSDP2 can be applied under any strategy
    return isinstance(trainer.strategy, sharding) or any(hasattr(m, "unshard") for m in modules)


def plain_loss(trainer: Trainer, loss: torch.Tensor) -> float | None:
    """The loss given to `on_before_backward`, as the step gave it."""
    if loss.numel() != 1:
        return None
    value = float(own_shard(loss))
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        value /= scaler.get_scale()
    return value * trainer.accumulate_grad_batches


def evaluation_loaders(trainer: Trainer) -> dict[str, Any]:
    """By dict key or index, in the order of `dataloader_idx`."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    flat = upstream.flat_loaders(trainer)
    keyed = isinstance(loaders, dict) and len(loaders) == len(flat)
    return dict(zip(map(str, loaders or () if keyed else range(len(flat))), flat, strict=True))


def _strategies(*names: str) -> tuple[Any, ...]:
    return tuple(getattr(tree.strategies, name) for tree in TREES for name in names)
