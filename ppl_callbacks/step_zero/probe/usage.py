"""Which trainable parameters went into a tensor, with or without a gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ppl_callbacks.capture import ops
from ppl_callbacks.upstream.torch import storage_key


class Usage:
    """A set of parameters is a bit mask. It is kept by storage, so that views share it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = [name for name, p in model.named_parameters() if p.requires_grad]
        self._bits: dict[int, tuple[Tensor, int]] = {}
        self._masks: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def see(self, name: str, operands: list[Tensor], result: Any) -> None:
        if mask := self.behind(operands[:1] if name in ops.RELABELS else operands):
            for tensor in operands[:1] if name == "setitem" else ops.results_of(result):
                # Integers, such as a router's choice, have no gradient to lose.
                if _is_dense(tensor) and (tensor.is_floating_point() or tensor.is_complex()):
                    key = storage_key(tensor)
                    self._masks[key] = self._masks.get(key, 0) | mask

    def behind(self, tensors: Iterable[Tensor | None]) -> int:
        mask = 0
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                mask |= self._bit(tensor)
            elif _is_dense(tensor):
                mask |= self._masks.get(storage_key(tensor), 0)  # type: ignore[arg-type]
        return mask

    def names(self, mask: int) -> list[str]:
        return [name for i, name in enumerate(self._names) if mask >> i & 1]

    def _bit(self, parameter: Tensor) -> int:
        if id(parameter) not in self._bits:  # FSDP2 swaps in other objects while a module runs
            bits = {name: 1 << i for i, name in enumerate(self._names)}
            self._bits[id(parameter)] = (parameter, 0)
            self._bits |= {id(p): (p, bits.get(n, 0)) for n, p in self._model.named_parameters()}
        return self._bits[id(parameter)][1]


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
