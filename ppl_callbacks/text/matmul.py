"""Runs float32 linear layers through oneDNN on the CPUs where torch's default is slow.

torch multiplies float32 matrices with MKL. On an AMD CPU with AVX-512, oneDNN, which torch also
ships, does so twice as fast in the same precision.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MIN_WEIGHTS = 1 << 16  # a smaller product takes less time than oneDNN needs to set it up


def fastest_matmul(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """A context for inference, which does nothing on other hardware."""
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch lack it
    amd_avx512 = cpu.get("cpu_name", "").startswith("AMD") and cpu.get("avx512_f")
    helps = amd_avx512 and device.type == "cpu" and dtype == torch.float32
    return OneDnnLinear() if helps and torch.backends.mkldnn.is_available() else nullcontext()


class OneDnnLinear(TorchFunctionMode):
    """Sends `F.linear`, and the `addmm` of GPT-2's layers, to oneDNN. It has no backward pass."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            return _linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3:
            bias, inputs, weight = args
            if _suits(inputs, weight.T, bias):
                return _linear(inputs, weight.T, bias)
        return func(*args, **kwargs or {})


def _suits(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    plain = inputs.dtype == weight.dtype == torch.float32 and weight.ndim == 2
    one_bias = bias is None or bias.shape == weight.shape[:1]
    return plain and one_bias and weight.numel() >= MIN_WEIGHTS and inputs.numel() > 0


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
