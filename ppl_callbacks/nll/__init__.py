"""Per-token negative log-likelihood from logits, by the fastest exact path on each device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from ppl_callbacks.nll.blocks import cpu_nll, fits_one_block, portable_nll, quick_totals, torch_nll
from ppl_callbacks.tensors import full_tensor, is_sharded
from ppl_callbacks.totals import IGNORE_INDEX
from ppl_callbacks.trouble import Notices

HAS_TRITON = find_spec("triton") is not None


def token_nll(logits: Tensor, targets: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """Nats for each of the `(...)` int64 targets under `(..., V)` logits; 0 where ignored.

    A target outside the vocabulary raises ValueError on the CPU. Elsewhere looking would cost
    a host sync, so it gives NaN.
    """
    logits = logits.detach()
    if torch.compiler.is_compiling() or is_sharded(logits):
        # The compiler fuses this with its neighbours, and `loss_parallel` knows how to shard it.
        return full_tensor(torch_nll(logits, targets, ignore_index))
    if logits.is_cpu:
        try:
            return cpu_nll(logits, targets, ignore_index)
        except IndexError:
            stray = stray_id(targets * (targets != ignore_index), logits.shape[-1])
            raise out_of_range(int(stray), logits.shape[-1], ignore_index) from None
    nats = None
    if logits.is_cuda and logits.dtype != torch.float64:
        nats = try_triton(lambda kernel: kernel.triton_nll(logits, targets, ignore_index), logits)
    return portable_nll(logits, targets, ignore_index) if nats is None else nats


def try_triton[T](launch: Callable[[ModuleType], T], beside: Tensor) -> T | None:
    """Call `launch` with the `kernel` module, on the GPU that `beside` is on.

    None once Triton has failed. Its first launch needs a C compiler, which slim images lack.
    """
    global HAS_TRITON
    if HAS_TRITON:
        try:
            from ppl_callbacks.nll import kernel

            with torch.cuda.device(beside.get_device()):
                return launch(kernel)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            HAS_TRITON = False
            Notices(speaks=True).once(f"Triton failed, so torch's slower ops are used: {error!r}")
    return None


def cpu_totals(logits: Tensor, targets: Tensor, ignore_index: int) -> tuple[float, float]:
    """The summed nats and the count of tokens, as numbers: on the CPU, reading them is free."""
    if fits_one_block(logits) and not is_sharded(logits):
        with suppress(IndexError):  # explained below
            if sums := quick_totals(logits, targets, ignore_index):
                return sums
    nats = token_nll(logits, targets, ignore_index).sum(dtype=torch.float64)
    return nats.item(), (targets != ignore_index).count_nonzero().item()


def stray_id(ids: Tensor, classes: int) -> Tensor:
    """One of the ids that is not in `range(classes)`, or 0."""
    low, high = torch.cat([ids.flatten(), ids.new_zeros(1)]).aminmax()
    return torch.where(low < 0, low, high * (high >= classes))


def check_range(targets: Tensor, classes: int, ignore_index: int) -> None:
    """Raise for a target that the head lacks. It reads the targets, so keep it to the CPU."""
    if stray := int(stray_id(targets.long() * (targets != ignore_index), classes)):
        raise out_of_range(stray, classes, ignore_index)


def out_of_range(stray: int, classes: int, ignore_index: int) -> ValueError:
    return ValueError(
        f"Expected target ids from 0 to {classes - 1}, or ignore_index={ignore_index}, but got "
        f"{stray}. Check ignore_index, and that the tokenizer fits the model's head."
    )


def check_aligned(logits: Tensor, targets: Tensor) -> None:
    """Refuse anything but `(..., V)` float logits with `(...)` integer targets."""
    if logits.ndim == 0 or logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"Expected logits of shape (..., V) and targets of shape (...), but got "
            f"{tuple(logits.shape)} and {tuple(targets.shape)}. Put the classes last, and slice "
            "both to the same positions."
        )
    if not logits.is_floating_point():
        raise TypeError(f"Expected floating-point logits, but got {logits.dtype}.")
    check_ids(targets)


def check_ids(targets: Tensor) -> None:
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise TypeError(f"Expected integer token ids as targets, but got {targets.dtype}.")
